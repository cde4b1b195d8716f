import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers.convolutions import channels_last
from helpers.support import launches, matches_eager, meta, quarters, rewrites
from torch._inductor import config as inductor_config

from inductor_ext import config, testing
from inductor_ext.lowering.layout import cat


@pytest.fixture(autouse=True)
def channels_go_last():
    with inductor_config.patch(force_layout_optimization=True):
        yield


def branches(x, narrow, wide, last):
    return F.conv2d(torch.cat([F.conv2d(x, narrow).relu(), F.conv2d(x, wide, padding=1) * 2], 1), last)


def nested_and_shared(x, narrow, wide, last):
    """One branch has another reader, one is an input, and one is itself joined."""
    shared = F.conv2d(x, narrow).relu()
    joined = torch.cat([x, torch.cat([shared, F.conv2d(shared, narrow).neg()], 1)], 1)
    return F.conv2d(joined, last), shared, joined


SIZES = (2, 8, 6, 5), (8, 8, 1, 1), (16, 8, 3, 3), (8, 24, 1, 1)


@pytest.mark.parametrize("fn", [branches, nested_and_shared])
@pytest.mark.parametrize("layout", [channels_last, torch.Tensor.contiguous])
def test_matches_eager(fn, layout, monkeypatch):
    monkeypatch.setattr(cat, "_LARGE", 1)
    matches_eager(fn, lambda: tuple(layout(quarters(*size)) for size in SIZES), strides=False)


def test_each_convolution_stores_its_own_part():
    with config.patch(mode="force"):
        code = testing.generated_code(branches, *(channels_last(meta(*size)) for size in SIZES))
    assert launches(code) == ["template"] * 3


def test_a_join_that_pointwise_code_reads_is_left_to_stock():
    def fn(x, narrow):
        return torch.cat([F.conv2d(x, narrow).relu(), x + 1], 1).sin()

    code = testing.generated_code(fn, channels_last(meta(64, 8, 99, 99)), meta(*SIZES[1]))
    assert launches(code).count("pointwise") == 1


@pytest.mark.parametrize(("window", "in_place"), [(3, True), (5, False)])
def test_pools_that_are_reductions_are_left_to_stock(window, in_place):
    def fn(x, first, last):
        y = F.conv2d(x, first).relu()
        return F.conv2d(torch.cat([y, F.max_pool2d(y, window, 1, window // 2)], 1), last)

    sizes = (16, 64, 20, 20), (512, 64, 1, 1), (64, 1024, 1, 1)
    with (
        mock.patch.object(cat, "_joined", wraps=cat._joined) as joined,
        config.patch(disable="separable_pool"),
    ):
        testing.generated_code(fn, *(channels_last(meta(*size)) for size in sizes))
    assert joined.called == in_place


def on_the_cpu(x):
    return x * x.mean().cpu().float().sqrt().to(x)


def conditional(x):
    return torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x * 3, (x,))


@pytest.mark.parametrize(("between", "applies"), [(on_the_cpu, False), (conditional, False), (abs, True)])
@pytest.mark.slow
def test_a_buffer_does_not_span_two_cuda_graphs(between, applies):
    def fn(x, narrow, last):
        first = F.conv2d(x, narrow).relu()
        second = F.conv2d(between(F.conv2d(first, narrow)), narrow).relu()
        return F.conv2d(torch.cat([first, second], 1), last)

    args = (channels_last(meta(*size)) for size in ((8, 128, 64, 64), (128, 128, 1, 1), (128, 256, 3, 3)))
    with inductor_config.patch({"triton.cudagraphs": True}), rewrites() as made:
        code = testing.generated_code(fn, *args)
    assert len(re.findall(r"empty_strided_cuda\(\([\d, ]*\b256\b", code)) == 1
    assert ("cat" in [row.winner for row in made]) == applies
