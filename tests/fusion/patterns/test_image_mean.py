"""The sums of a mean over each image, in the convolution before it."""

import pytest
import torch
from helpers import offline
from helpers.clock import alternating, verified
from helpers.convolutions import Conv, channels_last, picking
from helpers.dynamic import at_each_size
from helpers.support import (
    bf16,
    decisions,
    f32,
    kernel_sources,
    launches,
    matches_eager,
    meta,
    verify_every_config,
)
from helpers.support import quarters as q
from torch._inductor import config as inductor_config

from inductor_ext import config, testing
from inductor_ext.autotune.benchmark import verify
from inductor_ext.codegen.template_kernel import TemplateKernel
from inductor_ext.lowering.layout import pooling


@pytest.fixture(autouse=True)
def small_images(monkeypatch):
    monkeypatch.setattr(pooling, "_LARGE", 1)
    monkeypatch.setattr(pooling, "_LONGEST_RUN", 7)
    with inductor_config.patch(force_layout_optimization=True):
        yield


def squeezed(conv):
    def block(x, w):
        y = conv(x, w).relu()
        return y, y.mean((2, 3), keepdim=True)

    return block


def is_merged(made):
    return "image_mean" in made[-1].winner


DEPTHWISE = Conv((3, 24, 10, 12), (24, 1, 3, 3), padding=1)


@pytest.mark.parametrize("pick", [min, max], ids=["best", "worst"])
@pytest.mark.parametrize(
    "conv",
    [
        DEPTHWISE,
        Conv((5, 70, 9, 19), (70, 1, 5, 5), 2, 2, dtype=bf16),
        Conv((2, 8, 15, 10), (8, 1, 3, 3), padding=2, dilation=2, dtype=f32),
    ],
    ids=["3x3", "strided", "dilated"],
)
@pytest.mark.slow
def test_several_images(conv, pick):
    with picking(pick), inductor_config.patch(layout_optimization=True):
        made = matches_eager(squeezed(conv), conv.operands, only="depthwise_nhwc", dynamic=False)
    assert is_merged(made) and made[-1].fused == ("relu", "mean")


@pytest.mark.parametrize(
    ("conv", "only"),
    [
        (Conv((1, 24, 10, 12), (24, 1, 3, 3), padding=1), "depthwise_nhwc"),
        (Conv((1, 16, 20, 12), (24, 16, 3, 3), padding=1), "implicit_gemm"),
    ],
)
def test_any_convolution_takes_a_single_image(conv, only):
    assert is_merged(matches_eager(squeezed(conv), conv.operands, only=only, dynamic=False))


def test_an_image_that_only_the_mean_reads_is_not_stored():
    def fn(x, w):
        return squeezed(DEPTHWISE)(x, w)[1]

    assert is_merged(matches_eager(fn, DEPTHWISE.operands, only="depthwise_nhwc", dynamic=False))
    with config.patch(mode="force", _only="depthwise_nhwc"):
        code = testing.generated_code(fn, *DEPTHWISE.operands(meta))
    assert "empty_strided_cuda((3, 24, 10, 12)" not in code


def test_a_nan_stays_in_its_image_and_channel():
    def operands():
        x, w = DEPTHWISE.operands()
        x[1, 5, -1, -1] = torch.nan
        return x, w

    assert is_merged(matches_eager(squeezed(DEPTHWISE), operands, only="depthwise_nhwc", dynamic=False))


def test_a_dynamic_batch():
    with decisions() as made:
        results = at_each_size(
            squeezed(DEPTHWISE),
            lambda images: (channels_last(q(images, 24, 10, 12)), q(24, 1, 3, 3)),
            [(3,), (2,), (11,)],
            only="depthwise_nhwc",
        )
    assert is_merged(made)
    for args, got in results:
        torch.testing.assert_close(got, squeezed(DEPTHWISE)(*args))


@pytest.mark.parametrize(
    "viewed",
    [
        lambda y: y.permute(0, 2, 3, 1).reshape(6, 5, 12, 24).permute(0, 3, 1, 2),
        lambda y: y.permute(0, 2, 3, 1).reshape(3, 10, 6, 48).permute(0, 3, 1, 2),
        lambda y: y.permute(0, 2, 3, 1).reshape(3, 3, 40, 24).permute(1, 3, 0, 2),
    ],
    ids=["other images", "other channels", "rows as images"],
)
def test_the_mean_of_a_view_is_not_merged(viewed):
    def fn(x, w):
        return viewed(DEPTHWISE(x, w)).relu().mean((2, 3))

    assert not is_merged(matches_eager(fn, DEPTHWISE.operands, only="depthwise_nhwc", dynamic=False))


@pytest.mark.slow
def test_sums_that_go_to_another_image_fail_verification(clock, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    completed = TemplateKernel.completed
    monkeypatch.setattr(
        TemplateKernel,
        "completed",
        lambda *args: completed(*args).replace("= image, sums", "= 2 - image, sums"),
    )
    args = DEPTHWISE.operands()
    with (
        pytest.warns(UserWarning, match="dropped .* with image_mean"),
        config.patch(mode="force", _only="depthwise_nhwc"),
    ):
        got = torch.compile(squeezed(DEPTHWISE))(*args)
    torch.testing.assert_close(got, squeezed(DEPTHWISE)(*args))


def test_the_sums_are_of_the_rounded_values(clock):
    """Here each channel has two values, which cancel, while their rounding errors add up."""
    conv = Conv((2, 8, 32, 32), (8, 1, 3, 3), padding=1, dtype=bf16)

    def fn(x, w):
        y = (conv(x, w) * 2**-20 + alternating(32)).bfloat16()
        return y, y.mean((2, 3), keepdim=True)

    assert verified("image_mean", fn, *conv.operands(), only="depthwise_nhwc")


def test_verification_tells_rounding_from_a_lost_pixel():
    """Of so many sums, some cancel."""
    values = torch.randn(4, 49, 64, 480)  # by slot, pixel, image and channel
    stock, ours = values.bfloat16().float().sum(1), values.sum(1)
    assert verify._equal_in_total([ours], [stock], bf16)
    ours[0, 5] -= values[0, 0, 5]
    assert not verify._equal_in_total([ours], [stock], bf16)


@pytest.mark.gpu
@pytest.mark.parametrize("images", [1, 19])
def test_every_config_agrees_with_stock(images, monkeypatch):
    monkeypatch.setattr(pooling, "_LONGEST_RUN", 64)
    conv = Conv((images, 72, 45, 48), (72, 1, 3, 3), padding=1)
    assert verify_every_config(squeezed(conv), *conv.operands(), only="image_mean")


def test_it_saves_a_kernel_and_builds_without_spills(monkeypatch):
    monkeypatch.setattr(pooling, "_LONGEST_RUN", 64)
    conv = Conv((64, 240, 28, 28), (240, 1, 5, 5), padding=2, dtype=bf16)
    with config.patch(mode="force", effort="none"):
        code = testing.generated_code(squeezed(conv), *conv.operands(meta))
    assert launches(code) == ["template", "pointwise"]
    (build,) = offline.build_all("sm_90", kernel_sources(code, "tem"))
    assert (build["spilled"], build["warnings"]) == (0, [])
