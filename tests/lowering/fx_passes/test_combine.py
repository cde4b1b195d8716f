"""The weighted sum of each token's results from its experts."""

import functools
import re

import pytest
import torch
from helpers.support import (
    DEVICE,
    INF,
    NAN,
    assert_same,
    assert_within_contract,
    bf16,
    exact_with_region,
    f32,
    f64,
    forced,
    launches,
    meta,
    run_with_region,
)
from helpers.support import quarters as q

from inductor_ext import config, testing
from inductor_ext.lowering.fx_passes.post_grad import combine


def routes(count):
    """Keys without ties, so that every sort gives one order."""
    return torch.randperm(count, device=DEVICE)


def unsorted(rows, keys, k):
    return torch.empty_like(rows).index_copy_(0, keys.argsort(), rows).view(-1, k, rows.shape[1])


def weighted(rows, keys, weights):
    return (unsorted(rows, keys, weights.shape[1]) * weights[..., None]).sum(1)


run, exact = (functools.partial(it, "combine") for it in (run_with_region, exact_with_region))


def test_each_form_of_the_sum():
    def fn(rows, keys, weights):
        return (
            weighted(rows, keys, weights),
            (weights[..., None].float() * unsorted(rows.flip(1), keys, 8)).sum(-2),
            unsorted(rows * 2, keys, 3).float().sum(1),
            (unsorted(rows + 1, keys, 8) * weights[0, :, None]).sum(1),
            rows[:, ::2][keys - 9].view(3, 8, -1).sum(1, dtype=f32),
        )

    rows = q(24, 37)
    rows[5, 1], rows[7, 2] = NAN, INF
    assert exact(fn, (rows, routes(24), q(3, 8))) == 5


def test_dynamic_sizes():
    def fn(rows, keys, weights):
        return (unsorted(rows, keys.flatten(), 4) * weights[..., None]).sum(1)

    calls = [(q(4 * n, width), routes(4 * n).view(n, 4), q(n, 4)) for n, width in ((3, 10), (7, 33))]
    assert exact(fn, *calls, dynamic=True) == 1


def test_it_is_within_the_contract():
    args = torch.randn(40, 50, device=DEVICE).to(bf16), routes(40), torch.rand(5, 8, device=DEVICE).to(bf16)
    (got,), count = run(weighted, args)
    assert_within_contract(weighted, args, got)
    assert count == 1


def test_inputs_that_are_updated_are_read_as_they_were():
    def fn(rows, keys, weights):
        terms = unsorted(rows, keys, 4) * weights[..., None]
        return rows.add_(1), weights.neg_(), terms.sum(1)

    args = q(12, 10), routes(12), q(3, 4)
    (got,), count = run(fn, [it.clone() for it in args])
    assert_same(got, fn(*args))
    assert count == 1


def test_gradients():
    def gradients(fn):
        rows, weights = (it.clone().requires_grad_() for it in operands)
        return torch.autograd.grad(fn(rows, keys, weights).sum(), (rows, weights))

    operands, keys = (q(12, 10), q(3, 4)), routes(12)
    with forced():
        assert_same(gradients(torch.compile(weighted, fullgraph=True)), gradients(weighted))


def test_lookalikes_stay():
    def fn(rows, keys, weights):
        def summed(moved):
            return moved.view(3, 4, -1).sum(1)

        kept = unsorted(rows + 1, keys, 4)
        return (
            summed(rows.index_copy(0, keys[:6], rows[:6])),
            summed(rows.index_copy(0, keys[:6].argsort(), rows[:6])),
            summed(rows.index_copy(0, keys.sort().values, rows)),
            summed(rows.index_put([keys.argsort()], rows, accumulate=True)),
            summed(rows.index_put([keys.argsort()], rows[:1])),
            (unsorted(rows, keys, 4) * rows.view(3, 4, -1)).sum(1),
            unsorted(rows * 2, keys, 4).sum(0),
            (kept.sum(1), kept),
        )

    assert exact(fn, (q(12, 10), routes(12), q(3, 4))) == 0
    assert exact(weighted, (q(12, 10, dtype=f64), routes(12), q(3, 4))) == 0


def test_a_failed_lowering_leaves_the_sum_to_stock(monkeypatch):
    monkeypatch.setattr(combine._Form, "unrolled", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        code = testing.generated_code(weighted, meta(16, 64), meta(16, dtype=torch.int64), meta(2, 8))
    assert launches(code)[-1] == "reduction"


def test_at_full_size_the_rows_are_not_stored_again():
    def code(mode):
        torch._dynamo.reset()
        with config.patch(mode=mode):
            return testing.generated_code(
                weighted, meta(32768, 2048), meta(32768, dtype=torch.int64), meta(4096, 8)
            )

    ours, stocks = code("auto"), code("off")
    assert launches(ours) == ["sort", "pointwise", "pointwise"]
    assert launches(stocks) == ["sort", "pointwise", "reduction"]
    assert [bool(re.search(r"empty_strided_cuda\(\(32768, 2048", it)) for it in (ours, stocks)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(("tokens", "apart"), [(4096, True), (4, False)])
def test_a_large_sum_is_not_fused_into_the_norm_after_it(tokens, apart):
    def normed(*args):
        return torch.nn.functional.rms_norm(weighted(*args), (2048,))

    args = meta(8 * tokens, 2048), meta(8 * tokens, dtype=torch.int64), meta(tokens, 8)
    alone, with_norm = (len(launches(testing.generated_code(fn, *args))) for fn in (weighted, normed))
    assert with_norm == alone + apart
