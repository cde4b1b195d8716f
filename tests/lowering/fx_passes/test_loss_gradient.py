"""The row sums in a cross-entropy's gradient are taken in closed form."""

import pytest
import torch
import torch.nn.functional as F
from helpers.support import DEVICE, INF, assert_within_contract, f32, forced, quarters, rewrites
from torch._inductor.utils import run_and_get_code

from inductor_ext import config
from inductor_ext.autotune.benchmark.timer import Timing
from inductor_ext.lowering.fx_passes.post_grad import loss_gradient

ROWS, WORDS = 6, 40


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(loss_gradient, "_LARGE", 1)


def gradient(loss, logits, scale=1.0, dynamic=False):
    labels = torch.tensor([0, WORDS - 1, -100, 7, 7, 21], device=DEVICE)
    logits = logits.detach().requires_grad_()
    for rows in (logits, labels) if dynamic else ():
        torch._dynamo.mark_dynamic(rows, 0)
    result = loss(logits, labels)
    return torch.autograd.grad(result, logits, torch.full_like(result, scale))[0]


def widened(logits):
    return logits.to(torch.promote_types(logits.dtype, f32))


def smoothed(logits, labels):
    return F.cross_entropy(widened(logits), labels, label_smoothing=0.1)


def for_each_row(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


def weighted(logits, labels):
    return F.cross_entropy(logits, labels, torch.linspace(0.5, 2, WORDS, dtype=logits.dtype, device=DEVICE))


@pytest.mark.parametrize(("loss", "applies"), [(for_each_row, True), (weighted, False)])
def test_the_gradient_is_eagers_also_where_it_overflows(loss, applies):
    logits, compiled = quarters(ROWS, WORDS) * 8, torch.compile(loss, fullgraph=True)
    with forced(), rewrites() as made:
        got, overflowed = gradient(compiled, logits), gradient(compiled, logits, INF)
    assert (loss_gradient.NAME in [row.winner for row in made]) == applies
    assert_within_contract(lambda x: gradient(loss, x), [logits], got)
    assert torch.equal(overflowed.isfinite(), gradient(loss, logits, INF).isfinite())


@pytest.mark.parametrize(("ours", "winner"), [(50, loss_gradient.NAME), (160, "stock")])
@pytest.mark.filterwarnings("error:inductor_ext")
def test_it_is_raced_and_then_needs_no_reduction(clock, ours, winner):
    clock.times = lambda name: Timing(*[ours if name == loss_gradient.NAME else 100] * 2, 10)
    logits = quarters(ROWS, WORDS) * 8
    with config.patch(mode="auto", effort="quick"), rewrites() as made:
        got, (_, code) = run_and_get_code(gradient, torch.compile(smoothed), logits, dynamic=True)
    assert [row.winner for row in made if row.times] == [winner]
    assert (f"r0_numel = {WORDS}" in code) == (winner == "stock")
    assert_within_contract(lambda x: gradient(smoothed, x), [logits], got)


def test_rows_that_all_have_one_label():
    def fn(label, scale):
        is_hit = label.expand(ROWS, WORDS) == torch.arange(WORDS, device=DEVICE).view(1, WORDS)
        return torch.where(is_hit, scale, 0.5).sum(1, keepdim=True) * 2

    args = torch.tensor([[3]], device=DEVICE), quarters(1, 1, dtype=f32)
    with forced():
        torch.testing.assert_close(torch.compile(fn)(*args), fn(*args))


@pytest.mark.parametrize("dtype", [torch.bfloat16, f32])
def test_only_a_result_of_16_bits_takes_the_hardwares_exponential(dtype):
    logits = quarters(ROWS, WORDS, dtype=dtype) * 8
    with forced():
        got, (_, code) = run_and_get_code(gradient, torch.compile(smoothed), logits)
    assert ("exp2(" in code, ".exp(" in code) == (dtype != f32, dtype == f32)
    assert_within_contract(lambda x: gradient(smoothed, x), [logits], got)


def test_a_label_beyond_32_bits_is_no_columns():
    def fn(labels, scale):
        is_hit = labels == torch.arange(WORDS, device=DEVICE).view(1, WORDS)
        terms = torch.where(is_hit, scale, 0.5)
        return terms - terms.sum(1, keepdim=True)

    args = torch.tensor([[3], [3 + 2**32], [3 - 2**32]], device=DEVICE), quarters(3, 1, dtype=f32) + 2
    with forced(), rewrites() as made:
        torch.testing.assert_close(torch.compile(fn)(*args), fn(*args))
    assert loss_gradient.NAME in [row.winner for row in made]


def test_the_gradient_takes_the_place_of_the_logits():
    x, w = (quarters(rows, 16).requires_grad_() for rows in (ROWS, WORDS))
    loss = torch.compile(lambda labels: F.cross_entropy(F.linear(x, w).float(), labels))
    with forced("no kernel"), rewrites() as made:
        _, (_, code) = run_and_get_code(lambda: loss(torch.arange(ROWS, device=DEVICE)).backward())
    assert loss_gradient.NAME in [row.winner for row in made]
    assert f"empty_strided_{DEVICE}(({ROWS}, {WORDS})" not in code
