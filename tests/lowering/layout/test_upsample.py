import re

import pytest
import torch
import torch.nn.functional as F
from helpers import offline
from helpers.convolutions import channels_last
from helpers.dynamic import at_each_size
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
    rewrites,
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
    lowered, lower = [], upsample.along
    monkeypatch.setattr(upsample, "_LARGE", 1)
    monkeypatch.setattr(upsample, "_TWO_KERNELS", 1)
    monkeypatch.setattr(upsample, "along", lambda *args: lowered.append(1) or lower(*args))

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


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (channels_last, lambda like: {"scale_factor": 2}),
        (channels_last, lambda like: {"size": like.shape, "align_corners": True}),
        (torch.Tensor.contiguous, lambda like: {"size": like.shape}),
        (torch.Tensor.contiguous, lambda like: {"scale_factor": (4.3, 1.7)}),
    ],
)
def test_dynamic_sizes_need_no_recompile(layout, options, monkeypatch):
    """Also where a later call shrinks the image, which a first call would leave to stock."""
    monkeypatch.setattr(upsample, "_LARGE", 1)

    def fn(x, like):
        return F.interpolate(x, mode="bilinear", **options(like))

    def make(images, before, after):
        return layout(torch.randn(images, 16, *before, device=DEVICE, dtype=f16)), torch.empty(after)

    with rewrites(without="index_division") as rows:
        results = at_each_size(fn, make, [(2, (3, 5), (7, 11)), (3, (9, 8), (4, 6)), (2, (4, 2), (4, 19))])
    assert [row.winner for row in rows] == ["upsample"]
    for (x, like), got in results:
        assert_same(got, fn(x.float(), like).to(f16), atol=1e-5, rtol=2 * torch.finfo(f16).eps)


def test_a_dynamic_row_may_outgrow_32_bit_places(monkeypatch):
    """Eager rounds its places there, in float64 too, so this interpolates by itself."""
    monkeypatch.setattr(upsample, "_LARGE", 1)

    def fn(x):
        return F.interpolate(x, (1, 37), mode="bilinear")

    with rewrites() as rows:
        _, ((x,), got) = at_each_size(
            fn, lambda width: (torch.randn(1, 1, 1, width, device=DEVICE, dtype=f16),), [(5,), (300001,)]
        )
    assert [row.winner for row in rows] == ["upsample"]
    row, places = x.double().flatten(), (torch.arange(37, device=DEVICE).double() + 0.5) * 300001 / 37 - 0.5
    wanted = row[places.long()].lerp(row[places.long() + 1], places.frac())
    assert_same(got.flatten(), wanted.to(f16), atol=1e-5, rtol=2 * torch.finfo(f16).eps)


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
    ("x", "dynamic"),
    [
        (meta(8, 21, 65, 65), []),
        (channels_last(meta(2, 64, 65, 65)), []),
        (channels_last(meta(2, 64, 65, 66)), [2, 3]),
    ],
    ids=["first", "last", "dynamic"],
)
def test_its_loads_are_vectors(x, dynamic):
    torch._dynamo.mark_dynamic(x, dynamic)
    code = testing.generated_code(
        lambda x: F.interpolate(x, [8 * n for n in x.shape[2:]], mode="bilinear"), x
    )
    assert " >> " in code  # our fixed-point coordinates
    (build,) = offline.build_all("sm_90", kernel_sources(code)[-1:])
    loads = {re.sub(r"\.L[12]::\w+", "", load) for load in re.findall(r"ld\.global\S*", build["ptx"])}
    assert loads == {"ld.global.v4.b32"}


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


def test_a_dynamic_resize_that_is_left_to_stock_gets_stocks_kernels():
    def fn(x, like):
        return F.interpolate(x, like.shape, mode="bilinear").argmax(1)

    def kernels(mode):
        with config.patch(mode=mode):
            code = testing.generated_code(fn, meta(4, 21, 128, 96), meta(512, 384), dynamic=True)
        return re.findall(r"^    (?:tmp|tl\.).*", code, re.M)

    assert kernels("auto") == kernels("off")


@pytest.mark.filterwarnings("error:inductor_ext")
def test_a_dynamic_resize_that_is_left_to_stock_is_right_at_other_sizes(monkeypatch):
    """Its steps are then sizes of the graph, where stock has made tensors of them."""
    monkeypatch.setattr(upsample, "_LARGE", 1)

    def fn(x, like):
        return F.interpolate(x, like.shape, mode="bilinear", align_corners=True).amax(1)

    def make(before, after):
        return torch.randn(1, 2, *before, device=DEVICE, dtype=f16), torch.empty(after)

    with rewrites(without="index_division") as rows:
        results = at_each_size(fn, make, [((3, 5), (7, 11)), ((9, 8), (4, 13))])
    assert not rows
    for (x, like), got in results:
        assert_same(got, fn(x.float(), like).to(f16), atol=1e-5, rtol=2 * torch.finfo(f16).eps)


def test_a_first_call_that_only_copies_says_nothing_about_other_sizes():
    torch._dynamo.mark_dynamic(x := meta(8, 64, 128, 96), [2, 3])
    with rewrites() as rows:
        testing.generated_code(lambda x: F.interpolate(x, (128, 96), mode="bilinear"), x)
    assert not rows


def test_under_autocast_it_has_the_dtype_that_dynamo_saw():
    def fn(x):
        with torch.autocast("cuda", bf16):
            y = F.interpolate(x, scale_factor=2.0, mode="bilinear")
        return torch.lerp(y, y.new_zeros(128, dtype=y.dtype), 0.5)

    with torch.no_grad(), rewrites() as made:
        code = testing.generated_code(fn, meta(4, 128, 64, 64))
    assert "upsample" in [row.winner for row in made]
    assert re.findall(r"empty_strided_cuda\(.*(torch\.\w+)", code)[-1] == "torch.bfloat16"
