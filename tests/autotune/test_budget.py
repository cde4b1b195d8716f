"""What is timed within a budget, what the cost model decides, and what is stored of each."""

import dataclasses
import functools
import math
import threading
import types
from concurrent.futures import Future
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers.clock import STOCK, sabotage
from helpers.convolutions import Conv
from helpers.support import decisions, meta
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch._inductor.codecache import LambdaFuture
from torch._inductor.utils import clear_caches

from inductor_ext import _cache, _target, config, testing
from inductor_ext.autotune import budget, priority, stopwatch, tuning
from inductor_ext.autotune.benchmark import generate, precompile
from inductor_ext.autotune.benchmark.timer import Timing
from inductor_ext.autotune.budget import Budget, Cost
from inductor_ext.autotune.outcome import Outcome
from inductor_ext.report import OVER_BUDGET, Report
from inductor_ext.templates.conv import problem as conv_problem
from inductor_ext.templates.heuristics import prologue
from inductor_ext.templates.heuristics.arch import Trust
from inductor_ext.templates.matmul import problem, tensor_core

SHORT = 0.35  # seconds, which pay for timing two choices against stock and no more


@pytest.fixture
def estimates(monkeypatch):
    """Sets stock's estimate to 1000 cycles, our best to this share of it, and each other a little higher."""

    def set_to(share):
        def configs(*args):
            offered = sorted(stock(*args), key=lambda it: (it.cycles, it.name))
            return [dataclasses.replace(it, cycles=1000 * share + i) for i, it in enumerate(offered)]

        monkeypatch.setattr(tensor_core, "configs", configs)

    stock = tensor_core.configs
    monkeypatch.setattr(problem.Problem, "stock_cycles", lambda *_: 1000)
    set_to(0.5)
    return set_to


def once_and_twice(a, b):
    return (((a @ b).relu() @ b).abs() @ b).abs()


def how(made):
    return ["estimated" if it.reason.endswith(OVER_BUDGET) else "timed" if it.times else "" for it in made]


def untried(decision):
    return [name for name, reason in decision.refusals.items() if reason == OVER_BUDGET]


@pytest.mark.parametrize(("share", "ours"), [(0.8, True), (0.9, False)])
def test_with_no_budget_only_a_gain_of_15_percent_by_estimate_replaces_stock(clock, estimates, share, ours):
    estimates(share)
    (decision,) = clock.run(budget=0)
    assert (decision.ours, how([decision]), clock.measurements) == (ours, ["estimated"], 0)
    assert Report([decision]).details().endswith("its budget left 1 of 1 decisions to estimates.")


def test_what_the_cost_model_chooses_is_verified(clock, estimates, monkeypatch):
    (first,) = clock.run(budget=0)
    sabotage(monkeypatch, first.winner, "3.0", "4.0")
    with pytest.warns(UserWarning, match="differs"):
        (second,) = clock.run(budget=0)
    assert second.ours and "differs" in second.refusals[first.winner]


def test_past_the_deadline_the_smaller_saving_is_left_to_the_cost_model(clock, estimates):
    clock.seconds_per_measurement = 60
    made = clock.run(once_and_twice, budget=100)
    assert how(made) == ["estimated", "timed", "timed"]
    assert all(decision.ours for decision in made)


def test_an_estimate_is_not_stored_as_timed(clock, estimates):
    clock.seconds_per_measurement = 60
    clock.run(once_and_twice, budget=100)
    assert how(clock.run(once_and_twice, budget=100)) == ["timed"] * 3
    assert clock.measurements == 4  # two for each problem


def test_a_timed_outcome_serves_a_smaller_budget(clock, estimates):
    clock.times = lambda name: Timing(*[10 if name == STOCK else 50] * 2, 10)
    timed = clock.run()
    assert not timed[0].ours and clock.run(budget=0) == timed


def test_the_plan_pays_for_the_group_with_more_at_stake(clock, estimates):
    estimates(0.99)
    made = clock.run(once_and_twice, budget=SHORT)
    assert how(made) == ["estimated", "timed", "timed"]
    assert len(made[1].times) == 3 and untried(made[1])


