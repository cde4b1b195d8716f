"""Regions that are no matmul pass the same gate: timed against stock, verified, cached and reported."""

import pytest
import torch
import torch.nn.functional as F
from helpers.attention import ATTENTION
from helpers.convolutions import channels_last
from helpers.support import DEVICE, INF, assert_same, f16, launches, meta, rewrites
from torch._inductor import config as inductor_config
from torch._inductor import inductor_prims, select_algorithm
from torch._inductor.utils import run_and_get_code

import inductor_ext
from inductor_ext import _optimisations, config
from inductor_ext.autotune import region, region_tuner
from inductor_ext.autotune.benchmark import standalone, timer
from inductor_ext.autotune.benchmark.timer import Timing
from inductor_ext.autotune.region_benchmark import RegionTuner
from inductor_ext.lowering.fx_passes.post_grad import bmm_to_mm
from inductor_ext.lowering.kernel import log_softmax
from inductor_ext.lowering.layout import group_norm, pooling, separable_pool, upsample
from inductor_ext.report import OVER_BUDGET, Report

sdpa = F.scaled_dot_product_attention


def random(*shape):
    return torch.randn(shape, device=DEVICE).to(f16)


def causal(q):
    steps = torch.arange(q.shape[2], device=q.device)
    return steps[:, None] >= steps


def by_one_weight(x, w):
    return torch.bmm(x.transpose(0, 1), w.expand(6, -1, -1)).relu()


def picked(x, w, labels):
    """As stock writes a cross-entropy for a GPU."""
    logits = (x @ w).float()
    maxima, sums = inductor_prims.prepare_softmax_online(logits, 1)
    return (logits - maxima - sums.log()).gather(1, labels)


KERNELS = *_optimisations.STRATEGIES, *ATTENTION
HEADS = 2, 2, 16, 16
PROGRAMS = {
    "group_norm": lambda: (
        lambda x, bias: F.group_norm(x, 2, None, bias),
        channels_last(random(2, 8, 8, 8)),
        random(8),
    ),
    "group_norm patches": lambda: (lambda x: F.group_norm(x, 1), channels_last(random(2, 16, 2, 4))),
    "upsample": lambda: (lambda x: F.interpolate(x, (9, 11), mode="bilinear"), random(1, 3, 4, 5)),
    "pooling": lambda: (
        lambda x, w: F.conv2d(x, w).relu().mean((2, 3)),
        channels_last(random(2, 8, 16, 8)),
        random(8, 8, 1, 1),
    ),
    "separable_pool max": lambda: (lambda x: F.max_pool2d(x, 5, 1, 2), channels_last(random(1, 2, 3, 2))),
    "separable_pool average": lambda: (lambda x: F.avg_pool2d(x, 7, 2, 3), channels_last(random(1, 2, 3, 2))),
    "conv3d": lambda: (lambda x, w: F.conv3d(x, w).relu(), random(2, 8, 3, 4, 5), random(8, 8, 2, 2, 2) / 8),
    "conv3d computed": lambda: (
        lambda x, w: F.conv_transpose3d(x.relu(), w, stride=2),
        random(1, 8, 3, 4, 5),
        random(8, 8, 2, 2, 2) / 4,
    ),
    "bmm_to_mm": lambda: (by_one_weight, random(4, 6, 16), random(16, 24) / 4),
    "experts": lambda: (
        lambda w, chosen, x: torch.bmm(w[chosen], x),
        random(4, 8, 16) / 4,
        torch.tensor([3, 1], device=DEVICE),
        random(2, 16, 1),
    ),
    "log_softmax": lambda: (
        picked,
        random(3, 16),
        random(16, 128) / 4,
        torch.tensor([[5]] * 3, device=DEVICE),
    ),
    "combine": lambda: (
        lambda rows, keys, w: (rows.index_put([keys.argsort()], rows).view(2, 4, 8) * w).sum(1),
        random(8, 8),
        random(8),
        random(2, 4, 1),
    ),
    "group_ends": lambda: (
        lambda chosen: chosen.float().histc(4, 0, 3).cumsum(0, dtype=torch.int32),
        torch.tensor([3, 1, 1], device=DEVICE),
    ),
    "sdpa_mask causal": lambda: (lambda q: sdpa(q, q, q, causal(q)), random(*HEADS)),
    "sdpa_mask added": lambda: (
        lambda q: sdpa(q, q, q, torch.where(causal(q), 0, -INF).half()),
        random(*HEADS),
    ),
    "sdpa_mask open": lambda: (lambda q: sdpa(q, q, q, causal(q)[-1:].expand(16, 16)), random(*HEADS)),
    "sdpa_mask copied": lambda: (lambda q, bias: sdpa(q, q, q, bias.mT), random(*HEADS), random(2, 16, 16)),
    "sdpa_query": lambda: (
        lambda q, w: F.linear(sdpa(q, q, q).transpose(1, 2).contiguous().flatten(2), w),
        random(*HEADS),
        random(8, 32) / 4,
    ),
}


