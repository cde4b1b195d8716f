"""Convolutions through torch.compile: any arguments, dynamic sizes, prologues and bad input."""

import itertools

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from helpers.convolutions import Conv, channels_last
from helpers.support import bf16, decisions, f16, f32, f64, forced, launches, matches_eager, meta, slow
from helpers.support import quarters as q
from hypothesis import strategies as st
from torch._inductor import config as inductor_config

from inductor_ext import _cache, config, testing
from inductor_ext.autotune import shape_buckets


@st.composite
def convolutions(draw):
    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    rank, groups = draw(st.sampled_from([2, 1, 3])), draw(st.sampled_from([1, 2, 3, 8]))
    ins, outs = (draw(st.sampled_from([1, 2, 3, 8, 20, 64][: 6 if groups == 1 else 4])) for _ in range(2))
    taps, stride, padding, dilation = each(1, 4 if rank < 3 else 2), each(1, 3), each(0, 3), each(1, 2)
    least = [max(1, d * (t - 1) + 1 - 2 * p) for t, p, d in zip(taps, padding, dilation, strict=True)]
    sides = [side + more for side, more in zip(least, each(0, 18 // rank), strict=True)]
    x, weight = (draw(st.integers(1, 3)), groups * ins, *sides), (groups * outs, ins, *taps)
    dtype = draw(st.sampled_from([f16, bf16, f32]))
    return Conv(x, weight, stride, padding, dilation, dtype, last=rank > 1 and draw(st.booleans()))


@pytest.mark.parametrize("seed", [1, *slow(0, 2)])
def test_any_arguments(seed):
    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=12, deadline=None, database=None, phases=["generate"])
    @hypothesis.given(convolutions(), st.randoms(use_true_random=False))
    def check(conv, random):
        torch._dynamo.reset()
        with torch.backends.mkldnn.flags(enabled=False):  # in eager it crashes on some of these
            assert conv.check(pick=random.choice).ours

    check()


def test_ragged_channels_with_a_bias():
    (decision,) = matches_eager(
        lambda x, w, bias: F.conv2d(x, w, bias, padding=1).relu(),
        lambda: (q(2, 35, 29, 38, dtype=f32), q(70, 35, 3, 3, dtype=f32), q(70, dtype=f32)),
    )
    assert decision.ours and decision.fused == ("bias", "relu")


def test_axes_that_all_differ():
    conv = Conv((2, 32, 21, 30), (48, 16, 2, 5), (2, 1), (3, 1), (1, 3), f32, last=False)
    assert matches_eager(conv, conv.operands)[0].ours


def test_operands_that_are_views():
    def fn(x, w):
        return F.conv2d(x[1:, 3:19, ::2], w[1:, 1:], padding="same").relu()

    assert matches_eager(fn, lambda: map_last(q(3, 24, 12, 7), q(9, 17, 3, 3)))[0].ours


def test_an_image_with_no_batch():
    assert matches_eager(F.conv2d, lambda: (q(8, 9, 9), q(8, 8, 3, 3)))[0].ours


def map_last(*tensors):
    return tuple(map(channels_last, tensors))


@pytest.mark.parametrize(
    ("strategy", "weight", "stride"),
    [
        ("implicit_gemm", (24, 16, 3, 3), 2),
        ("weight_stationary", (16, 3, 3, 3), 2),
        ("weight_stationary", (16, 4, 1, 1), 1),
        ("depthwise_nhwc", (16, 1, 5, 5), 1),
        ("depthwise", (16, 1, 3, 3), 2),
        pytest.param("implicit_gemm_tma", (24, 16, 3, 3), 1, marks=pytest.mark.gpu),
    ],
)
def test_dynamic_batch_and_image(strategy, weight, stride):
    channels = 16 if weight[1] in (1, 4) else weight[1]

    def calls():
        w = channels_last(q(*weight))
        images = [channels_last(q(n, channels, h, wide)) for n, h, wide in ((2, 5, 6), (3, 14, 9), (5, 7, 8))]
        torch._dynamo.mark_dynamic(images[0], [0, 2, 3])
        return [(x, w) for x in images]

    def fn(x, w):
        return F.conv2d(x, w, None, stride, weight[2] // 2, 1, channels // weight[1]).relu()

    (decision,) = matches_eager(fn, calls, only=strategy)
    assert decision.ours and decision.fused == ("relu",), decision


def excited(x, gate, w, other):
    return F.conv2d((x * gate.float()).to(x.dtype).reciprocal().clamp(-2, 2).round(), w) + other


def excitation(channels=40):
    return map_last(q(3, channels, 5, 7), q(3, channels, 1, 1), q(24, channels, 1, 1), q(3, 24, 5, 7))


@pytest.mark.parametrize("channels", [40, 128])
def test_a_scale_before_a_1x1_fuses_as_a_prologue(channels):
    (decision,) = matches_eager(excited, lambda: excitation(channels), only="with prologue")
    assert {"mul", "add"} <= set(decision.fused)


def test_a_prologue_leaves_one_kernel():
    with config.patch(mode="force", _only="with prologue"):
        assert launches(testing.generated_code(excited, *excitation())) == ["template"]


@pytest.mark.parametrize(
    ("before", "outputs", "taken"),
    [(lambda x, gate: x.relu(), 120, True), (lambda x, gate: x.relu(), 1024, False), (torch.mul, 120, False)],
    ids=["plain", "many columns", "a factor for each image"],
)
def test_without_timing_only_a_sure_prologue_is_taken(before, outputs, taken):
    tensors = map_last(meta(64, 120, 14, 14), meta(64, 120, 1, 1), meta(outputs, 120, 1, 1))
    with decisions() as made:
        testing.generated_code(lambda x, gate, w: F.conv2d(before(x, gate), w).relu(), *tensors)
    assert ("with prologue" in made[0].winner) == taken, made[0]


def test_an_operand_that_is_needed_elsewhere_is_still_stored():
    def fn(x, gate, w, _):
        scaled = x * gate
        return F.conv2d(scaled, w), scaled

    (decision,) = matches_eager(fn, excitation)
    assert decision.ours and decision.fused == ()


def test_a_residual_block_is_one_kernel_for_each_convolution():
    def block(x, first, second, third, mean, variance):
        y = F.batch_norm(F.conv2d(x, first), mean[:64], variance[:64]).relu()
        y = F.batch_norm(F.conv2d(y, second, padding=1), mean[:64], variance[:64]).relu()
        return (F.batch_norm(F.conv2d(y, third), mean, variance) + x).relu()

    tensors = map_last(meta(64, 256, 56, 56), meta(64, 256, 1, 1), meta(64, 64, 3, 3), meta(256, 64, 1, 1))
    with config.patch(mode="force"):
        code = testing.generated_code(block, *tensors, meta(256), meta(256))
    assert launches(code) == ["template"] * 3


def test_no_freed_buffer_is_held_across_the_peak():
    """The first and the last small result have one size, and the widest layer lies between them."""

    def fn(x, *weights):
        for weight in weights:
            x = F.conv2d(x, weight).relu()
        return x

    widths = 16, 24, 32, 512, 32, 24, 8
    weights = [meta(outs, ins, 1, 1) for ins, outs in itertools.pairwise(widths)]
    with config.patch(mode="force"):
        code = testing.generated_code(fn, *map_last(meta(8, 16, 32, 32), *weights))
    assert launches(code) == ["template"] * 6
    assert code.count("= empty_strided_cuda((8, 24, 32, 32)") == 2


def test_an_update_in_place_after_narrow_groups_happens_once():
    def fn(x, w, total):
        unharmed = torch.arange(16, device=x.device).view(-1, 1, 1) >= 4
        return total.add_(torch.where(unharmed, F.conv2d(x, w, groups=4), 0))

    x, w, total = map_last(q(1, 16, 5, 5), q(16, 4, 3, 3).abs_().add_(0.25), q(1, 16, 3, 3))
    wanted = fn(x, w, total.clone())  # without the infinity, which cuDNN would spread to the other groups
    x[0, 0, 0, 0] = float("inf")
    with forced("weight_stationary") as made:
        torch.compile(fn)(x, w, total)
    assert made[0].ours and torch.equal(total, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["implicit_gemm", "implicit_gemm_tma"])
def test_an_output_past_2_to_the_31(strategy):
    def fn(x, w):
        return F.conv2d(x, w, padding=1)[:, 7::8, 31::32, 31::32].contiguous()

    (decision,) = matches_eager(fn, lambda: map_last(q(33, 16, 1024, 1024), q(64, 16, 3, 3)), only=strategy)
    assert decision.ours or "sm_" in decision.refusals[strategy]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("strategy", "weight"), [("depthwise_nhwc", 1), ("depthwise", 1), ("weight_stationary", 4)]
)
def test_an_input_past_2_to_the_31(strategy, weight):
    def fn(x, w):
        return F.conv2d(x, w, None, 2, 1, 1, 64 // weight)

    x, w = channels_last(q(33, 64, 1024, 1024)), channels_last(q(64, weight, 3, 3))
    with forced(strategy) as made:
        got = torch.compile(fn)(x, w)
    assert made[0].ours and torch.equal(got[-2:], fn(x[-2:], w))


@pytest.mark.parametrize(
    ("x", "reason"),
    [((0, 4, 5, 5), "empty"), ((2, 4, 5, 5), "no template takes torch.float64")],
)
def test_what_no_template_takes(x, reason):
    dtype = f64 if "64" in reason else f32
    made = matches_eager(
        F.conv2d, lambda: (q(*x, dtype=dtype), q(4, 4, 3, 3, dtype=dtype)), strides=False, by="stock"
    )
    assert all(not decision.ours and reason in decision.reason for decision in made)


@pytest.mark.parametrize(
    ("weight", "options"),
    [((4, 5, 3, 3), {}), ((4, 4, 9, 9), {}), ((4, 4, 3, 3), {"stride": 0}), ((3, 2, 3, 3), {"groups": 2})],
)
def test_invalid_arguments_raise_what_stock_raises(weight, options):
    def message():
        torch._dynamo.reset()
        with pytest.raises(Exception) as raised:
            torch.compile(lambda x, w: F.conv2d(x, w, **options))(q(2, 4, 5, 5), q(*weight))
        return raised.type, str(raised.value)

    with config.patch(mode="off"):
        stock = message()
    with forced():
        assert message() == stock


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_follows_the_setting_of_cudnn(allowed):
    before = _cache.stamp()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed), config.patch(mode="auto"):
        assert (_cache.stamp() == before) == allowed
        with config.patch(mode="force"):
            code = testing.generated_code(
                F.conv2d, meta(2, 64, 9, 9, dtype=f32), meta(64, 64, 3, 3, dtype=f32)
            )
    assert ('input_precision="tf32"' in code) == allowed


@pytest.mark.parametrize("images", [1, 2])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("groups", [1, 64])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.slow
def test_every_strategy_can_rank_an_image_of_changing_size(images, last, groups, transposed):
    def fn(x, w):
        return (F.conv_transpose2d if transposed else F.conv2d)(
            x, w, stride=1 + last, padding=1, groups=groups
        ).relu()

    x, w = meta(images, 64, 384, 648), meta(64, 64 // groups, 3, 3)
    x, w = map_last(x, w) if last else (x, w)
    with config.patch(mode="force", effort="full"), decisions() as made:
        testing.generated_code(fn, x, torch.nn.Parameter(w, False), dynamic=True)
    assert made[0].ours


@pytest.mark.parametrize("only", ["implicit_gemm", "weight_stationary"])
@pytest.mark.parametrize(("operand", "dim"), [(0, 1), (0, 3), (1, 0), (1, 1), (1, slice(1, None))])
@pytest.mark.parametrize("taps", [1, 3])
def test_an_operand_that_is_broadcast(only, operand, dim, taps):
    """It has a stride of 0, as a dimension of size 1 has."""

    def operands():
        args = list(map_last(q(2, 3, 5, 6), q(8, 3, taps, taps)))
        first = [slice(None)] * 4
        first[dim] = [slice(1)] * 3 if isinstance(dim, slice) else slice(1)
        args[operand] = args[operand][tuple(first)].expand_as(args[operand])
        return tuple(args)

    with inductor_config.patch(layout_optimization=False):
        matches_eager(F.conv2d, operands, only=only, strides=False)


def test_a_symbolic_dilation(clock, monkeypatch):
    monkeypatch.setattr(shape_buckets, "_MOST_STEPS", 1)
    x, w = q(2, 8, 9, 9), q(8, 8, 3, 3)
    with config.patch(_only="implicit_gemm "), decisions() as made:
        got = torch.compile(lambda x, w, d: F.conv2d(x, w, dilation=(d, d)), dynamic=True)(x, w, 2)
    torch.testing.assert_close(got, F.conv2d(x, w, dilation=2))
    assert made[0].ours