def test_a_larger_budget_times_the_choices_that_a_smaller_left_out(clock, estimates):
    estimates(0.99)
    (narrow,) = clock.run(budget=SHORT)
    assert (clock.run(budget=SHORT), clock.measurements) == ([narrow], 2)
    (wide,) = clock.run(budget=math.inf)
    assert not untried(wide) and wide.times.keys() == {*narrow.times, *untried(narrow)}


def test_another_choice_stands_in_if_all_that_were_timed_are_wrong(clock, estimates, monkeypatch):
    (first,) = clock.run(budget=SHORT)
    timed = first.times.keys() - {STOCK}
    sabotage(monkeypatch, "|".join(timed), "3.0", "4.0")
    with pytest.warns(UserWarning, match="differs"):
        (second,) = clock.run(budget=SHORT)
    assert second.ours and how([second]) == ["estimated"]
    assert timed and all("differs" in second.refusals[name] for name in timed)


@pytest.mark.parametrize(
    ("settings", "spills", "kept"),
    [
        ({"budget": 0}, 65, False),
        ({"effort": "none"}, 65, False),
        ({"budget": 0}, 64, True),
        ({"budget": math.inf}, 500, True),
        ({"budget": 0, "mode": "force"}, 500, True),
    ],
)
def test_a_kernel_that_spills_must_be_timed(clock, estimates, monkeypatch, settings, spills, kept):
    monkeypatch.setattr(precompile.Built, "spills", lambda built, source: spills)
    (made,) = clock.run(**settings)
    assert made.ours == kept
    assert ("it spills 65 registers, and was not timed" in made.refusals.values()) != kept


def test_a_prologue_whose_gain_is_unsure_needs_timing(clock, monkeypatch):
    def fn(a, b):
        return F.conv2d(a.view(1, 6, 8, 48).permute(0, 3, 1, 2).abs(), b.view(48, 48, 1, 1)).relu()

    monkeypatch.setattr(prologue, "surely_saves", lambda *_: False)
    monkeypatch.setattr(prologue, "saving", lambda *_: 1000)
    monkeypatch.setattr(conv_problem.Problem, "stock_cycles", lambda *_: 1e6)
    (estimated,), (timed,) = (clock.run(fn, _only="implicit_gemm 64x64x", budget=it) for it in (0, SHORT))
    assert estimated.ours and "prologue" not in estimated.winner
    assert {*timed.times} == {"cuDNN + pointwise", estimated.winner, f"{estimated.winner} with prologue"}


@pytest.mark.parametrize(("seconds", "expected"), [(None, "timed"), (100, "estimated")])
def test_full_effort_obeys_only_a_budget_that_is_set(clock, estimates, seconds, expected):
    clock.seconds_per_measurement = 1000
    assert how(clock.run(once_and_twice, effort="full", budget=seconds))[0] == expected


def test_each_graph_has_its_own(clock, estimates):
    def two_graphs(a, b):
        a = (a @ b).relu()
        torch._dynamo.graph_break()
        return (a @ b).abs()

    clock.seconds_per_measurement = 60
    assert how(clock.run(two_graphs, budget=100)) == ["timed", "timed"]


def test_merged_groups_spend_from_the_same_budget(clock, estimates):
    def gated(a, b):
        return F.silu(a @ b) * (a @ b.T.contiguous().T.flip(0))

    def timed_merges(**settings):
        with inductor_config.patch(force_disable_caches=True):
            made = clock.run(gated, mode="force", **settings)
        assert "gated_mlp" in made[-1].optimisations
        return how(made)

    clock.seconds_per_measurement = 30
    assert timed_merges(budget=100) == ["estimated", "estimated"]
    assert "timed" in timed_merges(budget=200)


def test_the_budget_is_in_the_key_of_a_graph_only_where_something_is_timed(clock, estimates):
    def hit(**settings):
        clear_caches()
        counters.clear()
        with inductor_config.patch(fx_graph_cache=True):
            made = clock.run(**settings)
        return counters["inductor"]["fxgraph_cache_hit"], how(made)

    assert [hit(budget=0), hit(budget=0), hit()] == [(0, ["estimated"]), (1, ["estimated"]), (0, ["timed"])]
    with config.patch(effort="none"):
        before = _cache.graph_stamp()
        with config.patch(budget=5):
            assert _cache.graph_stamp() == before


