"""Transposed convolutions, and the gradients of both kinds."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers.convolutions import Conv, channels_last, picking
from helpers.support import (
    DEVICE,
    NAN,
    assert_same,
    assert_within_contract,
    bf16,
    compiled,
    decisions,
    f32,
    forced,
    launches,
    meta,
    verify_every_config,
)
from helpers.support import quarters as q
from torch._inductor import config as inductor_config

from inductor_ext import config, testing
from inductor_ext.templates.heuristics.tile import Tile

PLAIN = {
    "3x3": Conv((2, 24, 9, 7), (40, 24, 3, 3), padding=1),
    "1x1": Conv((2, 24, 9, 7), (40, 24, 1, 1)),
    "3x3 by 2": Conv((2, 24, 9, 8), (16, 24, 3, 3), 2, 1),
    "1x1 by 2": Conv((2, 16, 8, 7), (32, 16, 1, 1), 2),
    "patches": Conv((2, 3, 16, 16), (24, 3, 4, 4), 4),
    "uneven steps": Conv((1, 5, 11, 13), (7, 5, 2, 5), (3, 1), (1, 3), (1, 2)),
    "dilated": Conv((2, 8, 10, 10), (8, 8, 3, 3), 1, 1, 2),
    "groups": Conv((2, 24, 6, 6), (36, 8, 3, 3), padding=1),
    "groups by 2": Conv((2, 24, 7, 6), (36, 8, 3, 3), 2, 1),
    "one output a group": Conv((2, 12, 6, 6), (4, 3, 3, 3), padding=1),
    "depthwise": Conv((3, 40, 9, 10), (40, 1, 3, 3), padding=1),
    "depthwise 5x5 by 2": Conv((3, 18, 9, 10), (18, 1, 5, 5), 2, 2),
    "depthwise 1x3 by 3": Conv((2, 7, 9, 11), (7, 1, 1, 3), 3),
    "1-D": Conv((3, 16, 21), (24, 16, 4), 2, 1, last=False),
    "3-D": Conv((2, 8, 5, 4, 6), (8, 8, 3, 1, 2), (2, 1, 2), (1, 0, 0), last=False),
    "channels first": Conv((2, 12, 9, 7), (20, 12, 3, 3), 2, 1, last=False),
    "float32": Conv((2, 8, 9, 7), (16, 8, 3, 3), 2, 1, dtype=f32),
}


def like_the_result(conv, result):
    grad = q(*result.shape, dtype=conv.dtype)
    return channels_last(grad) if conv.last else grad


def gradients(conv, forward, operands, only="", pick=min):
    """Checks the result and both gradients, through a cast each. Returns the decisions for all three."""
    grad = like_the_result(conv, forward(*operands))

    def run(fn, dtype):
        leaves = [tensor.float().requires_grad_() for tensor in operands]
        result = fn(*leaves, dtype)
        return [it.to(conv.dtype) for it in (result, *torch.autograd.grad(result, leaves, grad.to(dtype)))]

    def cast(x, weight, dtype):
        return forward(x.to(dtype), weight.to(dtype))

    # The sums are exact, so this is the one right result.
    wanted = run(cast, torch.float64)
    with forced(only) as made, picking(pick):
        got = run(torch.compile(cast, fullgraph=True, dynamic=False), conv.dtype)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    assert [it.op.removeprefix("convolution") for it in made] == ["", "_data_gradient", "_weight_gradient"]
    return made


def transposed(conv):
    """The function that has this convolution as its data gradient, and its operands."""
    x, weight = conv.operands()
    op = getattr(F, f"conv_transpose{x.dim() - 2}d")

    def forward(y, weight, extra=0):
        return op(
            y, weight, None, conv.stride, conv.padding, extra, conv.x[1] // conv.weight[1], conv.dilation
        )

    y = like_the_result(conv, conv(x, weight))
    extra = [wanted - got for wanted, got in zip(x.shape[2:], forward(y, weight).shape[2:], strict=True)]
    return lambda y, weight: forward(y, weight, extra), (y, weight)


@pytest.mark.parametrize("name", PLAIN)
def test_gradients(name):
    conv, pick = PLAIN[name], (min, max)[list(PLAIN).index(name) % 2]
    made = gradients(conv, conv, conv.operands(), pick=pick)
    assert [decision.ours for decision in made] == [True] * 3, made


@pytest.mark.parametrize("name", ["3x3", "3x3 by 2", "groups by 2", "depthwise 5x5 by 2", "1-D", "3-D"])
def test_a_transposed_convolution_and_its_gradients(name):
    made = gradients(PLAIN[name], *transposed(PLAIN[name]))
    assert [decision.ours for decision in made] == [True] * 3, made


@pytest.mark.parametrize(
    ("only", "name"),
    [
        ("weight_stationary", "3x3"),
        ("weight_stationary", "groups"),
        ("depthwise", "depthwise"),
        ("conv1x1 persistent", "1x1"),
    ],
)
def test_a_data_gradient_takes_the_strategies_of_the_forward_pass(only, name):
    conv = PLAIN[name]
    assert gradients(conv, conv, conv.operands(), only)[1].winner.startswith(only)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "conv",
    [
        Conv((3, 72, 21, 30), (64, 72, 4, 4), 2, 1),
        Conv((2, 40, 18, 12), (128, 40, 3, 4), (3, 2), (0, 2), dtype=bf16),
    ],
    ids=["4x4 by 2", "axes differ"],
)
def test_a_strided_data_gradient_by_tma(conv):
    made = gradients(conv, conv, conv.operands(), "dgrad_strided_tma")[1]
    if "sm_" in (reason := made.refusals.get("dgrad_strided_tma", "")):
        pytest.skip(reason)
    assert made.ours, made


@pytest.mark.parametrize(
    ("conv", "reason"),
    [
        (Conv((8, 72, 8, 8), (64, 72, 3, 3), padding=1), "no tile's width divides"),
        (Conv((8, 128, 9, 9), (64, 128, 3, 3), 2, 1), "not a multiple of its stride"),
        (Conv((8, 128, 8, 8), (64, 64, 1, 1)), "needs one group"),
        (Conv((8, 128, 8, 8), (64, 128, 3, 3), padding=1, dtype=f32), "only operands of 16 bits"),
        (Conv((8, 72, 9, 9), (64, 72, 1, 1), 2), None),
    ],
)
def test_which_weight_gradients_tma_reads(conv, reason):
    x, weight = conv.operands(meta)
    grad = channels_last(meta(*conv(x, weight).shape, dtype=conv.dtype))
    with config.patch(mode="force", _only="wgrad_tma"), decisions() as made:
        testing.generated_code(lambda *args: conv.gradient(1, *args), grad, x, weight)
    assert reason in made[0].refusals["wgrad_tma"] if reason else made[0].winner.startswith("wgrad_tma")


@pytest.mark.parametrize(("splits", "slice_groups"), [(3, 1), (6, 2), (12, 4)])
@pytest.mark.parametrize("weight", [(16, 8, 1, 3), (8, 1, 3, 3)], ids=["wgrad", "wgrad_depthwise"])
def test_programs_share_the_pixels_of_a_weight_gradient(monkeypatch, weight, splits, slice_groups):
    def shared(tile, *_):
        return Tile(tile.m, tile.n, tile.k, splits=splits, slice_groups=slice_groups)

    monkeypatch.setattr(Tile, "split_among", shared)
    monkeypatch.setattr(Tile, "k_splits", lambda tile, *_, **__: [shared(tile)])
    conv = Conv((5, 8, 13, 15), weight, padding=1)
    x, weight = conv.operands()
    args = like_the_result(conv, conv(x, weight)), x, weight
    with forced("split|wgrad_depthwise") as made, picking(min):
        got = torch.compile(conv.gradient)(1, *args)
    assert made[0].ours
    assert torch.equal(got, conv.gradient(1, *(arg.double() for arg in args)).to(conv.dtype))


@pytest.mark.parametrize("name", ["3x3 by 2", "depthwise"])
def test_the_error_against_float64(name):
    conv = PLAIN[name]
    x, weight = conv.operands(lambda *size, dtype: torch.randn(size, device=DEVICE).to(dtype))
    args = torch.randn_like(conv(x, weight)), x, weight

    def both(*args):
        return conv.gradient(0, *args), conv.gradient(1, *args)

    with forced() as made:
        assert_within_contract(both, args, torch.compile(both)(*args))
    assert [decision.ours for decision in made] == [True, True]


@pytest.mark.parametrize("name", ["groups", "depthwise", "depthwise 5x5 by 2"])
def test_a_nan_in_one_channel_leaves_the_other_filters_alone(name):
    conv = PLAIN[name]
    x, weight = conv.operands()
    grad = like_the_result(conv, conv(x, weight))
    grad[1, 2, 0, 0] = NAN
    got = compiled(conv.gradient, 1, grad, x, weight, by="template")
    assert got.isnan().flatten(1).any(1).nonzero().tolist() == [[2]]


def test_a_training_step_with_a_dynamic_batch():
    conv = PLAIN["3x3 by 2"]
    _, weight = conv.operands()
    compiled = torch.compile(conv, fullgraph=True)
    with forced() as made, torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (2, 5):
            leaves = channels_last(q(batch, *conv.x[1:])).requires_grad_(), weight.requires_grad_()
            torch._dynamo.mark_dynamic(leaves[0], 0, min=2, max=8)
            got, wanted = (torch.autograd.grad(fn(*leaves).sum(), leaves) for fn in (compiled, conv))
            assert_same(got, wanted)
    assert [decision.ours for decision in made] == [True, True, True]


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"stride": 2, "dilation": 3}, "both a stride and a dilation"), ({"padding": 3}, "more padding")],
)
def test_what_is_left_to_stock(options, reason):
    with config.patch(mode="force"), decisions() as made:
        code = testing.generated_code(
            lambda x, w: F.conv_transpose2d(x, w, **options), meta(2, 8, 9, 9), meta(8, 8, 3, 3)
        )
    assert reason in made[0].reason
    assert "convolution" in launches(code)


def test_a_gradient_is_computed_in_the_order_in_which_it_is_read():
    conv = Conv((8, 64, 28, 28), (64, 1, 7, 7), padding=3, dtype=bf16)

    def backward(incoming, x, weight):
        grad = incoming * 3
        return conv.gradient(1, grad, x, weight), grad.sum((0, 2, 3))

    with config.patch(mode="force"), inductor_config.patch(layout_optimization=False), decisions() as made:
        code = testing.generated_code(backward, meta(*conv.x), *conv.operands(meta))
    assert made[0].ours
    assert re.findall(r"empty_strided_cuda\(\(8, 64, 28, 28\), \((.*?)\)", code) == ["50176, 1, 1792, 64"]


LARGE = {
    "3x3": Conv((19, 136, 30, 26), (128, 136, 3, 3), padding=1, dtype=bf16),
    "3x3 by 2": Conv((19, 64, 31, 26), (72, 64, 3, 3), 2, 1),
    # With 33 images of 45x45, cuDNN's own weight gradient is wrong on an H100.
    "1x1": Conv((32, 72, 44, 44), (40, 72, 1, 1), dtype=bf16),
    "wide 3x3": Conv((19, 256, 14, 12), (200, 256, 3, 3), padding=1, dtype=bf16),
    "wide 3x3 by 2": Conv((19, 128, 28, 24), (136, 128, 3, 3), 2, 1),
    "groups": Conv((9, 96, 45, 47), (96, 8, 3, 3), padding=1, dtype=bf16),
    "depthwise": Conv((9, 72, 45, 47), (72, 1, 5, 5), padding=2, dtype=bf16),
    "depthwise by 2": Conv((9, 72, 45, 47), (72, 1, 3, 3), 2, 1),
}


@pytest.mark.gpu
@pytest.mark.parametrize("which", [0, 1], ids=["data", "weight"])
@pytest.mark.parametrize("name", LARGE)
def test_every_config_agrees_with_cudnn(name, which):
    conv = LARGE[name]
    x, weight = conv.operands()
    with inductor_config.patch(layout_optimization=False):
        assert verify_every_config(
            lambda *args: conv.gradient(which, *args).float(), conv(x, weight), x, weight
        )
