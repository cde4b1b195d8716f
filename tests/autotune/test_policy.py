"""The tuner's decisions, on scripted times."""

import dataclasses
import io
import sys

import pytest
import torch
from helpers.clock import STOCK, resize_l2
from helpers.support import decisions, f32, meta
from torch._inductor import config as inductor_config

from inductor_ext import _target, config, testing
from inductor_ext._sizes import hint
from inductor_ext.autotune import progress, task, tuning
from inductor_ext.autotune.benchmark import precompile, timer
from inductor_ext.autotune.benchmark.timer import Timing
from inductor_ext.templates.matmul import tensor_core


def test_the_fastest_fused_kernel_wins(clock):
    clock.times = lambda name: Timing(*[{STOCK: 100, "tensor_core 64x32x64": 50}.get(name, 70)] * 2, 10)
    (decision,) = clock.run()
    assert (decision.winner, decision.ours, decision.fused) == (
        "tensor_core 64x32x64",
        True,
        ("relu", "mul"),
    )
    assert decision.reason == "2.00x cuBLAS + pointwise"
    assert (decision.times[STOCK], decision.margin) == (100, 2)
    assert len(decision.times) > 3


def test_a_disturbed_prescreening_makes_no_winner_of_a_choice_that_is_not_timed_again(clock):
    order = []

    def times(name):
        if name == STOCK:
            return Timing(*[100 if clock.measurements > 1 else 2000] * 2, 20)
        order.extend({name} - set(order))
        return Timing(*[50 + 5 * order.index(name)] * 2, 10)

    clock.times = times
    (decision,) = clock.run(effort="full")
    assert len(order) > 3 and decision.winner == order[0]


def test_the_cost_model_breaks_a_tie(clock):
    (decision,) = clock.run()
    last = list(decision.times)[-1]
    clock.times = lambda name: Timing(*[{STOCK: 100, last: 49.8}.get(name, 50)] * 2, 10)
    with inductor_config.patch(force_disable_caches=True):
        (again,) = clock.run()
    assert again.times[last] == 49.8
    assert again.winner == decision.winner != last


@pytest.mark.parametrize(("computed", "winner"), [(False, "64x32x64"), (True, "32x32x32")])
def test_parameters_are_taken_to_be_cold_and_computed_operands_warm(clock, computed, winner):
    fast = {"tensor_core 64x32x64": Timing(60, 50, 10), "tensor_core 32x32x32": Timing(50, 60, 10)}
    clock.times = lambda name: fast.get(name, Timing(100, 100, 10))
    (decision,) = clock.run(lambda a, b: (a @ (b.flip(0) if computed else b)).relu(), effort="full")
    assert decision.winner == f"tensor_core {winner}"


@pytest.mark.parametrize(
    ("ours", "reason"),
    [
        (Timing(9.8, 9.8, 5), "our best ran at 1.02x"),
        (Timing(9, 9, 5), "1.11x cuBLAS + pointwise, which CUDA graphs would undo"),
        (Timing(11, 5, 5), "L2 cache"),
        (Timing(5, 5, 30), "longer to launch"),
    ],
)
def test_stock_stays_unless_clearly_beaten(clock, ours, reason):
    clock.times = lambda name: Timing(10, 10, 20) if name == STOCK else ours
    (decision,) = clock.run()
    assert (decision.winner, decision.ours, decision.fused) == (STOCK, False, ())
    assert reason in decision.reason


@pytest.mark.parametrize(("l2_bytes", "ours"), [(48 * 48, True), (48 * 48 + 1, False)])
def test_time_in_the_cache_does_not_count_for_weights_that_cannot_stay_there(
    clock, monkeypatch, l2_bytes, ours
):
    resize_l2(monkeypatch, l2_bytes)
    clock.times = lambda name: Timing(10, 10, 20) if name == STOCK else Timing(11, 5, 5)
    assert [decision.ours for decision in clock.run()] == [ours]


@pytest.mark.parametrize(("time", "wins"), [(5.8, True), (6.2, False)])
def test_a_kernel_that_overlaps_has_a_head_start_on_our_others(clock, monkeypatch, time, wins):
    name, configs = "tensor_core 64x32x64", tensor_core.configs

    def one_overlaps(*args):
        return [dataclasses.replace(it, pdl=it.name == name) for it in configs(*args)]

    monkeypatch.setattr(tensor_core, "configs", one_overlaps)
    monkeypatch.setattr(timer, "measure_apart", clock.measure)
    clock.times = lambda candidate: Timing(*[{STOCK: 100, name: time}.get(candidate, 5)] * 2, 10)
    (decision,) = clock.run()
    assert (decision.winner == name, decision.times[name]) == (wins, time)