def test_the_default_grows_with_the_graph_and_plans_alike_on_any_machine(monkeypatch):
    def default(nodes, workers):
        monkeypatch.setattr(budget, "get_compile_threads", lambda: workers)
        return Budget.of(nodes)

    small, large, slow = default(10, 16), default(5000, 16), default(5000, 2)
    assert small.plan < large.plan < large.deadline < slow.deadline
    assert (slow.plan, slow.workers) == (large.plan, large.workers)


def test_what_dynamos_graph_has_used_counts_for_the_first_aten_graph_only():
    module, seen = torch.fx.symbolic_trace(lambda x: x + 1), []
    with budget.for_a_graph(module, before_tracing=True):
        budget.current().spent, budget.current().reserved = 2.0, Cost(1.0)
        for _ in ("forward", "backward"):
            with budget.for_a_graph(module):
                seen.append((budget.current().spent, budget.current().reserved))
    assert seen == [(2.0, Cost(1.0)), (0.0, Cost())]


def test_a_second_counts_for_one_step_and_once_for_the_budget(monkeypatch):
    clock = types.SimpleNamespace(perf_counter=lambda: clock.now, now=0)
    monkeypatch.setattr(stopwatch, "time", clock)
    monkeypatch.setattr(stopwatch, "SECONDS", type(stopwatch.SECONDS)(float))
    its = Budget(plan=10, deadline=10, workers=1)
    with its.spending(), stopwatch.step("outer"):
        clock.now += 1
        with its.spending(), stopwatch.step("inner"):
            clock.now += 2
            with stopwatch.step("free", on_budget=False):
                clock.now += 4
    assert (stopwatch.SECONDS, its.spent) == ({"outer": 1, "inner": 2, "free": 4}, 3)


def narrow_block(x, w, v):
    """Its second product takes in the norm, and that group then takes in the first product."""
    return F.layer_norm(x + F.linear(F.gelu(F.linear(x, w)), v), x.shape[-1:])


@pytest.fixture
def events(monkeypatch):
    """Has each source as it starts to build, and "timing" for each tuner that runs. Nothing is built."""
    events = []

    def start(built, sources):
        events.extend(source for source in sources if not built.is_started(source))
        built._started.update(dict.fromkeys(sources))

    def run(tuner):
        events.append("timing")
        return Outcome(next(iter(tuner.choices)), "scripted")

    monkeypatch.setattr(_target, "may_time", lambda: not _target.is_over_budget())
    monkeypatch.setattr(precompile.Built, "start", start)
    monkeypatch.setattr(tuning, "_run", run)
    with inductor_config.patch(force_disable_caches=True):
        yield events


def test_the_kernels_of_merged_groups_are_building_before_anything_is_timed(events):
    with config.patch(budget=0), decisions() as made:
        testing.generated_code(narrow_block, meta(200704, 96), meta(384, 96), meta(96, 384))
    assert {"norm", "back_to_back"} <= set(made[-1].optimisations)
    assert set(events[events.index("timing") :]) == {"timing"}


def test_a_merge_is_expected_to_save_as_much_as_it_later_can(events, monkeypatch):
    """Its parts get kernels of ours. A share of the plan that it did not use would be lost to other ops."""
    savings, allot = [], priority.allot

    def note(its, entries, later=()):
        savings.extend(it.saving for it in (*entries, *later) if it.bucket.members)
        allot(its, entries, later)

    monkeypatch.setattr(priority, "allot", note)
    with config.patch(disable="norm"):
        testing.generated_code(narrow_block, meta(200704, 96), meta(384, 96), meta(96, 384))
    *expected, real = savings
    assert set(expected) == {real}


