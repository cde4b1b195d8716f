"""A convolution and the 1x1 after it, in one kernel."""

import pytest
import torch
import torch.nn.functional as F
from helpers import offline
from helpers.clock import verified
from helpers.convolutions import Conv, channels_last, picking
from helpers.dynamic import at_each_size
from helpers.support import (
    assert_within_contract,
    bf16,
    decisions,
    forced,
    kernel_sources,
    launches,
    merged,
    meta,
    verify_every_config,
)
from helpers.support import quarters as q

from inductor_ext import config, testing

DEPTHWISE = Conv((3, 40, 9, 12), (40, 1, 3, 3), padding=1)
DENSE = Conv((2, 24, 9, 11), (72, 24, 3, 3), padding=1)


def block(first, between=lambda hidden: hidden):
    def fn(x, w, bias, last, last_bias):
        return F.conv2d(between(F.silu(first(x, w, bias))), last, last_bias).relu()

    return fn


def operands(first, width=24, make=q):
    channels, named = first.weight[0], {"dtype": first.dtype}
    last = channels_last(make(width, channels, 1, 1, **named))
    return *first.operands(make), make(channels, **named), last, make(width, **named)


@pytest.mark.parametrize("pick", [min, max], ids=["best", "worst"])
@pytest.mark.parametrize(
    "first",
    [
        DEPTHWISE,
        Conv((2, 32, 13, 15), (32, 1, 3, 3), 2, 1, dtype=bf16),
        Conv((1, 8, 13, 10), (8, 1, 2, 3), padding=(0, 2), dilation=2),
        DENSE,
        Conv((1, 80, 13, 10), (16, 80, 3, 3), 2, dtype=bf16),
    ],
    ids=["depthwise", "strided", "dilated", "dense", "dense in two steps"],
)
def test_a_pair(first, pick):
    with picking(pick):
        merged("conv_pair", block(first), *operands(first))


def test_what_the_activation_makes_of_missing_channels_does_not_count():
    def fn(x, w, bias, last, last_bias):
        return F.conv2d(1 / (DEPTHWISE(x, w).abs() + bias[:, None, None]), last)

    x, w, bias, *others = operands(DEPTHWISE)
    merged("conv_pair", fn, x, w, bias.abs() + 1, *others)


def test_a_residual_may_be_the_first_input():
    merged("conv_pair", lambda x, *others: block(DEPTHWISE)(x, *others) + x, *operands(DEPTHWISE, 40))


@pytest.mark.parametrize("first", [DEPTHWISE, DENSE], ids=["depthwise", "dense"])
def test_dynamic_sizes(first):
    others = operands(first)[1:]
    with decisions() as made:
        results = at_each_size(
            block(first),
            lambda images, *sides: (channels_last(q(images, first.x[1], *sides)), *others),
            [(3, 9, 11), (2, 5, 17), (5, 12, 6)],
        )
    assert "conv_pair" in made[-1].winner
    for args, got in results:
        assert_within_contract(block(first), args, got)


@pytest.mark.parametrize(
    "fn",
    [
        lambda hidden, last: (hidden, F.conv2d(hidden, last)),
        lambda hidden, last: F.conv2d(hidden, last) + hidden,
        lambda hidden, last: F.conv2d(hidden, last, stride=2),
        lambda hidden, last: F.conv2d(hidden, last, padding=1),
        lambda hidden, last: F.conv2d(hidden.flip(3), last),
        lambda hidden, last: F.conv2d(hidden.transpose(2, 3), last),
    ],
    ids=["kept", "read again", "strided", "padded", "flipped", "transposed"],
)
def test_lookalikes_are_not_merged(fn):
    def whole(x, w, bias, last, _):
        return fn(DEPTHWISE(x, w, bias).relu(), last)

    args = operands(DEPTHWISE, 40)
    with forced() as made:
        assert_within_contract(whole, args, torch.compile(whole)(*args))
    assert "conv_pair" not in made[-1].winner


@pytest.mark.gpu
@pytest.mark.parametrize(
    "first",
    [Conv((7, 144, 29, 40), (144, 1, 3, 3), padding=1), Conv((7, 48, 29, 30), (192, 48, 3, 3), padding=1)],
    ids=["depthwise", "dense"],
)
def test_every_config_agrees_with_stock(first):
    assert verify_every_config(block(first), *operands(first), only="conv_pair")


@pytest.mark.parametrize(
    "first",
    [Conv((64, 144, 56, 56), (144, 1, 3, 3), padding=1), Conv((64, 24, 56, 56), (96, 24, 3, 3), padding=1)],
    ids=["depthwise", "dense"],
)
@pytest.mark.slow
def test_at_full_size_it_is_one_kernel_without_spills(first):
    with config.patch(mode="force", effort="none"):
        code = testing.generated_code(block(first), *operands(first, make=meta))
    assert launches(code) == ["template"]
    (build,) = offline.build_all("sm_90", kernel_sources(code))
    assert (build["spilled"], build["warnings"]) == (0, [])


@pytest.mark.parametrize("first", [DEPTHWISE, DENSE], ids=["depthwise", "dense"])
def test_it_passes_verification(clock, first):
    """Stock's second call reads memory that its first call makes."""
    assert verified(
        "conv_pair", block(first), *operands(first), only="(conv_pair|implicit_gemm) 64x|depthwise "
    )
