"""`examples/compile_time.py`, and the processes that it starts."""

import compile_time
import pytest
from harness import benchmark, first_call, turns

from inductor_ext import config


class Scripted:
    """Stands in for a process. Stock takes 10 s and 100 us, we take 15 s and 50 us, and `flux` fails."""

    def __init__(self, arguments, cache):
        _, name, _, settings, *in_turns = arguments
        ours = {"seconds": 15, "steps": {"timing": 1, "generating": 3}, "timed": 5, "estimated": 2}
        first, later = (
            ({"seconds": 10}, 100) if settings == "null" else (ours, 40 if "full" in settings else 50)
        )
        assert bool(in_turns) or "full" not in settings
        self._answers = ["ready"] if name == "flux" else ["ready", first, *[later] * compile_time._ROUNDS]

    def answer(self):
        if not self._answers:
            raise compile_time.Failed
        return self._answers.pop(0)

    ask = answer

    def close(self):
        self._answers = []


def test_rows_come_in_the_order_asked_for_and_a_failure_loses_only_its_own(monkeypatch, capsys):
    monkeypatch.setattr(compile_time, "Process", Scripted)
    monkeypatch.setattr(benchmark, "require_gpu", lambda: None)
    with pytest.raises(SystemExit, match="1"):
        compile_time.main(["--jobs", "flux", "vae", "--stock-last", "--gpu-time"])
    assert capsys.readouterr().out.splitlines() == [
        "flux: a process failed. Its error is above.",
        "vae: quick, cold: 15.0 s, of which tuning 4.0 (generating 3.0, timing 1.0); "
        "5 decisions timed, 2 estimated for the budget",
        "vae: stock, cold: 10.0 s",
        "vae: cold seconds: quick 15.0 (1.500x), stock 10.0 (1.000x)",
        "vae: GPU microseconds: quick 50.0 (0.500x), stock 100.0 (1.000x)",
    ]


def test_the_full_compiles_come_last_and_set_the_standard(monkeypatch, capsys):
    monkeypatch.setattr(compile_time, "Process", Scripted)
    monkeypatch.setattr(benchmark, "require_gpu", lambda: None)
    monkeypatch.setattr(turns, "join", lambda: None)
    compile_time.main(["--jobs", "vae", "sdxl", "--against-full"])
    lines = capsys.readouterr().out.splitlines()
    assert [" cold" in line for line in lines] == [True] * 6 + [False] * 4
    assert "vae: GPU microseconds: stock 100.0 (2.500x), quick 50.0 (1.250x), full 40.0 (1.000x)" in lines


def test_together_no_compile_is_timed_alone(monkeypatch, capsys):
    monkeypatch.setattr(compile_time, "Process", Scripted)
    monkeypatch.setattr(benchmark, "require_gpu", lambda: None)
    monkeypatch.setattr(turns, "join", lambda: None)
    compile_time.main(["--jobs", "vae", "--against-full", "--together"])
    *compiles, times = capsys.readouterr().out.splitlines()
    assert [", beside the others: " in line for line in compiles] == [True] * 2
    assert times == "vae: GPU microseconds: quick 50.0 (1.250x), full 40.0 (1.000x)"


def test_a_first_call_tells_where_tuning_went(clock):
    with config.patch(budget=None):
        call = first_call.first_call(clock.run, {"budget": 100})
        assert config.budget == 100
    assert call["timed"] and {"generating", "timing", "verifying"} <= call["steps"].keys()


@pytest.mark.gpu
def test_a_job_is_compiled_and_timed(capsys, monkeypatch):
    monkeypatch.setattr(turns, "join", lambda: None)  # it would last for the later tests
    compile_time.main(["--jobs", "dlrm_float32", "--against-full"])
    assert "dlrm_float32: GPU microseconds: stock" in capsys.readouterr().out
