"""Two products of different operands in one kernel."""

import pytest
import torch
import torch.nn.functional as F
from helpers import offline
from helpers import transformers_parts as parts
from helpers.clock import sabotage
from helpers.convolutions import channels_last
from helpers.dynamic import at_each_size
from helpers.support import (
    DEVICE,
    INF,
    assert_same,
    decisions,
    f16,
    f32,
    kernel_sources,
    launches,
    matches_eager,
    merged,
    meta,
    slow,
)
from helpers.support import quarters as q

from inductor_ext import config, testing
from inductor_ext.autotune.benchmark.timer import Timing
from inductor_ext.autotune.task import APART

NAME = "two_products"


def kept(made):
    return [NAME in decision.optimisations for decision in made]


def operands(rows=21, rank=8, dtype=f16):
    return q(2, rows, 48), q(40, 48), q(2, rows, rank, dtype=dtype), q(40, rank, dtype=dtype)


@pytest.mark.parametrize(("rank", "dtype"), [(8, f16), (72, f16), (20, f32)])
def test_a_layer_and_its_update(rank, dtype):
    args = [torch.randn_like(x) for x in (*operands(rank=rank, dtype=dtype), q(40))]
    base, update = merged(NAME, parts.with_update, *args, only="32x32x32|tiled")
    assert base.reason.startswith("in one kernel with") and update.fused == ("mul", "add")


def test_each_product_is_rounded_before_they_meet():
    def make():
        x, w, thin, up = (torch.zeros_like(it) for it in operands())
        x[..., :2], w[:, 0], w[:, 1], w[0, :2] = 1, 2048, 0.5, 60000  # 2048.5, and more than float16 holds
        thin[..., :2], up[:, 0], up[:, 1], up[0, 0] = 1, -1024, -0.125, -30000
        return x, w, thin, up

    assert parts.with_update(*make())[0, 0, :2].tolist() == [INF, 0]
    assert kept(matches_eager(parts.with_update, make)) == [True, True]


def test_lora_under_autocast_with_dropout_forward_and_backward():
    def fn(x, w, down, up):
        with torch.autocast(DEVICE, f16):
            return parts.lora(x, w, None, down, up, dropout=0.5)

    def make():
        x, down, up = (it.requires_grad_() for it in (q(2, 9, 32), q(8, 32, dtype=f32), q(24, 8, dtype=f32)))
        return x, q(24, 32), down, up

    made = matches_eager(fn, make, backward=True, options={"fallback_random": True})
    sizes = [decision.problem.split()[0] for decision in made if NAME in decision.optimisations]
    assert sorted(sizes) == ["18x24x32", "18x24x8", "18x32x24", "18x32x8"]


def test_dynamic_rows():
    def make():
        calls = [operands(rows) for rows in (5, 70)]
        for tensor in calls[0][::2]:
            torch._dynamo.mark_dynamic(tensor, 1)
        return calls

    assert kept(matches_eager(parts.with_update, make)) == [True, True]


def block_and_shortcut(h, w, x, v, *statistics):
    shortcut = F.conv2d(x, v, stride=x.shape[-1] // h.shape[-1])
    block = F.conv2d(h, w, padding=w.shape[-1] // 2)
    return (F.batch_norm(block, *statistics[:4]) + F.batch_norm(shortcut, *statistics[4:])).relu()


@pytest.mark.parametrize(("stride", "taps"), [(2, 1), (1, 3)])
def test_a_block_and_its_shortcut(stride, taps):
    images = q(2, 16, 5, 5), q(24, 16, taps, taps), q(2, 8, 5 * stride, 5 * stride), q(24, 8, 1, 1)
    statistics = [q(24).abs() + 0.5 for _ in range(8)]
    assert kept(merged(NAME, block_and_shortcut, *map(channels_last, images), *statistics)) == [True, True]


def test_dynamic_batch_height_and_width():
    def fn(h, w, x, v):
        return F.conv2d(h, w) + F.conv2d(x, v)

    def make(images, height, width):
        shapes = (images, 16, height, width), (24, 16, 1, 1), (images, 8, height, width), (24, 8, 1, 1)
        return tuple(channels_last(q(*shape)) for shape in shapes)

    with decisions() as made:
        results = at_each_size(fn, make, [(3, 5, 7), (2, 6, 4)])
    assert kept(made) == [True, True]
    assert_same([got for _, got in results], [fn(*args) for args, _ in results])


def test_a_convolution_with_a_prologue_is_not_merged():
    def fn(h, w, x, v):
        return F.conv2d(h, w) + F.conv2d(x.relu(), v)

    made = matches_eager(fn, lambda: tuple(channels_last(q(16, 16, side, side)) for side in (2, 1, 2, 1)))
    assert kept(made) == [False, False] and "prologue" in made[-1].optimisations


def test_an_operand_that_is_updated_in_between_is_read_first():
    def fn(x, w, thin, up):
        y = F.linear(x, w)
        x.mul_(2)
        return y + F.linear(thin, up)

    assert kept(matches_eager(fn, operands)) == [True, True]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, s, b: F.linear(x, w).mT + F.linear(s, b),
        lambda x, w, s, b: (y := F.linear(x, w)) + F.linear(y, b),
        lambda x, w, s, b: (y := F.linear(x, w)) + F.linear(y.cummax(1).values, b),
        lambda x, w, s, b: (y := F.linear(x, w), y + F.linear(s, b)),
        lambda x, w, s, b: F.linear(x, w) + F.linear(x, b),
    ],
    ids=["transposed", "an operand", "a kernel between", "needed elsewhere", "a gate"],
)
def test_lookalikes_are_not_merged(fn):
    with config.patch(disable="gated_mlp"):
        made = matches_eager(fn, lambda: (q(1, 32, 32), q(32, 32), q(1, 32, 32), q(32, 32)), strides=False)
    assert kept(made) == [False, False]


