"""The benchmark command: processes side by side, failures, resuming, and the whole jobs."""

import functools
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import speedup
import torch
from harness import benchmark, compare, jobs, measure, models, runner
from harness.workload import Workload
from helpers import tasks
from helpers.support import python

from inductor_ext._compare import timing

CONDITIONS = {"commit": "abc", "gpu": "one GPU"}


def options(*arguments):
    return benchmark.parser("").parse_args(list(map(str, arguments)))


@pytest.fixture
def locks(tmp_path, monkeypatch):
    """A folder of their own, for the runner and for its tasks."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.mark.slow
def test_a_task_that_fails_crashes_or_hangs_loses_only_itself_and_is_resumed(locks, tmp_path):
    file, started = tmp_path / "figures.json", tmp_path / "started"
    first = {
        "waits": functools.partial(tasks.waits_for_its_turn, started),
        "hangs": functools.partial(tasks.hangs_in_its_turn, started),
        "crashes": tasks.crashes,
        "raises": tasks.raises,
        "large": functools.partial(tasks.lacks_memory_once, tmp_path / "tried"),
    }
    benchmark.run_tasks(first, CONDITIONS, options("--json", file, "--processes", 5, "--timeout", 20))
    stored = json.loads(file.read_text())
    assert [(it["task"], it["name"]) for it in stored["results"]] == [("waits", "waited"), ("large", "alone")]
    assert stored["failures"] == {
        "hangs": "it took longer than 20 s",
        "crashes": "its process ended with status 7",
        "raises": "ValueError: no such model",
    }

    second = {"waits": tasks.raises, "raises": functools.partial(tasks.figures, "mended")}
    benchmark.run_tasks(second, CONDITIONS, options("--json", file, "--resume"))
    stored = json.loads(file.read_text())
    assert [it["name"] for it in stored["results"]] == ["alone", "waited", "mended"]
    assert (stored["commit"], sorted(stored["failures"])) == ("abc", ["crashes", "hangs"])


@pytest.mark.slow
def test_a_task_that_is_still_compiling_at_the_deadline_is_given_up(locks):
    both = {"works": tasks.is_timed, "hangs": tasks.hangs}
    record = benchmark.run_tasks(both, CONDITIONS, options("--processes", 2, "--deadline", 15))
    assert [it["task"] for it in record["results"]] == ["works"]
    assert record["failures"] == {"hangs": "it was still compiling at the deadline"}


@pytest.mark.slow
def test_other_tasks_pause_while_one_is_timed_and_the_next_does_not_wait_for_them(locks, tmp_path):
    work, done = tmp_path / "work", tmp_path / "done"
    three = {
        "long": functools.partial(tasks.keeps_a_worker_busy, work, done),
        "short": functools.partial(tasks.watches, work),
        "next": functools.partial(tasks.touches, done),
    }
    record = benchmark.run_tasks(three, CONDITIONS, options("--processes", 2, "--timeout", 120))
    assert [it["name"] for it in record["results"]] == ["busy", "alone", "touched"]


@pytest.mark.slow
def test_the_tasks_of_another_command_pause_too(locks, tmp_path):
    work, done = tmp_path / "work", tmp_path / "done"
    long = {"long": functools.partial(tasks.keeps_a_worker_busy, work, done)}
    short = {"short": functools.partial(tasks.watches, work)}
    with ThreadPoolExecutor(1) as other:
        busy = other.submit(benchmark.run_tasks, long, CONDITIONS, options("--timeout", 120))
        record = benchmark.run_tasks(short, CONDITIONS, options("--timeout", 120))
        done.touch()
    assert [it["name"] for it in record["results"] + busy.result()["results"]] == ["alone", "busy"]


def test_figures_of_another_commit_are_neither_resumed_nor_lost(tmp_path):
    (file := tmp_path / "figures.json").write_text(text := json.dumps({**CONDITIONS, "commit": "old"}))
    with pytest.raises(SystemExit, match="its commit is old, and now that is abc"):
        benchmark.run_tasks({}, CONDITIONS, options("--json", file, "--resume"))
    assert file.read_text() == text


def test_overlapping_kernels_count_once(monkeypatch):
    monkeypatch.setattr(timing, "kernels", lambda run: [("a", 0, 2), ("b", 1, 3), ("b", 5, 9), ("a", 6, 7)])
    assert list(timing.time_by_kernel(None).items()) == [
        ("b", {"calls": 2, "us": 5}),
        ("a", {"calls": 2, "us": 2}),
    ]


@pytest.fixture
def in_this_process(monkeypatch):
    """The whole command, with the GPU's clocks scripted and Inductor left out. Gives the sides' settings."""
    compiles, times = [], {"eager": 9, "default": 6, "freezing": 4, "ours": 2}

    def compile_(fn, options=None, **_):
        def call(*args, **kwargs):
            compiles.append((torch._inductor.config.freezing, benchmark.inductor_ext.config.mode))
            return fn(*args, **kwargs)

        call.parameters = fn.parameters
        return call

    def timed(*arguments):
        return {side: (times[side], times[side]) for side in arguments[-2]}

    build = models.Run.workload
    monkeypatch.setattr(models.Run, "workload", lambda run, train: build(run, train, jobs.DEVICE))
    monkeypatch.setattr(
        runner, "run", lambda left, *_: ((k, runner.Ending(task())) for k, task in left.items())
    )
    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr(benchmark, "require_gpu", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "one GPU")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(compare, "_start_up", lambda caches: None)
    monkeypatch.setattr(timing, "peak_bytes", lambda *_: 5)
    monkeypatch.setattr(measure, "time_in_turns", timed)
    monkeypatch.setattr(measure, "time_jobs_in_turns", timed)
    return compiles


@pytest.mark.parametrize(
    ("arguments", "speedup_over_stock"),
    [
        (["blocks:mlp", "--batch", "1"], 2),
        (["blocks:mlp", "--batch", "1", "--train"], 3),
        (["--jobs", "dlrm_float32"], 2),
    ],
)
def test_stock_gets_its_best_form_and_the_json_names_the_run(
    in_this_process, tmp_path, arguments, speedup_over_stock
):
    speedup.main([*arguments, "--no-max-autotune", "--json", str(tmp_path / "f.json"), "--commit", "abc"])
    stored = json.loads((tmp_path / "f.json").read_text())
    (result,) = stored["results"]
    assert (stored["commit"], stored["gpu"], stored["torch"]) == ("abc", "one GPU", torch.__version__)
    assert (result["speedup"], result["speedup_over_default"], result["accurate"]) == (
        speedup_over_stock,
        3,
        True,
    )
    assert result["sides"]["ours"].keys() == {"gpu_us", "wall_us", "peak_bytes", "compile_seconds", "error"}
    freezing = [(True, "off")] * (speedup_over_stock == 2)
    assert list(dict.fromkeys(in_this_process)) == [(False, "off"), *freezing, (False, "auto")]


@pytest.mark.interpreter  # with a GPU they have their real sizes
@pytest.mark.parametrize("name", jobs.JOBS)
def test_a_job_gives_the_same_telling_result_each_time(name):
    needs = {"language": ["transformers", "peft"], "diffusion": ["diffusers"]}
    for library in needs.get(jobs.JOBS[name].__module__.rpartition(".")[2], []):
        pytest.importorskip(library)
    run = jobs.build(name, None)
    first = run().clone()
    assert first.isfinite().all() and first.float().std() > 0
    assert torch.equal(run(), first)


@pytest.mark.gpu
def test_a_job_is_timed(tmp_path):
    python(speedup.__file__, "--jobs", "dlrm_float32", "--no-max-autotune", "--json", tmp_path / "f.json")
    (result,) = json.loads((tmp_path / "f.json").read_text())["results"]
    assert result["accurate"] and all(side["gpu_us"] > 0 for side in result["sides"].values())


def test_a_dynamic_run_serves_another_height_and_width_without_recompiling():
    work = models.Run("blocks:unet", 2, "float32", dynamic=True).workload(device="cpu")
    fn = torch.compile(work.fn, backend="eager", dynamic=False)
    with torch.no_grad():
        fn(*work.args)
        with torch.compiler.set_stance("fail_on_recompile"):
            other = work.args[0][..., :8, :12].contiguous(memory_format=torch.channels_last)
            assert fn(other).shape[2:] == (4, 6)


@pytest.mark.slow
def test_a_busy_host_does_not_cut_tuning_short(locks):
    record = benchmark.run_tasks({"only": tasks.tuning_deadline}, CONDITIONS, options())
    assert [it["name"] for it in record["results"]] == ["deadline inf"]


def test_a_model_that_cannot_be_captured_is_timed_as_a_job_is(monkeypatch):
    def refuse(*_):
        raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture")

    monkeypatch.setattr(measure, "_captured", refuse)
    monkeypatch.setattr(timing, "busy_seconds", lambda run: run() / 1e6)
    monkeypatch.setattr(timing, "wall_seconds", lambda run, _: 2 * run() / 1e6)
    work = Workload("any", abs, (-8,))
    assert measure.time_in_turns(work, {"eager": abs, "ours": lambda x: 4}, 3) == {
        "eager": (8, 16),
        "ours": (4, 8),
    }