def test_force_takes_ours_even_when_slower(clock):
    clock.times = lambda name: Timing(10, 10, 20) if name == STOCK else Timing(20, 20, 20)
    (decision,) = clock.run(mode="force")
    assert (decision.ours, decision.reason) == (True, "forced, at 0.50x cuBLAS + pointwise")


def test_equal_problems_are_tuned_once_and_are_remembered(clock):
    def twice(a, b):
        return ((a @ b).relu() @ b).relu()

    first = clock.run(twice)
    assert clock.measurements == 2  # prescreening and the final round
    assert [decision.ours for decision in first] == [True, True]
    assert clock.run(twice) == first
    assert clock.measurements == 2
    clock.run(lambda a, b: (a @ b).abs())
    assert clock.measurements == 4


@pytest.mark.parametrize("way", ["effort", "inductor", "torch", "cudnn"])
def test_without_timing_one_kernel_is_built_and_checked(clock, monkeypatch, request, way):
    started, start = set(), precompile.Built.start
    monkeypatch.setattr(precompile.Built, "start", lambda self, new: (started.update(new), start(self, new)))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", way == "cudnn")
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(way == "torch")
    with inductor_config.patch(deterministic=way in ("inductor", "torch")):
        (decision,) = clock.run(mode="force", effort="none" if way == "effort" else "full")
    assert (decision.ours, decision.times, clock.measurements) == (True, {}, 0)
    assert len(started) == 2  # ours, and stock's pointwise kernel


@pytest.mark.parametrize(
    ("fn", "sizes", "dtype", "reason"),
    [
        (torch.mm, (4096, 4096, 4096), torch.bfloat16, "nothing to fuse"),
        (lambda a, b: (a @ b).relu(), (4096, 1024, 2048), f32, "exact float32"),
        (lambda a, b: (a @ b).relu(), (4096, 4096, 4096), torch.bfloat16, None),
        (torch.mm, (4096, 4095, 4096), torch.bfloat16, None),
        (torch.mm, (16, 4096, 4096), torch.bfloat16, None),
    ],
)
def test_nothing_is_tuned_where_no_win_is_possible(monkeypatch, fn, sizes, dtype, reason):
    monkeypatch.setattr(_target, "may_time", lambda: True)
    monkeypatch.setattr(tuning.GroupTuner, "__init__", lambda *_: 1 / 0)
    m, k, n = sizes
    with config.patch(effort="quick", disable="bf16x6"), decisions() as made:
        testing.generated_code(fn, meta(m, k, dtype=dtype), meta(k, n, dtype=dtype))
    assert (reason or "ZeroDivisionError") in made[0].reason


@pytest.mark.parametrize(
    ("terminal", "patience", "shown"), [(True, 0, True), (False, 0, False), (True, 600, False)]
)
def test_only_long_tuning_on_a_terminal_shows_progress(clock, monkeypatch, terminal, patience, shown):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_PATIENCE", patience)
    clock.run()
    text = screen.getvalue()
    assert ("inductor_ext: timing [" in text and text.endswith("\r\x1b[K")) if shown else text == ""


def test_a_group_that_writes_into_an_input(clock):
    def fn(a, b):
        return a.clone().addmm_(b, b).relu() + a

    assert [decision.ours for decision in clock.run(fn)] == [True]


def test_each_shape_bucket_is_ranked_once(monkeypatch):
    """A merged group needs all choices of its members, and those need their shortlists."""
    ranked, rank = [], task.rank
    monkeypatch.setattr(task, "rank", lambda group: ranked.append((group, hint(group.work))) or rank(group))
    x = meta(512, 256)
    torch._dynamo.mark_dynamic(x, 0, min=128, max=512)
    with config.patch(mode="force"):
        testing.generated_code(
            lambda x, g, u: (x @ g.T).relu() * (x @ u.T), x, meta(256, 256), meta(256, 256)
        )
    assert any(group.members for group, _ in ranked)
    assert len({(id(group), work) for group, work in ranked}) == len(ranked)
