import re

import pytest
import torch
import torch.nn.functional as F
from helpers import offline
from helpers.convolutions import channels_last
from helpers.support import (
    DEVICE,
    assert_same,
    assert_within_contract,
    bf16,
    compiled,
    f16,
    f32,
    kernel_sources,
    launches,
    meta,
)

from inductor_ext import config, testing
from inductor_ext.lowering.layout import upsample


@pytest.mark.parametrize("dtype", [f16, bf16])
@pytest.mark.parametrize(
    ("size", "last", "options"),
    [
        ((2, 3, 5, 4), False, {"size": (11, 9)}),
        ((2, 3, 3, 4), False, {"size": (13, 17), "align_corners": True}),
        ((1, 17, 2, 3), True, {"scale_factor": (4.3, 1.7)}),
        ((1, 16, 1, 1), True, {"size": (5, 5)}),
        ((1, 2, 4, 9), False, {"size": (36, 1), "align_corners": True}),
        ((1, 2, 4, 4), False, {"size": (4, 4)}),
    ],
)
def test_matches_eager(size, last, options, dtype, monkeypatch):
    lowered, lower = [], upsample._along
    monkeypatch.setattr(upsample, "_LARGE", 1)
    monkeypatch.setattr(upsample, "_TWO_KERNELS", 1)
    monkeypatch.setattr(upsample, "_along", lambda *args: lowered.append(1) or lower(*args))

    def fn(x):
        return F.interpolate(x.relu(), mode="bilinear", **options)

    x = torch.randn(size, device=DEVICE, dtype=dtype)
    x = channels_last(x) if last else x
    got = compiled(fn, x)
    assert_same(got, fn(x.float()).to(dtype), atol=1e-5, rtol=2 * torch.finfo(dtype).eps)
    assert bool(lowered) == (got.shape != x.shape)


def test_a_long_row_keeps_the_contract(monkeypatch):
    """Eager's own places are rounded there, so its result is no standard."""
    monkeypatch.setattr(upsample, "_LARGE", 1)

    def fn(x):
        return F.interpolate(x, (1, 7919), mode="bilinear")

    x = torch.randn(1, 1, 1, 3001, device=DEVICE, dtype=f16)
    assert_within_contract(fn, (x,), compiled(fn, x))


@pytest.mark.parametrize(("images", "kernels"), [(4, 1), (8, 2)])
def test_only_a_large_result_repays_a_kernel_for_each_axis(images, kernels):
    code = testing.generated_code(
        lambda x: F.interpolate(x, (512, 512), mode="bilinear"), meta(images, 21, 128, 128)
    )
    assert launches(code) == ["pointwise"] * kernels


def test_nothing_of_the_results_size_is_stored_in_float32():
    def fn(x, bias):
        return F.interpolate(x + bias, scale_factor=4, mode="bilinear")

    code = testing.generated_code(fn, channels_last(meta(16, 256, 32, 32)), meta(256, 1, 1))
    assert launches(code) == ["pointwise"] * 2
    assert "torch.float32)" not in code


@pytest.mark.parametrize(
    "x", [meta(8, 21, 65, 65), channels_last(meta(2, 64, 65, 65))], ids=["first", "last"]
)
def test_its_loads_are_vectors(x):
    code = testing.generated_code(lambda x: F.interpolate(x, (520, 520), mode="bilinear"), x)
    assert " >> " in code  # our fixed-point coordinates
    (build,) = offline.build_all("sm_90", kernel_sources(code)[-1:])
    assert set(re.findall(r"ld\.global\S*", build["ptx"])) == {"ld.global.v4.b32"}


@pytest.mark.parametrize(
    ("then", "dtype", "ours"),
    [
        (torch.sigmoid, bf16, True),
        (torch.sigmoid, f32, False),
        (lambda y: y.argmax(1), bf16, False),
        (lambda y: (y, (y * 2).softmax(1)), bf16, False),
        (lambda y: F.avg_pool2d(y, 2), bf16, False),
    ],
)
def test_what_could_be_slower_gets_stocks_kernels(then, dtype, ours):
    def kernels(mode):
        with config.patch(mode=mode):
            code = testing.generated_code(
                lambda x: then(F.interpolate(x, (512, 512), mode="bilinear")),
                meta(4, 21, 128, 128, dtype=dtype),
            )
        return re.findall(r"^    (?:tmp|tl\.).*", code, re.M)

    assert (kernels("auto") != kernels("off")) == ours
