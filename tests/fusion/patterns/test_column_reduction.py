"""Sums down the columns of a result, as in training."""

import dataclasses
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.clock import alternating, sabotage, verified
from helpers.convolutions import Conv, channels_last
from helpers.dynamic import at_each_size
from helpers.support import (
    DEVICE,
    assert_within_contract,
    decisions,
    f16,
    f32,
    forced,
    launches,
    meta,
    verify_every_config,
)
from helpers.support import quarters as q

from inductor_ext import config, testing
from inductor_ext.testing import _repairs

SUMS = "column_reduction"


def bias_gradient(grad, weight, x):
    inner = torch.ops.aten.gelu_backward(grad @ weight, x)
    return inner, inner.sum(0)


def statistics(y):
    return y, *torch.var_mean(y.to(torch.promote_types(y.dtype, f32)), (0, 2, 3), correction=0)


def check(fn, *args, only=""):
    """Eager on the CPU sums in float64, so a float32 sum is allowed its own roundings too."""
    with forced(only) as made:
        got = torch.compile(fn, dynamic=False)(*args)
    assert SUMS in made[0].winner, made[0]
    assert_accurate(fn, args, got)


def assert_accurate(fn, args, got):
    for ours, eager, true in zip(got, fn(*args), fn(*(arg.double() for arg in args)), strict=True):
        assert (ours - true).norm() <= 2 * (eager - true).norm() + 4 * torch.finfo(f32).eps * true.norm()


@pytest.mark.parametrize("rows", [2048, 2001])
def test_a_bias_gradient(rows):
    check(bias_gradient, q(rows, 32), q(32, 72), q(rows, 72))


def test_the_sums_are_of_the_rounded_values(clock):
    def fn(x, w):
        y = (x @ w * 2**-20 + alternating(len(x))[:, None]).bfloat16()
        return y, y.sum(0)

    assert verified(SUMS, fn, q(2048, 32).bfloat16(), q(32, 72).bfloat16())


