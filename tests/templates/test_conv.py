"""Every strategy computes the convolution."""

import pytest
import torch
from helpers import offline
from helpers.convolutions import Conv
from helpers.support import (
    DEVICE,
    INF,
    NAN,
    assert_same,
    assert_within_contract,
    bf16,
    f32,
    forced,
    meta,
    verify_every_config,
)
from helpers.support import quarters as q
from torch._inductor import config as inductor_config

gpu = pytest.mark.gpu

DENSE = {
    "3x3": Conv((2, 64, 9, 7), (72, 64, 3, 3), padding=1),
    "strided": Conv((3, 64, 10, 8), (24, 64, 3, 3), stride=2, padding=1, dtype=bf16),
    "axes differ": Conv((2, 24, 12, 11), (40, 24, 2, 3), stride=(2, 1), padding=(3, 1), dilation=(1, 3)),
    "strided 1x1": Conv((2, 40, 9, 9), (136, 40, 1, 1), stride=2),
    "padded 1x1": Conv((2, 16, 6, 7), (16, 16, 1, 1), stride=3, padding=1),
    "3-D": Conv((2, 16, 4, 5, 6), (24, 16, 3, 2, 3), padding=(1, 0, 2)),
}
HALF_BLOCKS = {
    "32 channels": Conv((3, 32, 10, 8), (72, 32, 3, 3), stride=2, padding=1),
    "80 channels": Conv((2, 80, 9, 7), (72, 80, 3, 3), padding=1, dtype=bf16),
}
ROWS = {
    "3x3": Conv((2, 64, 9, 70), (24, 64, 3, 3), padding=1),
    "half blocks": Conv((3, 96, 11, 20), (40, 96, 3, 3), padding=1, dtype=bf16),
    "axes differ": Conv((2, 64, 12, 22), (32, 64, 2, 3), stride=(1, 2), padding=(3, 1)),
    "3-D": Conv((2, 16, 4, 5, 6), (24, 16, 2, 3, 3), padding=(1, 0, 2)),
}
SHORT = {
    "stem": Conv((2, 3, 18, 20), (24, 3, 7, 7), stride=2, padding=3, dtype=bf16),
    "stem, odd width": Conv((2, 3, 9, 11), (70, 3, 3, 3), padding=1),
    "patches": Conv((2, 3, 16, 16), (40, 3, 4, 4), stride=4),
    "one channel": Conv((2, 1, 12, 12), (8, 1, 5, 5), padding=2),
    "1x1": Conv((3, 24, 7, 7), (144, 24, 1, 1)),
    "narrow groups": Conv((2, 48, 7, 6), (48, 4, 3, 3), padding=1),
    "uneven groups": Conv((2, 18, 7, 6), (30, 6, 3, 2), stride=2, padding=1),
    "plain layout": Conv((2, 10, 9, 8), (20, 5, 3, 3), padding=1, last=False),
    "plain 1x1": Conv((3, 24, 4, 6), (40, 24, 1, 1), last=False),
    "1-D": Conv((2, 12, 70), (20, 12, 5), stride=2, padding=2, last=False),
}
PLAIN_PATCHES = {
    "whole vectors": Conv((2, 3, 24, 32), (40, 3, 8, 8), stride=8, last=False),
    "14 wide": Conv((3, 3, 28, 42), (24, 3, 14, 14), stride=14, dtype=bf16, last=False),
    "padded and ragged": Conv((2, 2, 11, 20), (24, 2, 3, 8), (2, 8), (1, 3), (2, 1), last=False),
    "dilated": Conv((1, 3, 8, 32), (24, 3, 4, 4), stride=4, dilation=(1, 2), last=False),
    "1-D": Conv((2, 2, 96), (20, 2, 16), stride=16, dtype=f32, last=False),
    "video": Conv((2, 3, 4, 8, 16), (24, 3, 2, 4, 8), stride=(2, 4, 8), last=False),
}
WINDOWS = {
    "3x3": Conv((2, 24, 9, 10), (24, 1, 3, 3), padding=1, dtype=bf16),
    "5x5 strided": Conv((2, 40, 9, 11), (40, 1, 5, 5), stride=2, padding=2),
    "7x7": Conv((1, 7, 8, 5), (7, 1, 7, 7), padding=3),
    "wide padding": Conv(
        (1, 16, 4, 9), (16, 1, 2, 3), stride=(3, 1), padding=(4, 0), dilation=(1, 2), dtype=f32
    ),
    "dilated": Conv((2, 16, 8, 8), (16, 1, 5, 5), dilation=2, padding=4),
    "dilated and ragged": Conv((3, 6, 11, 7), (6, 1, 3, 3), dilation=(3, 2), padding=(3, 1)),
    "dilated and unpadded": Conv((1, 8, 9, 5), (8, 1, 3, 2), dilation=(2, 1)),
}
OTHER_DEPTHWISE = {
    "1-D": Conv((2, 12, 70), (12, 1, 4), padding=3, last=False),
    "plain layout": Conv((2, 6, 9, 8), (6, 1, 5, 5), padding=2, last=False),
    "multiplier": Conv((2, 8, 9, 8), (24, 1, 3, 3), dilation=2, padding=2),
    "3-D": Conv((2, 8, 4, 5, 6), (8, 1, 3, 3, 3), stride=(1, 2, 2), padding=1),
}
FEW_PIXELS = ("patches", "uneven groups", "plain 1x1")  # too few for the 64 rows of a warp group's MMA
LONG = Conv((1, 128, 5, 5), (24, 128, 3, 3), padding=1)


