"""Group norm on channels-last tensors, as it stands between the convolutions of a U-Net or a PoolFormer.

There stock's kernels gather a few channels from every pixel, and divide for every element in both passes.
Ours read whole pixels: the first pass only adds and multiplies, and the second is one multiply-add, as in
eager. Two small kernels come between them, which only a large tensor repays.

Elsewhere, groups of whole vectors have their statistics made from patches: a few neighbouring pixels, which
stay in registers. That takes two kernels where stock takes up to four, and applies only if it is timed.

Ours is slower if either side has its channels first, and the layouts are known only when the op is lowered.
So it is kept whole until then, and either decomposition is traced and lowered in its place.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.inductor_prims import force_stride_order
from torch._inductor.lowering import clone
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_map_only

from inductor_ext import _target
from inductor_ext.autotune import region_tuner
from inductor_ext.autotune.benchmark.standalone import Operand
from inductor_ext.autotune.region import Candidate, Region
from inductor_ext.fusion import pending
from inductor_ext.problem.dtypes import HALVES
from inductor_ext.problem.matrix import COLS
from inductor_ext.problem.partial_sums import IMAGE_MOMENTS, SLOT, ColumnSum, ImageMoments

from . import _users
from .channels_last import runs_on_tensor_cores

_OP = torch.ops.aten.native_group_norm.default

_LEAST_ELEMENTS = 1 << 24
# Rows of pixels are summed about their first value. Cancellation loses at most a factor of a run's length,
# which leaves the 11 bits of float16 or TF32. About the mean of its first n values, it loses 1/n of that.
_SHORTEST_RUN, _BEST_RUN, _LONGEST_RUN = 32, 256, 4096

_LEAST_FOR_PATCHES = 1 << 20  # elements. With fewer, the norm is too short to be worth timing.
_SMALLEST_PATCH, _LARGEST_PATCH = 64, 1024  # values. Inductor keeps no more than that in registers.
_VECTOR = 16  # bytes


def _rows_in_a_run(size: Sequence[Any]) -> int:
    if not all(isinstance(side, int) for side in size[2:]):
        return 1  # nothing else divides every height
    return max(rows for rows in range(1, max(1, _BEST_RUN // size[3]) + 1) if size[2] % rows == 0)


def _suits(x: torch.Tensor, weight: Any, bias: Any, *sizes: Any) -> bool:
    """Whether to keep the op whole.

    Not with gradients: the partitioner needs its parts, to choose what to save.
    """
    if (
        not _target.may_rewrite("group_norm", x.device)
        or torch.is_grad_enabled()
        or x.dtype not in (*HALVES, torch.float32)
        or x.dim() != 4
    ):
        return False
    return (
        all(isinstance(number, int | float) for number in (x.shape[1], *sizes[-2:]))
        and all(parameter is None or parameter.dtype == x.dtype for parameter in (weight, bias))
        and (_has_runs(x) or _pixels_in_a_patch(x, sizes[-2]) > 0)
    )


def _has_runs(x: torch.Tensor) -> bool:
    return (
        (first_call := Operand.like(x)) is not None
        and math.prod(first_call.size) >= _LEAST_ELEMENTS
        and _rows_in_a_run(x.shape) * first_call.size[3] >= _SHORTEST_RUN
        and not statically_known_true(x.shape[3] > _LONGEST_RUN)
    )


def _pixels_in_a_patch(x: torch.Tensor, groups: int) -> int:
    """The most that divide the width. 0 if patches do not suit."""
    first_call, (channels, rest) = Operand.like(x), divmod(x.shape[1], max(groups, 1))
    if not first_call or math.prod(first_call.size) < _LEAST_FOR_PATCHES or rest:
        return 0
    width = x.shape[3] if isinstance(x.shape[3], int) else 1  # nothing else divides every width
    pixels = max(count for count in range(1, max(1, _LARGEST_PATCH // channels) + 1) if width % count == 0)
    return pixels if channels * x.itemsize % _VECTOR == 0 and pixels * channels >= _SMALLEST_PATCH else 0


def _by_stock(x: torch.Tensor, weight: Any, bias: Any, groups: int, eps: float) -> tuple[torch.Tensor, ...]:
    images, channels, height, width = x.shape
    return decomposition_table[_OP](x, weight, bias, images, channels, height * width, groups, eps)


def _by_runs(
    x: torch.Tensor, weight: Any, bias: Any, groups: int, eps: float, *, rows: int, in_slots: bool = False
) -> tuple[torch.Tensor, ...]:
    """With `in_slots`, each run's mean, squares and count are stored, and follow the op's own results."""
    images, channels = x.shape[:2]
    # Joining dimensions would leave divisions in the addresses.
    runs = x.unflatten(2, (-1, rows))
    if statically_known_true(x.shape[3] <= _LONGEST_RUN):
        pivot = runs[..., :1, :1].float()
    else:  # a slice would be guarded, and so would a count that could be 1
        first = torch.arange(x.shape[3] // _LONGEST_RUN + 2, device=x.device)
        pivot = torch.ops.aten._unsafe_index(runs, [*[None] * 4, first]).float().mean(4, keepdim=True)
    # Two differences, because Inductor would store one that had two readers.
    drift = (runs - pivot).mean((3, 4), keepdim=True)
    within = ((pivot - runs).square().mean((3, 4), keepdim=True) - drift * drift).clamp_min(0)
    if in_slots:
        # `drift * 0` makes the count depend on the reduction, so that Inductor fuses it into that kernel.
        moments = pivot + drift, within * (length := rows * x.shape[3]), drift * 0 + length
        slots = [force_stride_order(it[0, :, :, 0, 0], (1, channels)) for it in moments]
        variance, mean = _pooled([it.unflatten(0, (groups, -1)) for it in slots], x.numel() // groups)
    else:
        between, mean = torch.var_mean((pivot + drift).reshape(images, groups, -1), -1, correction=0)
        slots, variance = [], between + within.reshape(images, groups, -1).mean(-1)
    rstd = torch.rsqrt(variance + eps)

    def stored(values: torch.Tensor) -> torch.Tensor:
        return force_stride_order(values, (channels, 1))[..., None, None]

    scale = _for_each_channel(rstd, channels) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - _for_each_channel(mean, channels) * scale
    return (x * stored(scale) + stored(shift)).to(x.dtype), mean.to(x.dtype), rstd.to(x.dtype), *slots


def _pooled(moments: Sequence[torch.Tensor], total: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The variance and the mean of each group of one image. The moments are by group, channel and slot."""
    means, squares, counts = moments
    mean = (counts * means).sum((1, 2), keepdim=True) / total
    variance = (squares + counts * (means - mean).square()).sum((1, 2)) / total
    return variance[None], mean.view(1, -1)


