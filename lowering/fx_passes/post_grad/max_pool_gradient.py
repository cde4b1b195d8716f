"""The gradient of a max pool on a channels-last image.

The forward pass saves, in one byte, which tap of each window was the largest. Stock turns each byte that it
reads into a 64-bit index, with a division and a bounds check. It then compares that with the pixel's or, in
newer releases, scatters the gradient to it. We compare the byte with the tap at which the window has this
pixel, which is the same for all channels, and skip the windows that do not reach the pixel.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import inductor_prims, ir
from torch._inductor.lowering import full, range_mask
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match
from torch._inductor.virtualized import ops
from torch.fx import Node
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext import _target
from inductor_ext.autotune import region_tuner
from inductor_ext.autotune.benchmark.standalone import Operand
from inductor_ext.autotune.region import Candidate, Region
from inductor_ext.lowering import subgraph
from inductor_ext.lowering.fallback import guarded
from inductor_ext.lowering.layout import _users
from inductor_ext.problem.dtypes import HALVES

from ._nodes import as_lowering, erase_back_to, has_shape, take_the_place

aten = torch.ops.aten
_BACKWARD = aten.max_pool2d_with_indices_backward.default
_TO_INDICES = inductor_prims._low_memory_max_pool_offsets_to_indices
_IN_THE_SAME_ORDER = aten.clone.default, aten.reshape.default, torch.ops.prims.convert_element_type.default

_LARGE = 1 << 22  # elements. With fewer, the kernel is too short to be worth timing.


@dataclasses.dataclass(frozen=True)
class _Pool:
    """Each tuple has a value for the height and one for the width."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dtype: torch.dtype
    """Of the result."""

    def by_stock(self, grad: torch.Tensor, taps: torch.Tensor, sides: Sequence[int]) -> torch.Tensor:
        steps, last = (self.stride, self.padding, (1, 1)), torch.channels_last
        axes = zip(sides, self.size, self.stride, self.padding, strict=True)
        ceil_mode = grad.shape[2:] != tuple((side + 2 * pad - size) // by + 1 for side, size, by, pad in axes)
        x = torch.empty((*grad.shape[:2], *sides), dtype=grad.dtype, device=grad.device, memory_format=last)
        result = _BACKWARD(grad, x, self.size, *steps, ceil_mode, _TO_INDICES(taps, self.size, sides, *steps))
        return result.to(self.dtype).contiguous(memory_format=last)

    def by_taps(self, grad: ir.TensorBox, taps: ir.TensorBox, sides: Sequence[Any]) -> ir.TensorBox:
        grad.realize_hint()
        load_grad, load_tap, pooled = grad.make_loader(), taps.make_loader(), grad.get_size()[2:]

        def gradient(index: Sequence[sympy.Expr]) -> Any:
            total = ops.constant(0.0, torch.float32)
            reaching = (self._windows(axis, index[2 + axis], pooled[axis]) for axis in range(2))
            for (y, down, in_height), (x, across, in_width) in itertools.product(*reaching):
                window, reaches = [*index[:2], y, x], ops.and_(in_height, in_width)
                largest = ops.masked(reaches, functools.partial(load_tap, window), 0)
                part = ops.masked(reaches, functools.partial(load_grad, window), 0.0)
                own = ops.index_expr(down * self.size[1] + across, torch.int32)
                is_own = ops.eq(ops.to_dtype(largest, torch.int32), own)
                total = ops.where(is_own, ops.add(total, ops.to_dtype(part, torch.float32)), total)
            return ops.to_dtype(total, self.dtype)

        size = [*grad.get_size()[:2], *map(sympy.sympify, sides)]
        result = ir.Pointwise.create(
            device=grad.get_device(), dtype=self.dtype, inner_fn=gradient, ranges=size
        )
        return ir.ExternKernel.require_channels_last(result)

    def draw(self, taps: torch.Tensor, sides: Sequence[int]) -> None:
        """Fills `taps` at random. None is in the padding, where stock's scatter would leave the image."""
        generator, drawn = torch.Generator(taps.device).manual_seed(0), []
        for axis, (size, stride, padding) in enumerate(
            zip(self.size, self.stride, self.padding, strict=True)
        ):
            windows = torch.arange(taps.shape[2 + axis], device=taps.device).view(-1, *[1] * (1 - axis))
            ends = (edge + padding - windows * stride for edge in (0, sides[axis] - 1))
            first, last = (end.clamp(0, size).to(taps.dtype) for end in ends)
            drawn.append(torch.empty_like(taps).random_(size, generator=generator).clamp(first, last))
        taps.copy_(drawn[0] * self.size[1] + drawn[1])

    def _windows(self, axis: int, at: sympy.Expr, count: sympy.Expr) -> Iterator[tuple[Any, Any, Any]]:
        """Each window that may hold position `at`: its number, the tap that is there, and whether it does."""
        size, stride, padded = self.size[axis], self.stride[axis], at + self.padding[axis]
        for back in reversed(range(math.ceil(size / stride))):
            window, tap = FloorDiv(padded, stride) - back, ModularIndexing(padded, 1, stride) + back * stride
            yield window, tap, ops.and_(range_mask(window, count, 0), range_mask(tap, sympy.Integer(size), 0))


def _parse(node: Node) -> tuple[Node, Node, Node] | None:
    """The nodes of the incoming gradient, of the indices and of the result, if `node` is such a gradient."""
    if node.target is _BACKWARD:
        return (node.args[0], node.args[7], node) if node.args[7].target is _TO_INDICES else None
    zeros, axis, indices, grad = node.args
    while indices.target in _IN_THE_SAME_ORDER:
        indices = indices.args[0]
    if indices.target is not _TO_INDICES or zeros.target is not aten.full.default or zeros.args[1] != 0:
        return None
    pooled = indices.meta["val"].shape
    sides = [side.meta["val"] if isinstance(side, Node) else side for side in indices.args[2]]
    while grad.target in _IN_THE_SAME_ORDER and not has_shape(grad, pooled):
        grad = grad.args[0]
    result = node
    while len(result.users) == 1 and (user := next(iter(result.users))).target in _IN_THE_SAME_ORDER:
        if user.target is aten.reshape.default and result is not node:
            break
        result = user
    planes = math.prod(pooled[:2])
    fits = (
        has_shape(zeros, (planes, math.prod(sides)))
        and has_shape(node.args[2], (planes, math.prod(pooled[2:])))
        and has_shape(node.args[3], (planes, math.prod(pooled[2:])))
        and has_shape(grad, pooled)
        and has_shape(result, (*pooled[:2], *sides))
    )
    return (grad, indices, result) if axis == 1 and fits else None


def _applies(match: Match) -> bool:
    node = match.output_node()
    if not (_target.may_rewrite("max_pool_gradient", node.meta["val"].device) and (parsed := _parse(node))):
        return False
    grad, indices, result = parsed
    taps, size, _, stride, padding, dilation = indices.args
    return (
        all(isinstance(it, int) for it in (*size, *stride, *padding))
        and list(dilation) == [1, 1]
        and {grad.meta["val"].dtype, result.meta["val"].dtype} <= {*HALVES, torch.float32}
        and _users.is_channels_last(taps)
        and (first_call := Operand.like(result.meta["val"])) is not None
        and math.prod(first_call.size) >= _LARGE
    )


def _lowering(pool: _Pool, node: Node, inputs: Sequence[Node], result: Node) -> Callable[..., Any]:
    """Falls back on a copy of stock's nodes, since the benchmark lowered ours at fixed sizes only."""
    # ATen's op also takes the image, of which it reads only the size.
    images = [node.args[1]] if node.target is _BACKWARD else []
    copy = subgraph.lowering([*inputs, *images], [result])

    def stock(grad: ir.TensorBox, taps: ir.TensorBox, sides: Sequence[Any]) -> Any:
        size = [*grad.get_size()[:2], *sides]
        zeros = (full(size, 0, dtype=grad.get_dtype(), device=grad.get_device()) for _ in images)
        return copy(grad, taps, *zeros)[0]

    def max_pool_gradient(*args: Any) -> Any:
        return guarded(_BACKWARD.overloadpacket.__name__, lambda _, *its: pool.by_taps(*its), stock, *args)

    return as_lowering(max_pool_gradient, result.meta["val"])


def _rewrite(match: Match, *_: Any, **__: Any) -> None:
    parsed = _parse(match.output_node())
    assert parsed
    grad, indices, result = parsed
    taps, size, sides, stride, padding, _ = indices.args
    example, first_call = result.meta["val"], Operand.like(result.meta["val"])
    assert first_call
    pool, at_first = _Pool(tuple(size), tuple(stride), tuple(padding), example.dtype), first_call.size[2:]

    region = Region(
        match.output_node(),
        [_users.example_in(torch.channels_last, it.meta["val"]) for it in (grad, taps)],
        functools.partial(pool.by_stock, sides=at_first),
        [Candidate("max_pool_gradient", functools.partial(pool.by_taps, sides=at_first), is_lowering=True)],
        arguments=(pool, at_first),
        prepare=lambda grad, taps: pool.draw(taps, at_first),
    )
    if region_tuner.choose(region):
        with match.graph.inserting_before(result):
            lowering = _lowering(pool, match.output_node(), [grad, taps], result)
            take_the_place(match.graph.call_function(lowering, (grad, taps, sides)), result)
        erase_back_to(result, [grad, taps])


GRAPH_REWRITES = [(CallFunctionVarArgs([_BACKWARD, aten.scatter_add.default]), _applies, _rewrite)]