CONVOLUTIONS = {
    "implicit_gemm": Conv((8, 16, 16, 16), (24, 16, 3, 3), padding=1),
    "implicit_gemm, ragged": Conv((7, 8, 17, 17), (72, 8, 1, 3), padding=(0, 1)),
    "implicit_gemm, groups": Conv((8, 16, 16, 16), (24, 8, 3, 3), padding=1),
    "weight_stationary": Conv((7, 16, 17, 17), (24, 4, 3, 3), padding=1),
    "depthwise_nhwc": Conv((7, 12, 17, 17), (12, 1, 2, 1), padding=(1, 0)),
    "depthwise": Conv((7, 12, 17, 17), (12, 1, 1, 2), padding=(0, 1)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_batch_norms_statistics(name):
    conv = CONVOLUTIONS[name]
    check(lambda x, w: statistics(conv(x, w)), *conv.operands(), only=name.split(",")[0])


@pytest.mark.parametrize("groups", [1, 32])
def test_the_sums_of_a_batch_norms_gradient_after_a_strided_convolution(groups):
    def fn(grad, weight, x, mean):
        back = F.conv_transpose2d(grad, weight, None, 2, 1, 1, groups)
        kept = back.to(mean.dtype).where(x > 0, 0)
        return back, kept.sum((0, 2, 3)), (kept * (x - mean)).sum((0, 2, 3))

    tensors = q(8, 32, 8, 9), q(32, 32 // groups, 3, 3), q(8, 32, 16, 18)
    check(fn, *map(channels_last, tensors), q(32, 1, 1, dtype=f32))


@pytest.mark.parametrize("only", ["implicit_gemm", "depthwise_nhwc"])
def test_a_variance_is_accurate_beside_a_large_mean(only):
    conv = CONVOLUTIONS[only]
    args = *conv.operands(), torch.full((conv.weight[0], 1, 1), 4096.0, device=DEVICE)
    args[1][0] = 0  # one channel has no spread at all

    def variance(x, w, shift):
        return statistics(conv(x, w) + shift)[1]

    with forced(only) as made:
        got = torch.compile(variance)(*args)
    assert SUMS in made[0].winner
    torch.testing.assert_close(got, variance(*(arg.double() for arg in args)).float(), rtol=1e-3, atol=0)


@pytest.mark.interpreter
def test_a_variance_is_accurate_if_reciprocals_are_an_ulp_off(monkeypatch):
    """A GPU's may be. The interpreter's are correctly rounded."""
    monkeypatch.setitem(_repairs._INSTRUCTIONS, "rcp.approx.ftz.f32", lambda x: np.nextafter(1 / x, np.inf))
    test_a_variance_is_accurate_beside_a_large_mean("depthwise_nhwc")


@pytest.mark.parametrize(
    ("name", "dtype", "addend"),
    [
        ("implicit_gemm", f16, None),
        ("implicit_gemm", f16, f16),
        ("implicit_gemm", f16, f32),
        ("weight_stationary", f16, None),
        ("depthwise", f16, None),
        ("depthwise", f32, f32),
    ],
    ids=str,
)
def test_a_constant_channel_has_no_variance(name, dtype, addend):
    """2,055 rows leave 7 in the last tile, and the reciprocal of 7 rounds badly."""
    conv = CONVOLUTIONS[name]
    size = 1, conv.x[1], 14 + conv.weight[2], 136 + conv.weight[3]
    conv = dataclasses.replace(conv, x=size, padding=0, dtype=dtype)
    x, weight = conv.operands()
    x.fill_(37.25)
    shift = torch.randn(conv.weight[0], 1, 1, device=DEVICE, dtype=addend) if addend else None

    def fn(x, w):
        return statistics(conv(x, w).float() + shift if addend else conv(x, w))

    with forced(name) as made:
        y, variance, mean = torch.compile(fn)(x, weight)
    assert SUMS in made[0].winner
    assert not variance.any()
    assert torch.equal(mean, y[0, :, 0, 0].float())


@pytest.mark.parametrize("size", [(64, 16, 58, 58), (1, 16, 17, 139)], ids=["even", "ragged"])
@pytest.mark.parametrize(
    ("dtype", "after", "short"),
    [(f16, lambda y: y, True), (f16, lambda y: y + 0.1, False), (f32, lambda y: y, False)],
)
def test_only_a_16_bit_product_takes_the_shortcut_to_its_mean(dtype, after, short, size):
    """Pointwise code does not round to 16 bits, whatever the graph's dtypes say."""
    x, weight = channels_last(meta(*size, dtype=dtype)), meta(16, 1, 3, 3, dtype=dtype)
    with config.patch(mode="force"):
        code = testing.generated_code(lambda x, w: statistics(after(F.conv2d(x, w, groups=16))), x, weight)
    assert set(re.findall(r"columns\.add_moments\(.*, (\w+)\)", code)) == {str(short)}


@pytest.mark.parametrize(
    "fn",
    [
        lambda y: y.view(16, -1, 64).sum(1),
        lambda y: y.view(16, -1, 64).sum(1).relu().sum(0),
        lambda y: y.amax(0),
        lambda y: y.sum(),
        lambda y: y[1:].sum(0),
        lambda y: torch.cat([y, y[:1] + 1]).sum(0),
        lambda y: y.view(64, -1).t().sum(0),
    ],
)
def test_other_reductions_stay_outside(fn):
    with config.patch(mode="force"), decisions() as made:
        code = testing.generated_code(lambda a, b: fn(a @ b), meta(65536, 32), meta(32, 64))
    assert SUMS not in made[0].winner
    assert "reduction" in launches(code)


@pytest.mark.parametrize(
    "fn",
    [lambda y: y.sum(0), pytest.param(lambda y: y.var(0), marks=pytest.mark.gpu)],
    ids=["sum", "variance"],
)
def test_a_kernel_that_misses_a_row_is_dropped(clock, monkeypatch, tmp_path, fn):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    sabotage(monkeypatch, ".* with", "tmp0, (rows < 2001)", "tmp0, (rows < 2000)")
    args = q(2001, 16), q(16, 16)
    with pytest.warns(UserWarning, match=f"dropped .* with {SUMS}"), config.patch(mode="force"):
        got = torch.compile(lambda a, b: fn(a @ b))(*args)
    assert_within_contract(lambda a, b: fn(a @ b), args, got)


LARGE = {
    "3x3": Conv((19, 128, 30, 26), (200, 128, 3, 3), padding=1),
    "1x1": Conv((33, 72, 45, 45), (136, 72, 1, 1)),
    "stem": Conv((9, 3, 198, 202), (40, 3, 7, 7), stride=2, padding=3),
    "depthwise": Conv((9, 72, 45, 47), (72, 1, 3, 3), padding=1),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE)
def test_every_config_agrees_with_stock(name):
    conv = LARGE[name]
    assert verify_every_config(lambda x, w: statistics(conv(x, w)), *conv.operands(), only=SUMS)


@pytest.mark.gpu
def test_every_config_of_a_bias_gradient_agrees_with_stock():
    assert verify_every_config(bias_gradient, q(40001, 72), q(72, 328), q(40001, 328), only=SUMS)


def check_at_each_size(fn, make, sizes, only):
    with decisions() as made:
        results = at_each_size(fn, make, sizes, only)
    if "sm_" in (reason := made[0].refusals.get(only, "")):
        pytest.skip(reason)
    assert SUMS in made[0].winner, made[0]
    for args, got in results:
        assert_accurate(fn, args, got)


@pytest.mark.parametrize("only", ["tensor_core", pytest.param("pingpong", marks=pytest.mark.gpu)])
def test_a_bias_gradient_with_dynamic_rows(only):
    """The last call has more tiles than slots, and the second fewer than programs."""
    rows = [(2001,), (3,), (4500,)] if only == "tensor_core" else [(32768,), (3,), (1001,), (100001,)]
    check_at_each_size(bias_gradient, lambda m: (q(m, 32), q(32, 72), q(m, 72)), rows, only)


@pytest.mark.parametrize("name", ["implicit_gemm, ragged", "weight_stationary", "depthwise"])
@pytest.mark.slow
def test_a_batch_norms_statistics_with_dynamic_sizes(name):
    conv = CONVOLUTIONS[name]
    check_at_each_size(
        lambda x, w: statistics(conv(x, w)),
        lambda images, *sides: dataclasses.replace(conv, x=(images, conv.x[1], *sides)).operands(),
        [(7, 17, 18), (2, 3, 4), (9, 21, 23)],
        name.split(",")[0],
    )
