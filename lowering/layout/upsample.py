"""Bilinear resizing in 16 bits, as one pointwise op.

Stock's decomposition is too long for Inductor to keep in one kernel, so it may store parts in float32 at the
size of the result. It also runs the code before it again for each of the four neighbours.

Inside a reduction, or under other code that reads it out of order, ours is the slower. What reads the result
is known only after tracing, so the op is kept whole until then, and gets stock's decomposition where need be.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._decomp import decomposition_table
from torch._decomp.decompositions import upsample_compute_output_size
from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch._inductor.lowering import clone
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match
from torch._inductor.virtualized import V, ops
from torch.fx import Node

from inductor_ext import _target
from inductor_ext.autotune import region_tuner
from inductor_ext.autotune.region import Candidate, Region
from inductor_ext.problem.dtypes import HALVES

from . import _users

_OP = torch.ops.aten.upsample_bilinear2d

_LARGE = 1 << 22  # elements of the result. A smaller one gains nothing, and stock's form may save a launch.
_STEEP = 4  # times as many rows, from which it pays to store the widened rows first
_TWO_KERNELS = 1 << 25  # elements of the result. With fewer, a launch more costs what it gains.
# How much slower than stock ours may be alone. Inside a graph, stock's kernel repeats the code before it for
# each of the four neighbours: on an H200 it takes 148 us in SegFormer, and 61 us alone.
_LIMIT = 1.1
_VECTOR = 8  # channels
_POINT = 15  # bits of a digit after it, and of a side

Load = Callable[[Sequence[sympy.Expr]], Any]


def _suits(x: torch.Tensor, size: Sequence[int], align_corners: bool, *factors: Any, **named: Any) -> bool:
    return (
        _target.may_rewrite("upsample", x.device)
        and not x.requires_grad
        and x.dtype in HALVES  # in float32, stock's kernel is near the speed of memory as it is
        and x.dim() == 4
        and len(size) == 2
        and all(isinstance(n, int) and n > 0 for n in (*x.shape, *size))
        and _plausible(x.shape[2:], size, factors or (named.get("scales_h"), named.get("scales_w")))
        and x.shape[0] * x.shape[1] * size[0] * size[1] >= _LARGE
        and max(*x.shape[2:], *size) < 2**_POINT
        and size[0] * size[1] >= x.shape[2] * x.shape[3]
    )


def _plausible(before: Sequence[int], after: Sequence[int], factors: Sequence[Any]) -> bool:
    """Whether the scale factors fit the sizes. A direct call can give some far outside the image."""
    return all(
        factor is None or (isinstance(factor, float | int) and 0 < wide <= factor * (narrow + 1))
        for narrow, wide, factor in zip(before, after, factors, strict=False)
    )


def _by_size(x: torch.Tensor, size: Any, align_corners: bool, factors: Any) -> Any:
    if _target.may_rewrite("upsample", x.device) and x.dim() == 4:
        call: Any = x, upsample_compute_output_size(x.shape, size, factors), align_corners, *(factors or ())
        if _suits(*call):
            return _OP.default(*call)
    return NotImplemented


def _goes_to_stock(match: Match) -> bool:
    node = match.output_node()
    return not (_users.is_stored_whole(node) and region_tuner.choose(_region(node)))


def _region(node: Node) -> Region:
    """The op in the layout that Inductor will give it, which is channels last next to its convolutions."""
    x, args, kwargs = node.args[0].meta["val"], node.args[1:], node.kwargs
    last = _users.is_channels_last(node) or (
        _users.is_convolved(node)
        and GraphLowering.decide_layout_opt(node.graph.owning_module, is_inference=True)
    )
    layout = torch.channels_last if last else torch.contiguous_format
    return Region(
        node,
        [x.contiguous(memory_format=layout)],
        lambda x: decomposition_table[_OP.default](x, *args, **kwargs).contiguous(memory_format=layout),
        [Candidate("upsample", lambda x: _resize(last, x, *args, **kwargs), is_lowering=True)],
        arguments=(args, kwargs),
        limit=_LIMIT if _users.is_computed(node.args[0]) else Region.limit,
    )


def _decompose(match: Match, x: Node, *args: Any, **kwargs: Any) -> None:
    match.replace_by_example(lambda x: decomposition_table[_OP.default](x, *args, **kwargs), [x])


def _along(axis: int, load: Load, before: int, after: int, align_corners: bool, factor: float | None) -> Load:
    """Interpolates in float32, by eager's formula.

    The neighbours are found in fixed point. Triton then sees that a run of results has the same ones, and
    loads vectors.
    """
    step = (before - 1) / max(after - 1, 1) if align_corners else 1 / factor if factor else before / after
    half = 0.0 if align_corners else 0.5
    # The step has two digits after the point, so that each product fits in 32 bits.
    coarse, fine = divmod(math.ceil(step * 4**_POINT), 2**_POINT)
    start = math.ceil((half * step - half) * 2**_POINT)

    def real(value: float) -> Any:
        return ops.constant(value, torch.float32)

    def whole(value: int) -> Any:
        return ops.constant(value, torch.int32)

    def interpolate(index: Sequence[sympy.Expr]) -> Any:
        i = ops.index_expr(index[axis], torch.int32)
        place = i * whole(coarse) + ops.bitwise_right_shift(i * whole(fine), whole(_POINT)) + whole(start)
        first = ops.maximum(ops.bitwise_right_shift(place, whole(_POINT)), whole(0))
        at = ops.maximum((ops.to_dtype(i, torch.float32) + real(half)) * real(step) - real(half), real(0))
        share = at - ops.to_dtype(first, torch.float32)
        places = (ops.minimum(place, whole(before - 1)) for place in (first, first + whole(1)))
        low, high = (
            load([*index[:axis], ops.indirect_indexing(place, before, False, False), *index[axis + 1 :]])
            for place in places
        )
        return (real(1) - share) * low + share * high

    return interpolate


def _lower(
    stock: Callable[..., Any],
    x: ir.TensorBox,
    size: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Any:
    node = V.graph.current_node
    if not _suits(node.args[0].meta["val"], size, align_corners, scales_h, scales_w):
        return stock(x, size, align_corners, scales_h, scales_w)
    last = _users.ends_in_channels_last(node) or _users.is_channels_last(node)
    return _resize(last, x, size, align_corners, scales_h, scales_w)


def _resize(
    last: bool,
    x: ir.TensorBox,
    size: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> ir.TensorBox:
    """`last` says whether the result will be stored with its channels last."""
    images, channels, height, width = x.get_size()
    if [height, width] == list(size):
        return clone(x)
    x.realize()
    device, dtype, stored = x.get_device(), x.get_dtype(), x.make_loader()
    rows = _along(
        3, lambda at: ops.to_dtype(stored(at), torch.float32), int(width), size[1], align_corners, scales_w
    )
    # Unless the channels make a vector, each of the four loads would be a gather.
    gathers = not (last and channels % _VECTOR == 0)
    if gathers and size[0] >= _STEEP * height and images * channels * size[0] * size[1] >= _TWO_KERNELS:
        widened = ir.Pointwise.create(
            device=device, dtype=torch.float32, inner_fn=rows, ranges=[images, channels, height, size[1]]
        )
        order = ir.NHWC_STRIDE_ORDER if last else [3, 2, 1, 0]
        rows = ir.ExternKernel.require_stride_order(widened, order).make_loader()
    pixel = _along(2, rows, int(height), size[0], align_corners, scales_h)
    return ir.Pointwise.create(
        device=device,
        dtype=dtype,
        inner_fn=lambda at: ops.to_dtype(pixel(at), dtype),
        ranges=[images, channels, *size],
    )


LOWERINGS = {_OP.default: _lower}
KEPT_WHOLE = {_OP.default: _suits}
REROUTED = {_OP.vec: _by_size}
EXPANSIONS = [(CallFunctionVarArgs(_OP.default), _goes_to_stock, _decompose)]