@pytest.fixture
def run(clock, monkeypatch):
    """Compiles with scripted times for stock's region and for ours. Gives the rows and the code."""
    for module, name in ((group_norm, "_LEAST_ELEMENTS"), (upsample, "_LARGE"), (pooling, "_LARGE")):
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(separable_pool, "_LARGE", 1)
    monkeypatch.setattr(log_softmax, "_LARGE", 1)
    monkeypatch.setattr(log_softmax, "_LONG_ROW", 1)
    monkeypatch.setattr(group_norm, "_LEAST_FOR_PATCHES", 1)
    monkeypatch.setattr(group_norm._users, "feeds_channels_last", lambda *_: True)

    def run(program, ours=50, **settings):
        fn, *args = PROGRAMS[program]() if isinstance(program, str) else program
        clock.times = lambda name: Timing(*[ours if name in _optimisations.REGIONS else 100] * 2, 10)
        torch._dynamo.reset()
        with (
            config.patch({"mode": "auto", "effort": "quick", "disable": KERNELS, **settings}),
            inductor_config.patch(force_layout_optimization=True),
            torch.no_grad(),
            rewrites() as made,
        ):
            got, (code,) = run_and_get_code(torch.compile(fn, fullgraph=True), *args)
        torch.testing.assert_close(got, fn(*args), atol=5e-3, rtol=5e-3)
        return [
            row
            for row in made
            if not row.reason.startswith("by rule:") or row.winner in _optimisations.REGIONS
        ], code

    return run


def statements(code):
    return [line for line in code.splitlines() if line.startswith(" ") and "#" not in line]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.filterwarnings("error:inductor_ext")
def test_a_candidate_applies_only_if_it_is_no_slower(run, program):
    name = program.split()[0]
    with inductor_config.patch(force_disable_caches=True):
        (won,), ours = run(program)
        (lost,), stocks = run(program, ours=160)
    assert (won.winner, won.ours, won.optimisations) == (name, True, (name,))
    assert (won.times, won.margin, won.reason) == ({"stock": 100, name: 50}, 2, "2.00x stock")
    assert (lost.winner, lost.ours, lost.reason) == ("stock", False, f"{name} ran at 0.62x stock")
    assert Report([], [won, lost]).saved_us == 50
    assert statements(ours) != statements(stocks)


@pytest.mark.parametrize("program", ["sdpa_mask added", "bmm_to_mm", "upsample"])
@pytest.mark.filterwarnings("error:inductor_ext")
def test_a_region_is_tuned_in_inference_mode_and_under_autocast(run, program):
    fn, *args = PROGRAMS[program]()
    args = [arg.float() for arg in args] if program.startswith("sdpa") else args
    with torch.inference_mode(), torch.autocast(DEVICE, f16, enabled=program != "upsample"):
        (row,), _ = run((fn, *args))
    assert (row.ours, row.margin) == (True, 2)


@pytest.mark.parametrize(
    ("make", "copied"),
    [
        (lambda q: q * 0.5, False),
        (lambda q: q.mT.contiguous().mT.contiguous(), False),
        (lambda q: q.float().half(), False),
        (lambda q: q, True),
        (lambda q: q.contiguous(), True),
        (lambda q: q.cumsum(1), True),
        (lambda q: q.cumsum(1).mul_(0.5), True),
    ],
)
@pytest.mark.filterwarnings("error:inductor_ext")
def test_a_query_is_timed_with_a_copy_only_if_it_will_be_copied(run, monkeypatch, make, copied):
    def fn(q, k, w):
        return F.linear(sdpa(make(q), k, k).transpose(1, 2).contiguous().flatten(2), w)

    codes, load = [], standalone.load
    monkeypatch.setattr(standalone, "load", lambda it: load(codes.append(it.code) or it))
    with inductor_config.patch(force_disable_caches=True):
        (row,), _ = run((fn, random(*HEADS), random(*HEADS), random(8, 32) / 4))
    stock, ours = (len(launches(code)) for code in codes)
    assert (row.winner, stock, ours) == ("sdpa_query", 2, 1 + copied)


@pytest.mark.parametrize(("before", "ours"), [(lambda x: x + 1, True), (lambda x: x[:1], False)])
def test_a_resize_may_be_a_little_slower_alone_if_stock_would_repeat_the_code_before_it(run, before, ours):
    fn, x = PROGRAMS["upsample"]()
    (row,), _ = run((lambda x: fn(before(x)), x), ours=105)
    assert row.ours == ours