def test_kernels_are_building_before_the_code_of_equal_layers_is_generated(events, monkeypatch):
    def layers(x, *weights):
        return functools.reduce(lambda x, w: F.gelu(F.linear(x, w)), weights, x)

    ours = generate.ours
    monkeypatch.setattr(generate, "ours", lambda choice: (events.append(choice.group.node), ours(choice))[1])
    testing.generated_code(layers, meta(4096, 1024), *(meta(1024, 1024) for _ in range(3)))
    first, second, _ = dict.fromkeys(it for it in events if not isinstance(it, str))
    builds = [i for i, it in enumerate(events) if isinstance(it, str) and it != "timing"]
    assert len(builds) > 2 and events.index(first) < min(builds) < max(builds) < events.index(second)


@pytest.mark.parametrize(("spent", "position"), [(0, 1), (60, 0)])
def test_a_slow_build_lets_others_go_first_unless_the_deadline_is_near(monkeypatch, spent, position):
    slow, quick, built = Future(), Future(), precompile.Built()
    built._started = {"slow": LambdaFuture(None, slow), "quick": LambdaFuture(None, quick), "built": object()}
    waiting = [
        tuning._Started(None, None, sources, over_budget=False) for sources in (["slow"], ["built", "quick"])
    ]
    monkeypatch.setattr(_target, "may_time", lambda: True)
    monkeypatch.setattr(budget, "current", lambda: Budget(70, 100, 16, spent=spent))
    threading.Timer(0.05, quick.set_result, [None]).start()
    assert tuning._next(waiting, built) == position


@pytest.mark.parametrize(
    ("cycles", "started", "timed"), [(1100, True, True), (1100, False, False), (900, False, True)]
)
def test_a_merge_with_little_to_gain_is_not_worth_a_wait_for_its_build(cycles, started, timed):
    choice = mock.Mock(needs_timing=False, **{"config.cycles": cycles, "group.epilogue.reduces": False})
    bucket = mock.Mock(choices=[choice], **{"group.trust": Trust()})
    entry = priority.Entry(bucket, weight=1, baseline=1000, timed=[choice])
    priority.drop_late_builds(Budget(1, 1, 16, cutoff=100), entry, lambda _: started)
    assert entry.timed == [choice] * timed


@pytest.mark.parametrize(("needs_timing", "least", "most"), [(True, 500, 500), (False, 0, 1)])
def test_timing_a_group_that_needs_it_is_worth_its_whole_saving(needs_timing, least, most):
    choice = mock.Mock(needs_timing=False, config=mock.Mock(cycles=500))
    group = mock.Mock(needs_timing=needs_timing, trust=mock.Mock(error=0.1))
    ((_, gain),) = priority.Entry(mock.Mock(choices=[choice], group=group), 1, 1000).gains()
    assert least <= gain <= most


@pytest.mark.parametrize(("merged", "first"), [(900, "apart"), (2100, "in a merge")])
def test_an_op_that_a_merge_is_likely_to_replace_is_timed_last(merged, first):
    def entry(kind, cycles, baseline, weight, ops=()):
        choice = mock.Mock(needs_timing=False, **{"config.cycles": cycles, "group.epilogue.reduces": False})
        group = mock.Mock(kind=kind, trust=Trust(), needs_timing=False, ops=ops)
        return priority.Entry(mock.Mock(choices=[choice], group=group), weight, baseline)

    entries = [entry("in a merge", 1000, 1000, weight=2), entry("apart", 1000, 1000, weight=1)]
    later = entry("merged", merged, 2000, weight=0.01, ops=[entries[0].bucket.group])
    priority.allot(Budget(0.2, 1, 16), entries, [later])
    assert [it.bucket.group.kind for it in entries if it.timed] == [first]


def test_the_two_gradients_of_a_convolution_are_both_built_ahead(events, monkeypatch):
    """Their summaries are equal."""
    conv, ahead, start = Conv((64, 64, 28, 28), (64, 64, 1, 1), dtype=torch.bfloat16), [], tuning.start
    monkeypatch.setattr(
        tuning, "start", lambda buckets, *rest: (ahead.extend(buckets), start(buckets, *rest))
    )
    x, w = conv.operands(meta)
    testing.generated_code(lambda *args: [conv.gradient(which, *args) for which in (0, 1)], x.clone(), x, w)
    assert [count for _, count in ahead] == [1, 1]
