"""The race's decisions, on scripted times. Kernels really run, so verification is the real one."""

import contextlib
import types

import pytest
import torch
from support import DEVICE, assert_same, decisions, forced
from support import quarters as q
from torch._inductor import config as inductor_config

from inductor_ext import _target, config
from inductor_ext.select import timer, trial
from inductor_ext.select.timer import Timing
from inductor_ext.templates.kernel import TemplateKernel

STOCK = "cuBLAS + pointwise"


class Track:
    """Compiles as on a GPU. `times` gives the timing of a rival by name."""

    def __init__(self):
        self.times = lambda name: Timing(100, 100, 20) if name == STOCK else Timing(50, 50, 10)
        self.races = 0

    def measure(self, rivals, evict, rounds):
        self.races += 1
        for launches in rivals.values():
            launches[-1]()
        return {name: self.times(name) for name in rivals}

    def run(self, fn=lambda a, b: (a @ b).relu() * 3, **settings):
        torch._dynamo.reset()
        args = q(48, 48), q(48, 48)
        with config.patch({"mode": "auto", "effort": "quick", **settings}), decisions() as made:
            assert_same(torch.compile(fn)(*args), fn(*args))
        return made


@pytest.fixture
def track(monkeypatch, tmp_path):
    track = Track()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timer, "measure", track.measure)
    with forced("tensor_core (32|64)x"), _target.compiling_for(_target.Target.GPU):
        if DEVICE == "cpu":
            monkeypatch.setattr(_target, "serves", lambda device: True)
            monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
            monkeypatch.setattr(torch.cuda, "current_stream", lambda: types.SimpleNamespace(cuda_stream=0))
        yield track


def test_the_fastest_fused_kernel_wins(track):
    track.times = lambda name: Timing(*[{STOCK: 100, "tensor_core 64x32x64": 50}.get(name, 70)] * 2, 10)
    (decision,) = track.run()
    assert (decision.winner, decision.ours, decision.fused) == (
        "tensor_core 64x32x64",
        True,
        ("relu", "mul"),
    )
    assert decision.reason == "2.00x cuBLAS + pointwise"
    assert decision.times[STOCK] == 100
    assert len(decision.times) > 3


def test_the_cost_model_breaks_a_tie(track):
    (decision,) = track.run()
    last = list(decision.times)[-1]
    track.times = lambda name: Timing(*[{STOCK: 100, last: 49.8}.get(name, 50)] * 2, 10)
    with inductor_config.patch(force_disable_caches=True):
        (again,) = track.run()
    assert again.times[last] == 49.8
    assert again.winner == decision.winner != last


@pytest.mark.parametrize(("computed", "winner"), [(False, "64x32x64"), (True, "32x64x64")])
def test_parameters_are_taken_to_be_cold_and_computed_operands_warm(track, computed, winner):
    fast = {"tensor_core 64x32x64": Timing(60, 50, 10), "tensor_core 32x64x64": Timing(50, 60, 10)}
    track.times = lambda name: fast.get(name, Timing(100, 100, 10))
    (decision,) = track.run(lambda a, b: (a @ (b.flip(0) if computed else b)).relu(), effort="full")
    assert decision.winner == f"tensor_core {winner}"


@pytest.mark.parametrize(
    ("ours", "reason"),
    [
        (Timing(9.8, 9.8, 5), "our best ran at 1.02x"),
        (Timing(11, 5, 5), "L2 cache"),
        (Timing(5, 5, 30), "longer to launch"),
    ],
)
def test_stock_stays_unless_clearly_beaten(track, ours, reason):
    track.times = lambda name: Timing(10, 10, 20) if name == STOCK else ours
    (decision,) = track.run()
    assert (decision.winner, decision.ours, decision.fused) == (STOCK, False, ())
    assert reason in decision.reason


def test_force_takes_ours_even_when_slower(track):
    track.times = lambda name: Timing(10, 10, 20) if name == STOCK else Timing(20, 20, 20)
    (decision,) = track.run(mode="force")
    assert (decision.ours, decision.reason) == (True, "forced, at 0.50x cuBLAS + pointwise")


def test_equal_problems_race_once_and_are_remembered(track):
    def twice(a, b):
        return ((a @ b).relu() @ b).relu()

    first = track.run(twice)
    assert track.races == 2  # a heat and a final
    assert [decision.ours for decision in first] == [True, True]
    assert track.run(twice) == first
    assert track.races == 2
    track.run(lambda a, b: (a @ b).abs())
    assert track.races == 4


def test_a_damaged_memory_is_raced_again(track, tmp_path):
    first = track.run()
    for damage in ("{", "[]", '{"winner": "nobody", "reason": ""}'):
        (stored,) = tmp_path.glob("inductor_ext/races/*.json")
        stored.write_text(damage)
        assert track.run() == first
    assert track.races == 8


@pytest.mark.parametrize(("settings", "deterministic"), [({"effort": "none"}, False), ({}, True)])
def test_nothing_is_timed_without_effort_or_when_deterministic(track, settings, deterministic):
    with inductor_config.patch(deterministic=deterministic):
        (decision,) = track.run(mode="force", **settings)
    assert (decision.ours, decision.times, track.races) == (True, {}, 0)


def sabotage(monkeypatch, name, old, new):
    """Edit the text of the candidates whose name starts with `name`."""
    epilogue_code = TemplateKernel.epilogue_code

    def edited(kernel):
        code = epilogue_code(kernel)
        return code.replace(old, new) if kernel.config.name.startswith(name) else code

    monkeypatch.setattr(TemplateKernel, "epilogue_code", edited)


def test_a_wrong_kernel_is_dropped(track, monkeypatch):
    track.times = lambda name: Timing(*[{STOCK: 100, "tensor_core 32x32x32": 50}.get(name, 70)] * 2, 10)
    sabotage(monkeypatch, "tensor_core 32x32", "(rows < 48)", "(rows < 47)")
    with pytest.warns(UserWarning, match="dropped tensor_core 32x32x32 for mm 48x48x48"):
        (decision,) = track.run()
    assert decision.ours
    assert decision.winner != "tensor_core 32x32x32"
    assert "differs" in decision.refusals["tensor_core 32x32x32"]


@pytest.mark.parametrize(("broken", "survivors"), [("tensor_core 64", True), ("tensor_core", False)])
def test_a_kernel_that_cannot_build_drops_out(track, monkeypatch, broken, survivors):
    sabotage(monkeypatch, broken, "tl.store(", "tl.store((")
    (decision,) = track.run()
    assert decision.ours == survivors
    assert decision.refusals["tensor_core 64x64x64"].startswith("did not build")


def test_a_failure_in_tuning_leaves_the_op_to_stock(track, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(trial.Contender, "bind", out_of_memory)
    (decision,) = track.run()
    assert (decision.ours, decision.reason) == (False, "tuning failed: OutOfMemoryError: no room")


def test_tuning_leaves_the_random_state_alone(track):
    def state():
        return torch.cuda.get_rng_state() if DEVICE == "cuda" else torch.get_rng_state()

    args = q(48, 48), q(48, 48)
    before = state()
    with config.patch(mode="auto", effort="quick"):
        torch.compile(lambda a, b: (a @ b).relu())(*args)
    assert track.races
    assert torch.equal(state(), before)


def test_a_site_that_writes_into_an_input(track):
    def fn(a, b):
        return a.clone().addmm_(b, b).relu() + a

    assert [decision.ours for decision in track.run(fn)] == [True]
