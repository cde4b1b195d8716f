"""Attention is timed against stock's code on lifelike and on dense masks, and verified against it."""

import pytest
import torch
from helpers.attention import assert_close_to_float64, attention_rows, mask, operands, sdpa
from helpers.gpu_attention import as_on_a_gpu
from helpers.support import INF, rewrites

from inductor_ext import _stage, config
from inductor_ext.autotune.benchmark import timer
from inductor_ext.autotune.benchmark.timer import Timing
from inductor_ext.codegen.attention_kernel import AttentionKernel
from inductor_ext.lowering.fx_passes.post_grad.attention import inputs
from inductor_ext.lowering.kernel.attention import lower

FLASH, SHORT = "attention 64x64 w4 s3", "attention_short 64 of 64 w4"


@pytest.fixture
def run(clock):
    """Stock takes 100 us. `ours` has our time on the lifelike mask and on the dense one."""

    def run(fn=sdpa, ours=(50, 90), only=FLASH, args=None, **settings):
        def time(name):
            usual = ours[(clock.measurements - 1) % len(ours)]
            return Timing(*[100 if name == "stock" else 60 if "shared" in name else usual] * 2, 10)

        clock.times = time
        args = args or (*operands(40, 70, count=1), mask("causal", 40, 70))
        settings = {"mode": "auto", "effort": "quick", "_only": only, **settings}
        torch._dynamo.reset()
        with as_on_a_gpu(), config.patch(settings), rewrites() as made:
            assert_close_to_float64(fn, args, torch.compile(fn, fullgraph=True)(*args))
        return attention_rows(made)

    return run


@pytest.mark.parametrize(
    ("ours", "winner", "reason"),
    [
        ((50, 100), FLASH, "2.00x stock"),
        ((98, 50), "stock", f"{FLASH} ran at 1.02x stock"),
        ((50, 125), "stock", f"{FLASH} ran at 2.00x stock, but at 0.80x on its worst inputs"),
    ],
)
@pytest.mark.filterwarnings("error:inductor_ext")
def test_it_must_win_on_a_lifelike_mask_and_tie_on_a_dense_one(run, ours, winner, reason):
    (row,) = run(ours=ours)
    assert (row.winner, row.reason, row.times) == (winner, reason, {"stock": 100, FLASH: ours[0]})


def test_layers_are_timed_once_and_share_the_cost_of_their_mask(run, clock):
    def layers(q, k, v, seen):
        return [sdpa(x, k, v, seen) for x in (q * 2, q * 3, q * 4)]

    rows = run(layers, ours=(120, 120))
    assert [row.times[FLASH] for row in rows if row.ours] == [80] * 3
    assert clock.measurements == 2


def test_an_outcome_is_cached(run, clock):
    (first,), (again,) = run(), run(ours=(500, 500))
    assert (again.winner, again.times, clock.measurements) == (FLASH, first.times, 2)


def test_what_is_not_timed_stays_with_stock(run, clock):
    (row,) = run(effort="none")
    assert (row.ours, row.reason, clock.measurements) == (False, "not timed, as nothing may be", 0)


@pytest.mark.parametrize(
    ("only", "old", "new"), [(FLASH, "places & 24", "places & 8"), (SHORT, "s1, filled)", "s1, s1)")]
)
def test_a_kernel_that_misreads_the_mask_is_dropped(run, monkeypatch, only, old, new):
    monkeypatch.setattr(AttentionKernel, "completed", lambda _, text: text.replace(old, new))
    with pytest.warns(UserWarning, match=f"dropped {only} for"):
        (row,) = run(only=only)
    assert (row.ours, row.refusals) == (False, {only: "its result differs from stock's"})


@pytest.mark.filterwarnings("error:inductor_ext")
def test_decoding_is_timed_without_overlapping_itself(run, monkeypatch, clock):
    monkeypatch.setattr(timer, "measure_apart", clock.measure)
    (row,) = run(only="attention_decode 16x64", args=(*operands(1, 200), mask("right", 1, 200)))
    assert row.ours and row.margin == 2


@pytest.mark.parametrize("backend", ["cudnn", "efficient"])
@pytest.mark.filterwarnings("error:inductor_ext")
def test_both_passes_are_timed_and_verified(clock, backend):
    clock.times = lambda name: Timing(*[100 if name == "stock" else 50] * 2, 10)
    q, k, v = (x.requires_grad_() for x in operands(40, 50, count=1))
    settings = config.patch(mode="auto", effort="quick", _only=f"{FLASH}|backward 64x64 w4 s3")
    with as_on_a_gpu(backend), settings, rewrites() as made:
        torch.compile(sdpa)(q, k, v, mask("causal", 40, 50)).sum().backward()
    assert [(row.winner.split()[0], row.margin) for row in made] == [
        ("attention", 2),
        ("attention_backward", 2),
    ]


@pytest.mark.parametrize(
    "fn", [sdpa, lambda q, k, v, seen: (q @ k.mT).masked_fill(~seen, -INF).softmax(-1) @ v]
)
def test_stock_takes_over_if_the_winner_cannot_be_lowered_in_the_graph(run, monkeypatch, fn):
    def only_alone(*args, lower=lower.lower, **options):
        results = lower(*args, **options)
        assert _stage.in_standalone(), "no"
        return results

    monkeypatch.setattr(lower, "lower", only_alone)
    args = *operands(40, 70, count=2), mask("causal", 40, 70)
    for x in (args[0], args[3]):
        torch._dynamo.maybe_mark_dynamic(x, 2)
    with pytest.warns(UserWarning, match="lowering attention failed"):
        (row,) = run(fn, args=args)
    assert not row.ours and row.reason.startswith("lowering attention failed: AssertionError")


def test_the_masks_of_the_benchmark():
    seen = inputs._lifelike(torch.empty(4, 1, 256, 256), is_causal_anyway=False)
    assert seen.any(-1).all() and not seen.triu(1).any() and len(set(seen.sum((1, 2, 3)).tolist())) == 4
    blocks = inputs._scattered(torch.empty(256, 256)).view(4, 64, 4, 64)
    assert blocks.any(3).any(1).all() and not blocks.all(3).all(1).any()
