"""The first pass of a group norm, in the convolution before it."""

import pytest
import torch
import torch.nn.functional as F
from helpers import offline
from helpers.clock import verified
from helpers.convolutions import channels_last
from helpers.support import (
    assert_within_contract,
    bf16,
    forced,
    kernel_sources,
    launches,
    merged,
    meta,
    verify_every_config,
)
from helpers.support import quarters as q
from torch._inductor import config as inductor_config

from inductor_ext import config, testing
from inductor_ext.codegen.template_kernel import TemplateKernel
from inductor_ext.lowering.layout import group_norm


@pytest.fixture(autouse=True)
def small_images(monkeypatch):
    monkeypatch.setattr(group_norm, "_LEAST_ELEMENTS", 0)
    monkeypatch.setattr(group_norm, "_BEST_RUN", 32)
    monkeypatch.setattr(group_norm._users, "feeds_channels_last", lambda *_: True)
    with inductor_config.patch(force_layout_optimization=True), torch.no_grad():
        yield


def operands(images=1, channels=16, height=13, width=36, make=q):
    image, filters = make(images, channels, height, width), make(channels, channels, 3, 3)
    return channels_last(image), channels_last(filters), make(channels)


def plain(x, w, bias):
    return F.group_norm(F.conv2d(x, w, bias, padding=1), 4)


def with_no_bias(x, w, bias):
    return plain(x, w, None)


def with_a_residual(x, w, bias):
    y = F.conv2d(x, w, bias, padding=1) + x
    return y, F.group_norm(y, 4, bias, bias)


@pytest.mark.parametrize("fn", [plain, with_no_bias, with_a_residual])
@pytest.mark.parametrize("size", [(13, 36), (12, 16)], ids=["a row in each slot", "two rows"])
def test_a_large_mean_costs_no_accuracy(fn, size):
    x, w, bias = operands(1, 16, *size)
    merged("norm_moments", fn, x, w, bias + 100, only="implicit_gemm ")


def test_the_statistics_are_those_of_the_values_that_are_stored():
    """Rounding takes the spread of the sum from 1/256 to 1/32."""
    x, w, bias = operands()
    x.copy_(torch.randn_like(x) / 256)
    w.zero_()[:, :, 1, 1] = torch.eye(16)

    def fn(x, w, bias):
        y = (F.conv2d(x, w, padding=1).float() + (64 + 1 / 32)).half()
        return y, F.group_norm(y, 4)

    with forced("implicit_gemm ") as made:
        y, normed = torch.compile(fn)(x, w, bias)
    assert "norm_moments" in made[0].winner
    torch.testing.assert_close(normed, F.group_norm(y.double(), 4).half())


def test_a_nan_stays_in_its_group():
    x, w, bias = operands()
    bias[5] = torch.nan
    with forced("implicit_gemm ") as made:
        got = torch.compile(plain)(x, w, bias)
    assert "norm_moments" in made[0].winner
    assert got.isnan().any((0, 2, 3)).tolist() == [4 <= channel < 8 for channel in range(16)]


def test_each_norm_of_a_residual_stream_goes_to_its_own_convolution():
    def fn(x, w, bias):
        first, normed = with_a_residual(x, w, bias)
        return F.group_norm(F.conv2d(normed, w, padding=1) + first, 4)

    made = merged("norm_moments", fn, *operands(), only="implicit_gemm ")
    assert ["norm_moments" in decision.winner for decision in made] == [True, True]


@pytest.mark.parametrize(
    ("images", "between"),
    [
        (2, lambda y: y),
        (1, lambda y: y.flip(3)),
        (1, lambda y: y[:, :8]),
        (1, lambda y: y + y.roll(1, 2)),
    ],
    ids=["two images", "other pixels", "some channels", "a neighbour too"],
)
@pytest.mark.slow
def test_lookalikes_are_not_merged(images, between):
    def fn(x, w, bias):
        return F.group_norm(between(F.conv2d(x, w, bias, padding=1)), 4)

    args = operands(images)
    with forced("implicit_gemm ") as made:
        assert_within_contract(fn, args, torch.compile(fn)(*args))
    assert "norm_moments" not in made[0].winner


@pytest.mark.slow
def test_wrong_moments_fail_verification(clock, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    completed = TemplateKernel.completed
    monkeypatch.setattr(
        TemplateKernel, "completed", lambda *args: completed(*args).replace("totals[1]", "2 * totals[1]")
    )
    args = operands()
    with (
        pytest.warns(UserWarning, match="dropped .* with norm_moments"),
        config.patch(mode="force", _only="implicit_gemm "),
    ):
        assert_within_contract(plain, args, torch.compile(plain)(*args))


@pytest.mark.gpu
@pytest.mark.parametrize("fn", [plain, with_a_residual])
def test_every_config_agrees_with_stock(fn):
    assert verify_every_config(fn, *operands(1, 128, 280, 72), only="norm_moments")


@pytest.mark.slow
def test_it_saves_a_kernel_and_builds_without_spills():
    args = operands(1, 128, 1024, 1024, lambda *size: meta(*size, dtype=bf16))
    with config.patch(mode="force", effort="none"):
        code = testing.generated_code(with_a_residual, *args)
    assert launches(code)[:2] == ["template", "reduction"] and launches(code).count("reduction") == 1
    (build,) = offline.build_all("sm_90", kernel_sources(code, "tem"))
    assert build["spilled"] <= offline.SPILL_LIMIT and not build["warnings"]


@pytest.mark.parametrize("fn", [plain, with_a_residual])
@pytest.mark.slow
def test_right_moments_pass_verification(clock, fn):
    """Stock's kernel stores the means and the squares in the place of its sums."""
    assert verified("norm_moments", fn, *operands(), only="implicit_gemm 64x")