def tuned(**settings):
    args = operands()
    with config.patch({"mode": "auto", "effort": "quick", **settings}), decisions() as made:
        assert_same(torch.compile(parts.with_update)(*args), parts.with_update(*args))
    return made


def times(together):
    def timing(name):
        time = 100 if "cuBLAS" in name else 60 if name == APART else together if NAME in name else 30
        return Timing(time, time, 10)

    return timing


@pytest.mark.parametrize(("together", "wins"), [(50, True), (70, False)])
def test_it_is_kept_only_if_faster_than_its_parts(clock, together, wins):
    clock.times = times(together)
    with config.patch(_only="tensor_core 32x32x"):
        assert kept(tuned()) == [wins, wins]


def test_a_wrong_kernel_is_dropped(clock, monkeypatch):
    clock.times = times(50)
    sabotage(monkeypatch, f".*{NAME}", "second", "result")
    with config.patch(_only="tensor_core 32x32x"), pytest.warns(match="differs"):
        assert kept(tuned()) == [False, False]


@pytest.mark.parametrize("settings", [{"effort": "none"}, {"budget": 0}])
def test_it_is_not_kept_untimed(clock, settings):
    made = tuned(**settings)
    assert kept(made) == [False, False] and clock.measurements == 0
    assert made[-1].refusals[NAME].startswith("it is kept only if it is timed")


def gate_gradients(grad, w, thin, down, gate, up):
    hidden = grad @ w + thin @ down
    return hidden * F.silu(gate), torch.ops.aten.silu_backward(hidden * up, gate)


X, W, THIN = meta(2, 2048, 1024), meta(1024, 1024), meta(2, 2048, 16)


@pytest.mark.parametrize(
    ("fn", "args", "tile", "arch"),
    [
        (parts.with_update, (X, W, THIN, meta(1024, 16)), "128x128x64", "sm_80"),
        (parts.with_update, (X, W, THIN, meta(1024, 16)), "128x128x64", "sm_90"),
        (gate_gradients, (X, W, THIN, meta(16, 1024), X.clone(), X.clone()), "64x128x64", "sm_90"),
    ],
    ids=["sm_80", "sm_90", "a long epilogue"],
)
def test_it_is_one_kernel_that_builds_cleanly(fn, args, tile, arch):
    with config.patch(mode="force", effort="none", _only=f"tensor_core {tile}"):
        code = testing.generated_code(fn, *args, arch=arch)
    assert (launches(code), code.count("= empty_strided_cuda(")) == (["template"], 1 + (fn is gate_gradients))
    (build,) = offline.build_all(arch, kernel_sources(code, "tem"))
    assert (build.get("error"), build["spilled"], build["warnings"]) == (None, 0, [])
    assert ("wgmma.mma_async" if arch == "sm_90" else "mma.sync") in build["ptx"]


def input_gradient(grad, w, thin, down):
    return grad @ w + thin @ down


@pytest.mark.parametrize("backward", [False, *slow(True)])
def test_on_hopper_an_update_is_taken_in_the_epilogue_of_pingpong(backward):
    fn, up = (input_gradient, meta(16, 1024)) if backward else (parts.with_update, meta(1024, 16))
    with config.patch(mode="force", effort="none", _only="pingpong"):
        code = testing.generated_code(fn, X, W, THIN, up)
    assert (launches(code), code.count("= empty_strided_cuda(")) == (["template"], 1)
    (build,) = offline.build_all("sm_90", kernel_sources(code, "tem"))
    assert (build.get("error"), build["spilled"], build["warnings"]) == (None, 0, [])
    assert "wgmma.mma_async" in build["ptx"] and "mma.sync" in build["ptx"]


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")
@pytest.mark.parametrize("rank", [8, 16, 40])
def test_pingpong_gives_eagers_result(rank):
    args = q(3, 333, 520), q(1000, 520), q(3, 333, rank), q(1000, rank)
    *_, update = merged(NAME, parts.with_update, *args, only="pingpong")
    assert update.winner.startswith("pingpong")


def test_a_shortcut_gets_a_kernel_that_does_not_have_an_sm_to_itself():
    layer = [channels_last(meta(*size)) for size in ((64, 64, 56, 56), (256, 64, 1, 1))]
    args = *layer, *map(torch.clone, layer), *(meta(256) for _ in range(8))
    with config.patch(mode="force", effort="none"):
        code = testing.generated_code(block_and_shortcut, *args)
    assert launches(code) == ["template"] and "num_warps=4" in code
