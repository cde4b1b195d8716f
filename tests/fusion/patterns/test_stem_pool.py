"""A first convolution and its max pool, in one kernel."""

import pytest
import torch
import torch.nn.functional as F
from helpers import offline
from helpers.convolutions import Conv, channels_last
from helpers.dynamic import at_each_size
from helpers.support import (
    INF,
    NAN,
    bf16,
    decisions,
    kernel_sources,
    launches,
    matches_eager,
    meta,
    verify_every_config,
)
from helpers.support import quarters as q

from inductor_ext import config, testing

STEM = Conv((3, 3, 22, 38), (24, 3, 3, 3), 2, 1)


def pooled(conv, *window, **options):
    def fn(x, w, bias):
        return F.max_pool2d(conv(x, w, bias).clamp_max(0.5), *window, **options)

    return fn


def operands(conv, make=q):
    return *conv.operands(make), make(conv.weight[0], dtype=conv.dtype)


def is_merged(made):
    return "stem_pool" in made[0].winner


@pytest.mark.parametrize(
    ("window", "ceil_mode"),
    [((3, 2, 1), False), ((3, 2), False), ((3, 2, (1, 0)), True), ((2,), False), ((2, 2, 1), True)],
    ids=["as in ResNet", "unpadded", "ceil", "tiles", "padded tiles"],
)
@pytest.mark.parametrize("conv", [STEM, Conv((2, 2, 12, 70), (72, 2, 3, 3), dtype=bf16)], ids=["rgb", "wide"])
def test_matches_eager(conv, window, ceil_mode):
    fn = pooled(conv, *window, ceil_mode=ceil_mode)
    assert is_merged(matches_eager(fn, lambda: operands(conv), dynamic=False))


def test_a_nan_reaches_only_the_windows_that_hold_it():
    def with_specials():
        x, w, bias = operands(STEM)
        x[0, 0, 0, 0], x[1, 2, 9, -1], bias[3] = NAN, NAN, -INF
        return x, w, bias

    assert is_merged(matches_eager(pooled(STEM, 3, 2, 1), with_specials, dynamic=False))


def test_code_with_a_value_for_each_pixel():
    def fn(x, w, bias, shift):
        return F.max_pool2d(STEM(x, w, bias) + shift, 3, 2, 1)

    assert is_merged(
        matches_eager(fn, lambda: (*operands(STEM), channels_last(q(3, 24, 11, 19))), dynamic=False)
    )


def test_dynamic_sizes():
    fn, others = pooled(STEM, 3, 2, 1), operands(STEM)[1:]
    with decisions() as made:
        results = at_each_size(
            fn, lambda n, *sides: (channels_last(q(n, 3, *sides)), *others), [(2, 23, 39), (3, 11, 67)]
        )
    assert is_merged(made)
    for args, got in results:
        torch.testing.assert_close(got, fn(*args), rtol=0, atol=0)


@pytest.mark.parametrize(
    "pool",
    [
        lambda y: (F.max_pool2d(y, 2), y),
        lambda y: F.max_pool2d(y.flip(3), 2),
        lambda y: F.max_pool2d(y.transpose(2, 3), 2),
        lambda y: F.max_pool2d(y, 3, 1),
        lambda y: F.max_pool2d(y, 2, 2, dilation=2),
        lambda y: F.max_pool2d(y, 2, return_indices=True),
    ],
    ids=["kept", "flipped", "transposed", "stride 1", "dilated", "indices"],
)
def test_lookalikes_are_not_merged(pool):
    def fn(x, w, bias):
        return pool(STEM(x, w, bias).relu())

    assert not is_merged(matches_eager(fn, lambda: operands(STEM), strides=False, dynamic=False))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [(3, 2, 1), (2,)])
def test_every_config_agrees_with_stock(window):
    conv = Conv((9, 3, 150, 134), (64, 3, 7, 7), 2, 3)
    assert verify_every_config(pooled(conv, *window), *operands(conv), only="stem_pool")


def test_resnets_stem_is_one_kernel_without_spills():
    conv = Conv((64, 3, 224, 224), (64, 3, 7, 7), 2, 3, dtype=bf16)
    with config.patch(mode="force", effort="none"):
        code = testing.generated_code(pooled(conv, 3, 2, 1), *operands(conv, meta))
    assert launches(code) == ["template"]
    assert "(64, 64, 112, 112)" not in code.partition("def call")[2]
    (build,) = offline.build_all("sm_90", kernel_sources(code))
    assert (build["spilled"], build["warnings"]) == (0, [])