def cases(strategy, convs, marks=()):
    return [
        pytest.param(strategy, conv, id=f"{strategy}, {name}", marks=marks) for name, conv in convs.items()
    ]


CASES = [
    *cases("implicit_gemm", DENSE | SHORT),
    *cases("implicit_gemm", PLAIN_PATCHES),
    *cases("implicit_gemm", {"exact float32": Conv((2, 70, 6, 7), (36, 35, 4, 4), padding=1, dtype=f32)}),
    *cases("implicit_gemm .* split", {"long": LONG}),
    *cases("weight_stationary .* stages", SHORT),
    *cases(
        "weight_stationary 64.* in registers",
        {name: SHORT[name] for name in SHORT if name not in FEW_PIXELS},
        gpu,
    ),
    *cases("conv1x1 persistent", {name: SHORT[name] for name in ("1x1", "plain 1x1")}),
    *cases("conv1x1 pingpong", {name: SHORT[name] for name in ("1x1", "plain 1x1")}, gpu),
    *cases("implicit_gemm_tma", DENSE | HALF_BLOCKS, gpu),
    *cases("implicit_gemm_halo", ROWS, gpu),
    *cases("depthwise_nhwc", WINDOWS),
    *cases("depthwise", {"3x3": WINDOWS["3x3"]} | OTHER_DEPTHWISE),
]


@pytest.mark.parametrize(("strategy", "conv"), CASES)
def test_with_bias_residual_and_relu(strategy, conv):
    decision = conv.check(only=strategy)
    if "sm_" in (reason := decision.refusals.get(strategy.split()[0], "")):
        pytest.skip(reason)
    assert decision.ours, decision
    assert {"add", "relu"} <= set(decision.fused), decision


@pytest.mark.parametrize(
    ("strategy", "conv"),
    [
        ("implicit_gemm", DENSE["strided"]),
        ("implicit_gemm .* split", LONG),
        ("weight_stationary", SHORT["stem"]),
        ("depthwise_nhwc", WINDOWS["3x3"]),
        pytest.param("implicit_gemm_tma", DENSE["3x3"], marks=gpu),
    ],
)
def test_error_against_float64_with_batch_norm(strategy, conv):
    def block(x, weight, mean, variance, scale, shift):
        return torch.batch_norm(conv(x, weight), scale, shift, mean, variance, False, 0, 1e-5, False).relu()

    statistics = torch.rand(4, conv.weight[0], device=DEVICE).to(conv.dtype)
    args = *conv.operands(lambda *shape, dtype: torch.randn(shape, device=DEVICE).to(dtype)), *statistics
    with forced(strategy) as made:
        got = torch.compile(block)(*args)
    assert made[0].ours and "relu" in made[0].fused
    assert_within_contract(block, args, got)


@pytest.mark.parametrize(
    "strategy", ["implicit_gemm", "weight_stationary .* stages", pytest.param("in registers", marks=gpu)]
)
@pytest.mark.parametrize("name", ["stem", "narrow groups"])
def test_a_nan_reaches_only_the_outputs_that_read_it(strategy, name):
    conv = SHORT[name]
    x, weight = conv.operands()
    x[0, 2, 3, 4], x[1, 0, 5, 2] = NAN, INF
    weight.abs_().add_(0.25)
    # The vendor's kernels may spread it further, so the reference is the plainest there is.
    with torch.backends.mkldnn.flags(enabled=False):
        wanted = conv(x.cpu().double(), weight.cpu().double())
    with forced(strategy) as made:
        got = torch.compile(conv)(x, weight)
    assert made[0].ours and wanted.isnan().any() and wanted.isinf().any()
    assert_same(got.cpu().contiguous(), wanted.to(conv.dtype).contiguous())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [bf16, f32])