@pytest.mark.parametrize(("before", "copies"), [(torch.relu, 1), (lambda x: x, 2)])
def test_a_volume_is_timed_with_a_copy_only_if_it_is_an_input(run, monkeypatch, before, copies):
    fn, *args = PROGRAMS["conv3d"]()
    graphs, generate = [], standalone.generate
    monkeypatch.setattr(standalone, "generate", lambda graph: generate(graphs.append(graph) or graph))
    with inductor_config.patch(force_disable_caches=True):
        (row,), _ = run((lambda x, w: fn(before(x), w), *args))
    assert (row.winner, [graph.code.count("aten.clone") for graph in graphs]) == ("conv3d", [0, copies])


@pytest.mark.parametrize(
    ("program", "dynamic", "applies"),
    [
        ("upsample", [], True),
        ("upsample", [2, 3], False),
        ("pooling", [0], True),
        ("pooling", [2, 3], False),
        ("separable_pool max", [], False),
        ("group_norm patches", [], False),
    ],
)
@pytest.mark.filterwarnings("error:inductor_ext")
def test_some_forms_never_apply_untimed(run, program, dynamic, applies):
    fn, x, *others = PROGRAMS[program]()
    torch._dynamo.mark_dynamic(x, dynamic)
    (row,), _ = run((fn, x, *others), effort="none")
    assert (row.ours, row.reason.startswith("not timed")) == (applies, not applies)


@pytest.mark.parametrize("program", ["upsample", "pooling"])
@pytest.mark.filterwarnings("error:inductor_ext")
def test_the_form_for_dynamic_sides_is_timed_and_verified(run, program):
    fn, x, *others = PROGRAMS[program]()
    torch._dynamo.mark_dynamic(x, [2, 3])
    (row,), _ = run((fn, x, *others))
    assert (row.winner, row.margin) == (program, 2)


def twice(q):
    return sdpa(y := sdpa(q, q, q, causal(q)).contiguous(), y, y, causal(q))


def test_equal_regions_are_timed_once_and_each_has_a_row(run, clock):
    with inductor_config.patch(force_disable_caches=True):
        made, _ = run((twice, random(*HEADS)))
    assert ([row.margin for row in made], clock.measurements) == ([2, 2], 1)
    assert made[0].source.startswith("test_regions.py:")


def test_an_outcome_is_cached_for_its_sizes(run, clock):
    first, _ = run("bmm_to_mm")
    assert (run("bmm_to_mm", ours=500)[0], clock.measurements) == (first, 1)
    run((by_one_weight, random(8, 6, 16), random(16, 24) / 4))
    assert clock.measurements == 2


def test_feedback_savers_see_a_region(run, monkeypatch):
    seen = []
    savers = [lambda timings, op, *_: seen.append((op, {choice.name: ms for choice, ms in timings.items()}))]
    monkeypatch.setattr(select_algorithm.get_algorithm_selector_cache(), "feedback_saver_fns", savers)
    run("upsample")
    assert seen == [("upsample_bilinear2d", {"stock": 0.1, "upsample": 0.05})]


@pytest.mark.parametrize("effort", ["quick", "none"])
def test_a_wrong_candidate_is_dropped_with_a_warning(run, clock, monkeypatch, effort):
    right = bmm_to_mm._as_one
    monkeypatch.setattr(bmm_to_mm, "_as_one", lambda x, w: right(x, w).roll(1, 0))
    with pytest.warns(UserWarning, match="dropped bmm_to_mm for bmm 6x4x24 float16"):
        (row,), _ = run("bmm_to_mm", effort=effort)
    assert (row.ours, row.refusals) == (False, {"bmm_to_mm": "its result differs from stock's"})
    assert clock.measurements == (effort == "quick")


@pytest.mark.parametrize(("error", "ours"), [(RuntimeError, False), (torch.OutOfMemoryError, True)])
@pytest.mark.filterwarnings("ignore:inductor_ext")
def test_a_failure_leaves_stocks_code_but_a_lack_of_memory_does_not(run, monkeypatch, error, ours):
    def fail(*_):
        raise error("no")

    monkeypatch.setattr(timer, "measure", fail)
    (row,), _ = run("upsample")
    assert (row.ours, row.times) == (ours, {})
    assert ("no memory to time it" if ours else "RuntimeError: no") in row.reason


def test_dynamic_sizes_are_timed_at_those_of_the_call_without_a_guard(run, clock):
    def fn(x, w):
        return torch.bmm(x.transpose(0, 1), w.expand(x.shape[1], -1, -1)).relu()

    compiled, w = torch.compile(fn), random(16, 24)
    with (
        config.patch(mode="auto", effort="quick", disable=_optimisations.STRATEGIES),
        rewrites(without="index_division") as made,
    ):
        for rows in (4, 7):
            torch._dynamo.mark_dynamic(x := random(rows, 6, 16).round(), 0)
            assert_same(compiled(x, w.round()), fn(x, w.round()))
    assert [bool(row.times) for row in made] == [True]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:inductor_ext")