def _by_patches(
    x: torch.Tensor, weight: Any, bias: Any, groups: int, eps: float, *, pixels: int
) -> tuple[torch.Tensor, ...]:
    """Patches are equally large, so the variance is the mean of theirs plus the variance of their means."""
    channels = x.shape[1]
    patches = x.permute(0, 2, 3, 1).unflatten(3, (groups, -1)).unflatten(2, (-1, pixels))
    within, means = torch.var_mean(patches.float(), (3, 5), correction=0)
    between, mean = torch.var_mean(means, (1, 2), correction=0)
    rstd = force_stride_order(torch.rsqrt(between + within.mean((1, 2)) + eps), (groups, 1))
    centre, scale = (_for_each_channel(values, channels)[..., None, None] for values in (mean, rstd))
    result = (x - centre) * scale
    result = result if weight is None else result * weight[:, None, None]
    result = result if bias is None else result + bias[:, None, None]
    return result.to(x.dtype), mean.to(x.dtype), rstd.to(x.dtype)


def _for_each_channel(values: torch.Tensor, channels: int) -> torch.Tensor:
    images, groups = values.shape
    return values[..., None].expand(-1, -1, channels // groups).reshape(images, channels)


def _region(
    node: torch.fx.Node, examples: Sequence[Any], options: Sequence[Any], ours: functools.partial[Any]
) -> Region:
    """The op with channels last on both sides. `examples` are those of x, weight and bias."""
    x, *parameters = examples

    def run(decompose: Callable[..., Any], x: torch.Tensor, *given: torch.Tensor) -> torch.Tensor:
        present = iter(given)
        weight, bias = (None if parameter is None else next(present) for parameter in parameters)
        return decompose(x, weight, bias, *options)[0].contiguous(memory_format=torch.channels_last)

    return Region(
        node,
        [_users.example_in(torch.channels_last, x), *(it for it in parameters if it is not None)],
        functools.partial(run, _by_stock),
        [Candidate("group_norm", functools.partial(run, ours))],
        arguments=(options, ours.keywords, [parameter is None for parameter in parameters]),
        needs_timing=ours.func is _by_patches,
    )


def _may_come_from_an_epilogue(x: ir.TensorBox) -> bool:
    """Whether `norm_moments` might make the first pass. It takes one image, and a static count of slots."""
    is_one_static_image = x.get_size()[0] == 1 and x.get_numel().is_Integer
    # `follows_a_pending_op` needs pointwise code, which `x` is not if it is the convolution's own buffer.
    return is_one_static_image and _target.enabled("norm_moments") and pending.follows_a_pending_op(clone(x))


def _candidate(
    node: torch.fx.Node, x: torch.Tensor, groups: int, in_slots: bool
) -> functools.partial[Any] | None:
    # In float32, as under autocast, the convolutions must round away the bits that cancellation may spoil.
    if _has_runs(x) and _users.feeds_channels_last(
        node, lambda convolution: x.dtype in HALVES or runs_on_tensor_cores(convolution)
    ):
        return functools.partial(_by_runs, rows=_rows_in_a_run(x.shape), in_slots=in_slots)
    pixels = _pixels_in_a_patch(x, groups)
    return functools.partial(_by_patches, pixels=pixels) if pixels else None


def _lower(stock: Callable[..., Any], x: ir.TensorBox, weight: Any, bias: Any, *sizes: Any) -> Any:
    own, options = V.graph.current_node, sizes[-2:]  # the count of groups, and eps
    examples = tree_map_only(torch.fx.Node, lambda node: node.meta["val"], own.args[:3])
    in_slots = _may_come_from_an_epilogue(x)
    ours = _candidate(own, examples[0], options[0], in_slots) if _users.reads_channels_last(x) else None
    decompose = ours if ours and region_tuner.choose(_region(own, examples, options, ours)) else _by_stock
    with V.fake_mode:
        parts = make_fx(lambda *tensors: decompose(*tensors, *options), select_decomp_table())(*examples)
    parts.graph.eliminate_dead_code()
    for node in parts.graph.nodes:
        node.meta["original_aten"] = _OP
    if not (ours and decompose is ours and ours.keywords.get("in_slots")):
        return _inlined(parts.graph, [x, weight, bias])
    with inductor_config.patch(split_reductions=False):  # or the two sums over the slots take six kernels
        result, mean, rstd, *slots = _inlined(parts.graph, [x, weight, bias])
    _offer_to_the_convolution(x, slots)
    return result, mean, rstd


def _offer_to_the_convolution(x: ir.TensorBox, slots: Sequence[ir.TensorBox]) -> None:
    """Tells `norm_moments` what the buffers hold."""
    names, (channels, count) = tuple(it.get_name() for it in slots), slots[0].get_size()
    target = ColumnSum(names, (SLOT * channels + COLS,) * len(names), int(count))
    moments = ImageMoments(tuple(x.get_size()[1:]), x.make_loader(), target)
    V.graph.get_buffer(names[0]).annotations[IMAGE_MOMENTS] = moments


def _inlined(graph: torch.fx.Graph, inputs: Sequence[Any]) -> Any:
    """Lowers a graph's nodes in place of the op. Inductor would store its outputs in eager's layout."""
    results = graph.output_node().args[0]
    graph.erase_node(graph.output_node())
    V.graph.env.update(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        if node.op != "placeholder":
            V.graph.env[node] = V.graph.run_node(node)
    return tuple(V.graph.env[node] for node in results)


LOWERINGS = {_OP: _lower}
KEPT_WHOLE = {_OP: _suits}
