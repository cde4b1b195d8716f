import pytest
import torch
import torch.nn.functional as F
from helpers.convolutions import channels_last
from helpers.support import DEVICE, INF, NAN, assert_same, bf16, f16, f32, forced, quarters, rewrites

from inductor_ext import _failure, _stage, _target
from inductor_ext.autotune import region_tuner
from inductor_ext.lowering.fx_passes.post_grad import max_pool_gradient


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(max_pool_gradient, "_LARGE", 1)
    monkeypatch.setattr(region_tuner, "_TARGETS", list(_target.Target))  # so that each is verified


def gradient(fn, x):
    """Infinities and NaNs in the incoming gradient must reach only the pixels that were largest."""
    x = x.detach().requires_grad_()
    result = fn(x)
    torch.manual_seed(0)
    grad = channels_last(quarters(*result.shape, dtype=x.dtype))
    grad[0, 0, 0, 0], grad[0, 1, -1, -1] = INF, NAN
    return torch.autograd.grad(result, x, grad)[0]


def applied(rows):
    return [row.winner for row in rows].count("max_pool_gradient")


def image(*size, dtype=f32):
    """Its values differ within each channel, so that no window has two that are largest."""
    return channels_last(torch.rand(*size, device=DEVICE).flatten(2).argsort().view(size).to(dtype))


POOLS = {
    "overlapping": lambda x: F.max_pool2d(x, 3, 2, 1),
    "tiles": lambda x: F.max_pool2d(x, 2, 2, 1),
    "every pixel": lambda x: F.max_pool2d(x, 3, 1, 1),
    "ceil": lambda x: F.max_pool2d(x, (3, 4), (2, 3), (0, 2), ceil_mode=True),
    "gaps": lambda x: F.max_pool2d(x, 2, (3, 4), (0, 1)),
}


@pytest.mark.parametrize(("name", "dtype"), list(zip(POOLS, [f16, bf16, f32] * 2, strict=False)))
@pytest.mark.slow
def test_matches_eager(name, dtype):
    x = image(2, 8, 12, 13, dtype=dtype)
    with forced(), rewrites() as rows:
        got = gradient(torch.compile(POOLS[name], fullgraph=True), x)
    assert applied(rows) == 1
    assert_same(got, gradient(POOLS[name], x), atol=0, rtol=0)


def test_dynamic_sizes_need_no_recompile():
    compiled = torch.compile(pool := POOLS["overlapping"], dynamic=True)
    with forced(), rewrites() as rows, torch._dynamo.config.patch(error_on_recompile=True):
        for x in image(2, 8, 9, 11), image(3, 8, 5, 3):
            assert_same(gradient(compiled, x), gradient(pool, x), atol=0, rtol=0)
    assert applied(rows) == 1


@pytest.mark.slow
def test_stock_takes_over_if_ours_cannot_be_lowered_in_the_graph(monkeypatch):
    def only_alone(*args, by_taps=max_pool_gradient._Pool.by_taps, **kwargs):
        assert _stage.in_standalone(), "no"
        return by_taps(*args, **kwargs)

    monkeypatch.setattr(max_pool_gradient._Pool, "by_taps", only_alone)
    monkeypatch.setattr(_failure, "fallback_reason", _failure.warn)  # which raises when ours is forced
    compiled = torch.compile(pool := POOLS["overlapping"], dynamic=True)
    with forced() as made, pytest.warns(UserWarning, match="lowering failed"):
        for x in image(2, 8, 9, 11), image(3, 8, 10, 12):
            assert_same(gradient(compiled, x), gradient(pool, x), atol=0, rtol=0)
    assert {(row.op, row.ours) for row in made} == {("max_pool2d_with_indices_backward", False)}


@pytest.mark.parametrize(
    "pool",
    [lambda x: F.max_pool2d(x, 3, 2, 1, dilation=2), lambda x: F.max_pool2d(x.contiguous() * 2, 3, 2, 1)],
    ids=["dilated", "channels first"],
)
@pytest.mark.slow
def test_others_stay_with_stock(pool):
    x = image(2, 8, 12, 13)
    with forced(), rewrites() as rows:
        got = gradient(torch.compile(pool, fullgraph=True), x)
    assert applied(rows) == 0
    torch.testing.assert_close(got, gradient(pool, x), equal_nan=True)