@pytest.mark.parametrize("program", PROGRAMS)
def test_no_region_fails_to_build_with_dynamic_sizes(run, program):
    with torch._dynamo.config.patch(assume_static_by_default=False):
        rows, _ = run(program)
    assert [why for row in rows for why in row.refusals.values() if "did not build" in why] == []


def test_a_repeated_mask_with_dynamic_strides_is_copied(run):
    def fn(q):
        q, length = q[:, :, 1:], q.shape[2] - 1
        rows = torch.arange(length, device=q.device) >= 0
        return sdpa(q, q, q, rows[None, None, :, None].expand(2, 1, length, length))

    torch._dynamo.mark_dynamic(q := random(2, 2, 17, 16), 2)
    (row,), _ = run((fn, q))
    assert row.winner == "sdpa_mask" and row.times


def test_tuning_leaves_the_random_state_alone(run):
    program = PROGRAMS["sdpa_mask causal"]()
    before = torch.get_rng_state()
    assert run(program)[0][0].ours
    assert torch.equal(torch.get_rng_state(), before)


def test_the_rows_come_back_once_from_inductors_cache(run, clock):
    with inductor_config.patch(fx_graph_cache=True):
        cold, _ = run("sdpa_mask causal")
        hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
        warm, _ = run("sdpa_mask causal")
    assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] == hits + 1
    assert warm == cold and len(cold) == 1
    assert "sdpa_mask" in str(inductor_ext.report())


@pytest.mark.interpreter  # with a GPU, the tests of grouped heads run it
def test_grouped_heads_are_timed_against_their_repeat(monkeypatch):
    """Only CUDA has these kernels, so this reads the code of the two batches."""
    codes = []

    def choose(it):
        with standalone.isolated():
            operands = list(map(standalone.Operand.like, it.inputs))
            for function in (it.stock, it.candidates[0].function):
                codes.append(launches(standalone.generate(standalone.trace(function, operands)).code))

    def fn(q, k, v):
        k, v = (x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (k, v))
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]

    monkeypatch.setattr(region_tuner, "choose", choose)
    with config.patch(disable=ATTENTION):
        code = inductor_ext.testing.generated_code(
            fn, meta(2, 8, 64, 64), meta(2, 2, 64, 64), meta(2, 2, 64, 64)
        )
    attention = ["_scaled_dot_product_flash_attention"]
    assert codes == [launches(code), attention] and len(codes[0]) > 1


def test_results_agree_up_to_rounding_only():
    wanted = torch.randn(1000).bfloat16()
    one_wrong, one_nan = wanted.clone(), wanted.clone()
    one_wrong[5], one_nan[5] = wanted[5] + 0.5, torch.nan
    others = wanted * (1 + 2**-7), wanted * 1.1, one_wrong, one_nan
    assert [region.close(other, wanted) for other in others] == [True, False, False, False]


def norms(*batches):
    def fn(*images):
        return [F.group_norm(x, 2) for x in images]

    return fn, *(channels_last(random(batch, 8, 8, 8)) for batch in batches)


@pytest.mark.parametrize(
    ("batches", "ours", "budget", "second"),
    [
        ((2, 4), 50, 1, (True, f"2.00x stock at a size near this; {OVER_BUDGET}")),
        ((2, 4), 200, 1, (False, f"no gain at a size near this; {OVER_BUDGET}")),
        ((2, 4), 50, 100, (True, "2.00x stock")),
        ((2, 4), 90, 1, (True, "1.11x stock")),
        ((2, 18), 50, 1, (True, "2.00x stock")),
    ],
)
@pytest.mark.slow
def test_on_a_short_budget_a_clear_outcome_holds_for_sizes_near_it(run, batches, ours, budget, second):
    (first, other), _ = run(norms(*batches), ours, budget=budget)
    assert first.times and (other.ours, other.reason) == second
    assert bool(other.times) != other.reason.endswith(OVER_BUDGET)


@pytest.mark.slow
def test_past_the_deadline_a_region_is_verified_but_not_stored_as_timed(run, clock, monkeypatch):
    verified, verify = [], RegionTuner.verify
    monkeypatch.setattr(RegionTuner, "verify", lambda *it: verified.append(1) or verify(*it))
    clock.seconds_per_measurement = 2
    (_, late), _ = run(norms(2, 18), budget=1)
    assert late.ours and late.reason.endswith(OVER_BUDGET) and (clock.measurements, len(verified)) == (1, 2)
    (_, again), _ = run(norms(2, 18), budget=1)
    assert again.times