def test_a_channels_first_patch_embedding_is_loaded_ahead(dtype):
    """Only loads of 16 bytes can be copied to shared memory ahead of their use."""
    conv = Conv((64, 3, 224, 224), (768, 3, 16, 16), stride=16, dtype=dtype, last=False)
    with inductor_config.patch(layout_optimization=False), forced("implicit_gemm "):
        (built,) = offline.build_choices("sm_90", conv, *conv.operands(meta), most=1).values()
    assert "cp.async.cg" in built["ptx"] and "ld.global.b" not in built["ptx"]
    assert built["spilled"] == 0


@pytest.mark.slow
def test_a_channels_first_patch_embedding_in_exact_float32_is_loaded_ahead():
    conv = Conv((64, 3, 224, 224), (768, 3, 16, 16), stride=16, dtype=f32, last=False)
    with (
        inductor_config.patch(layout_optimization=False),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        forced("bf16x6"),
    ):
        (built,) = offline.build_choices("sm_90", conv, *conv.operands(meta), most=1).values()
    assert "cp.async.cg" in built["ptx"] and built["spilled"] <= offline.SPILL_LIMIT


# Large enough that a program which stays on its SM takes several tiles, and ragged in every direction.
LARGE = {
    "3x3": Conv((19, 128, 30, 26), (200, 128, 3, 3), stride=(2, 1), padding=1, dtype=bf16),
    "small map": Conv((1, 256, 7, 7), (72, 256, 3, 3), padding=1),
    "1x1": Conv((33, 72, 45, 45), (136, 72, 1, 1), dtype=bf16),
    "stem": Conv((9, 3, 198, 202), (40, 3, 7, 7), stride=2, padding=3),
    "plain patches": Conv((19, 3, 112, 144), (200, 3, 16, 16), stride=16, last=False),
    "groups": Conv((9, 96, 45, 47), (96, 8, 3, 3), padding=1, dtype=bf16),
    "depthwise": Conv((9, 72, 45, 47), (72, 1, 5, 5), padding=2, dtype=bf16),
    "plain depthwise": Conv((9, 72, 1001), (72, 1, 4), padding=3, last=False),
    "TF32": Conv((2, 35, 29, 38), (70, 35, 3, 3), padding=1, dtype=f32),
    "TF32 by TMA": Conv((19, 96, 30, 26), (200, 96, 3, 3), stride=2, padding=1, dtype=f32),
    "narrow": Conv((5, 96, 70, 150), (40, 96, 3, 3), padding=1, dtype=bf16),
    "half blocks": Conv((19, 96, 30, 26), (200, 96, 3, 3), stride=2, padding=1),
}


@gpu
@pytest.mark.parametrize("strategy", ["implicit_gemm", "implicit_gemm_tma"])
def test_tf32_is_as_accurate_as_cudnn(strategy):
    """Tensor cores truncate, which on positive operands would add up to a bias."""
    conv = LARGE["TF32 by TMA"]
    args = conv.operands(lambda *shape, dtype: torch.rand(shape, device=DEVICE))
    with forced(strategy) as made:
        got = torch.compile(conv)(*args)
    if "sm_" in (reason := made[0].refusals.get(strategy, "")):
        pytest.skip(reason)
    assert made[0].ours
    assert_within_contract(conv, args, got)


@gpu
@pytest.mark.parametrize("name", LARGE)
def test_every_config_agrees_with_cudnn(name):
    conv = LARGE[name]

    def block(x, weight, scale, residual):
        return (conv(x, weight) * scale + residual).relu()

    x, weight = conv.operands()
    scale = q(conv.weight[0], *[1] * (len(conv.x) - 2), dtype=conv.dtype)
    with inductor_config.patch(layout_optimization=False):
        assert len(verify_every_config(block, x, weight, scale, conv(x, weight))) >= 6


@gpu
def test_a_split_sum_gives_the_same_bits_every_time_whatever_the_workspace_held():
    x, weight = LONG.operands(lambda *shape, dtype: torch.randn(shape, device=DEVICE).to(dtype))
    with forced("split") as made:
        fn = torch.compile(LONG)
        first = fn(x, weight)
    assert made[0].ours
    for filler in (0, 1, -1) * 20:
        dirty = [torch.full((1 << 18,), filler, dtype=torch.int32, device=DEVICE) for _ in range(8)]
        del dirty
        assert torch.equal(fn(x, weight), first)
