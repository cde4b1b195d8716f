"""Nearest 2x upsampling and a convolution, as one transposed convolution."""

import pytest
import torch
import torch.nn.functional as F
from helpers.convolutions import channels_last
from helpers.support import (
    DEVICE,
    assert_within_contract,
    bf16,
    decisions,
    exact_with_region,
    f16,
    f32,
    launches,
    meta,
    run_with_region,
)
from helpers.support import quarters as q
from hypothesis import given, settings
from hypothesis import strategies as st

from inductor_ext import testing
from inductor_ext.lowering.fx_passes.pre_grad import upsample_conv

NAME = upsample_conv.NAME


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(upsample_conv, "_LEAST_PRODUCTS", 1)


def doubled(x, w, bias=None, padding=1):
    return F.conv2d(F.interpolate(x, scale_factor=2.0), w, bias, 1, padding)


@settings(max_examples=60, deadline=None)
@given(st.data())
def test_the_transposed_convolution_is_the_same_sum(data):
    taps, sides = ([data.draw(st.integers(least, 5)) for _ in "hw"] for least in (2, 3))
    padding = [data.draw(st.integers(0, n - 1)) for n in taps]
    x, w = q(2, 3, *sides, dtype=f32), q(4, 3, *taps, dtype=f32)
    cropping = [n - 1 - pad for n, pad in zip(taps, padding, strict=True)]
    assert torch.equal(upsample_conv._transposed(x, w, None, cropping, f32), doubled(x, w, None, padding))


@pytest.mark.parametrize("laid_out", [channels_last, torch.Tensor.contiguous])
def test_results_and_strides_are_eagers_and_follow_the_weights(any_size, laid_out):
    calls = [(laid_out(q(2, 8, 5, 6)), laid_out(q(16, 8, 3, 3)), q(16)) for _ in range(2)]
    assert exact_with_region(NAME, doubled, *calls) == 1


def test_one_compile_serves_all_sizes(any_size):
    calls = [(channels_last(q(2, 8, *sides)), q(8, 8, 3, 3)) for sides in ((5, 6), (9, 4))]
    torch._dynamo.mark_dynamic(calls[0][0], [2, 3])
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert exact_with_region(NAME, doubled, *calls) == 1


def test_modules_and_a_size_in_place_of_a_factor(any_size):
    def fn(x, w):
        x = torch.conv2d(upsample(x), w, padding=1)
        return F.conv2d(F.interpolate(x.sign(), (20, 24), mode="nearest-exact"), weight=w)

    upsample = torch.nn.Upsample(scale_factor=2)
    assert exact_with_region(NAME, fn, (q(1, 8, 5, 6), q(8, 8, 3, 3))) == 2


def test_the_image_may_be_updated_before_the_convolution(any_size):
    def fn(x, w):
        x = x + 1
        large = F.interpolate(x, scale_factor=2)
        x.zero_()
        return F.conv2d(large, w), x

    assert exact_with_region(NAME, fn, (q(1, 8, 5, 6), q(8, 8, 3, 3))) == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2.05), w),
        lambda x, w: F.conv2d(F.interpolate(x, scale_factor=(2, 3)), w),
        lambda x, w: F.conv2d(F.interpolate(x, (10, 13)), w),
        lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2, mode="bilinear"), w),
        lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2), w, stride=2),
        lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2), w, dilation=2),
        lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2), w[:, :4], groups=2),
        lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2), w, padding=3),
        lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2), w[..., :1, :1]),
        lambda x, w: (F.conv2d(large := F.interpolate(x, scale_factor=2), w), large),
        lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2).relu_(), w),
        lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2), w).transpose_(0, 1),
    ],
)
def test_other_forms_are_left_alone(any_size, fn):
    with decisions() as made:
        testing.generated_code(fn, meta(1, 8, 5, 6), meta(8, 8, 3, 3))
    assert made and not any("transposed" in it.problem for it in made)


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_the_rounded_sums_of_weights_keep_the_contract(any_size, dtype):
    args = [torch.randn(size, device=DEVICE).to(dtype) for size in ((1, 32, 8, 8), (16, 32, 3, 3))]
    (got,), count = run_with_region(NAME, doubled, args)
    assert count == 1
    assert_within_contract(doubled, args, got)


def test_autocast_rounds_the_sums_and_not_their_terms(any_size):
    x, w = torch.ones(1, 8, 4, 4, device=DEVICE), torch.zeros(8, 8, 3, 3, device=DEVICE)
    w[:, 0, 1] = torch.tensor([0, 1 + 2**-10, -1])
    with torch.autocast(DEVICE, bf16):
        (got,), count = run_with_region(NAME, doubled, (x, w))
    assert (count, got.dtype, got[0, 0, 2, 2].item()) == (1, bf16, 2**-10)


def test_the_large_image_is_never_stored():
    x, w = channels_last(meta(1, 512, 256, 256)), channels_last(meta(512, 512, 3, 3))
    with decisions() as made:
        code = testing.generated_code(doubled, x, w, meta(512))
    assert launches(code) == ["pointwise", "template"]
    assert made[0].winner.startswith("dgrad_strided_tma")
