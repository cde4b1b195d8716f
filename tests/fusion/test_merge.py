"""A rewrite must beat the best that was found for its parts, and give their result."""

import tempfile

import pytest
import torch
from helpers.clock import sabotage
from helpers.support import assert_same, decisions
from helpers.support import quarters as q

from inductor_ext import config
from inductor_ext._failure import Unsupported
from inductor_ext.autotune import tuning
from inductor_ext.autotune.benchmark import precompile
from inductor_ext.autotune.benchmark.timer import Timing
from inductor_ext.autotune.task import APART
from inductor_ext.fusion.patterns import gated_mlp, split_heads
from inductor_ext.templates.heuristics import cost


def gated(x, g, u):
    return (x @ g).relu() * (x @ u)


def run(**settings):
    args = q(48, 48), q(48, 48), q(48, 48)
    with config.patch({"mode": "auto", "effort": "quick", **settings}), decisions() as made:
        assert_same(torch.compile(gated)(*args), gated(*args))
    return made


@pytest.mark.parametrize(("together", "kept"), [(50, True), (70, False)])
def test_it_is_kept_only_if_faster_than_our_separate_kernels(clock, together, kept):
    def times(name):
        time = 100 if "cuBLAS" in name else 60 if name == APART else together if "with" in name else 30
        return Timing(time, time, 10)

    clock.times = times
    first, second = run()
    assert first.ours and second.ours
    assert ("with gated_mlp" in first.winner, "with gated_mlp" in second.winner) == (kept, kept)
    if kept:
        assert (second.reason, second.margin) == ("1.20x separate kernels", 2)
    else:
        assert second.refusals["gated_mlp"] == "our best ran at 0.86x separate kernels"


def test_it_needs_less_of_a_lead_over_our_own_kernels_than_over_stock(clock):
    times = {"cuBLAS": 1000, APART: 600, "with": 588, "": 300}
    clock.times = lambda name: Timing(*[next(times[word] for word in times if word in name)] * 2, 10)
    assert "with gated_mlp" in run()[1].winner


@pytest.mark.parametrize(("effort", "tuned"), [("quick", False), ("full", True)])
def test_one_that_is_estimated_far_slower_is_tuned_only_at_full_effort(clock, monkeypatch, effort, tuned):
    estimate = cost.estimate
    monkeypatch.setattr(cost, "estimate", lambda p, *a, **k: estimate(p, *a, **k) * (9 if p.second else 1))
    clock.times = lambda name: Timing(*[100 if "cuBLAS" in name else 60 if name == APART else 30] * 2, 10)
    second = run(effort=effort)[1]
    assert ("with gated_mlp" in second.winner) == tuned
    assert second.refusals.get("gated_mlp") == (
        None if tuned else f"not tuned: estimated far slower than {APART}"
    )


@pytest.mark.parametrize("effort", ["none", "quick"])
def test_a_wrong_one_falls_apart(clock, monkeypatch, tmp_path, effort):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sabotage(monkeypatch, ".* with", "(rows < 48)", "(rows < 47)")
    with pytest.warns(UserWarning, match="dropped .* with gated_mlp"):
        first, second = run(mode="force", effort=effort)
    assert first.ours and second.ours
    assert "with" not in first.winner + second.winner
    assert second.refusals["gated_mlp"] == "no candidate is left"


def test_one_that_fails_leaves_the_parts_as_they_were(clock, monkeypatch):
    clock.times = lambda name: Timing(*[100 if "cuBLAS" in name else 30] * 2, 10)
    monkeypatch.setattr(gated_mlp, "propose", lambda *_: 1 / 0)
    made = run()
    assert [decision.ours for decision in made] == [True, True]
    assert "ZeroDivisionError" in made[1].refusals["gated_mlp"]


def test_each_op_of_a_merged_group_keeps_the_reasons_for_patterns_that_it_lost(clock, monkeypatch):
    def refuse(*_):
        raise Unsupported("no heads here")

    monkeypatch.setattr(split_heads, "propose", refuse)
    made = run(mode="force", effort="none")
    assert [("with gated_mlp" in it.winner, it.refusals.get("split_heads")) for it in made] == [
        (True, "no heads here")
    ] * 2


def test_without_timing_only_the_merged_kernel_is_built(clock, monkeypatch):
    started, start, runs, tune = set(), precompile.Built.start, [], tuning.GroupTuner.run
    monkeypatch.setattr(precompile.Built, "start", lambda self, new: (started.update(new), start(self, new)))
    monkeypatch.setattr(tuning.GroupTuner, "run", lambda *args: runs.append(1) or tune(*args))
    assert "with gated_mlp" in run(mode="force", effort="none")[1].winner
    assert (len(started), len(runs)) == (2, 1)  # ours, and stock's pointwise kernel


def test_its_kernels_are_built_while_its_parts_are_timed(clock, monkeypatch):
    started, start = [], precompile.Built.start

    def note(built, sources):
        started.extend(clock.measurements for source in sources if "with_gate" in source)
        start(built, sources)

    monkeypatch.setattr(precompile.Built, "start", note)
    clock.times = lambda name: Timing(*[100 if "cuBLAS" in name or name == APART else 30] * 2, 10)
    run()
    assert started[0] == 0 < clock.measurements
