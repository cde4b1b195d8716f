"""The forms in which kernels read a mask or a bias.

They are made by Inductor's own kernels, into which it fuses the code that makes the mask. So a boolean mask
is never stored as floats, and nothing waits for the host.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext.problem.tensor import Tensor, ceil_div, is_multiple
from inductor_ext.templates.attention.problem import HIDES, SHOWS, SUMMARY_BLOCK, TESTED

_WORD = 32  # bits
_ALIGNMENT = 8  # elements, to which rows are padded so that they can be read in vectors

Index = Sequence[sympy.Expr]


def mapped(x: ir.TensorBox, dtype: torch.dtype, function: Callable[[Any], Any]) -> ir.TensorBox:
    load = x.make_loader()
    return _pointwise(x, dtype, x.get_size(), lambda index: function(load(index)))


def additive(seen: ir.TensorBox, hidden_score: float) -> ir.TensorBox:
    """A boolean mask as a bias."""
    zero, hidden = (lambda value=value: ops.constant(value, torch.bfloat16) for value in (0.0, hidden_score))
    return mapped(seen, torch.bfloat16, lambda shown: ops.where(shown, zero(), hidden()))


def in_base_2(mask: ir.TensorBox) -> ir.TensorBox:
    """The mask times log2(e), in float32. The lowest float stays finite, so that a row of it has weights."""

    def scaled(x: Any) -> Any:
        x = ops.to_dtype(x, torch.float32)
        factor, lowest = (
            ops.constant(n, torch.float32) for n in (1 / math.log(2), torch.finfo(torch.float32).min)
        )
        return ops.where(ops.isinf(x), x, ops.maximum(ops.mul(x, factor), lowest))

    return mapped(mask, torch.float32, scaled)


def aligned(bias: ir.TensorBox) -> ir.TensorBox:
    """The bias itself if it is stored in aligned rows, and else a copy that is, with zeros after each row."""
    *outer, keys = bias.get_size()
    if ir.is_storage_and_layout(bias):
        stored = Tensor.of(ir.ExternKernel.realize_input(bias))
        steps = (*stored.stride[:-1], keys)
        if stored.stride[-1] == 1 and all(is_multiple(n, _ALIGNMENT) for n in steps):
            return bias
    load, size = bias.make_loader(), [*outer, ceil_div(keys, _ALIGNMENT) * _ALIGNMENT]
    return _stored(
        _pointwise(bias, bias.get_dtype(), size, lambda at: _inside(bias, at, lambda: load(at), 0.0))
    )


def interleaved(bias: ir.TensorBox) -> ir.TensorBox:
    """A copy with its columns reordered, so that a thread can load its part of a row in one vector.

    Of each 32 columns of an MMA's result, a thread holds four pairs that are 8 apart. Here those 8 values lie
    side by side.
    """
    *outer, keys = bias.get_size()
    load = bias.make_loader()

    def element(index: Index) -> Any:
        place = index[-1]
        thread, pair = (ModularIndexing(place, step, 4) for step in (8, 2))
        at = [*index[:-1], 32 * FloorDiv(place, 32) + 8 * pair + 2 * thread + ModularIndexing(place, 1, 2)]
        return _inside(bias, at, lambda: load(at), 0.0)

    return _stored(_pointwise(bias, bias.get_dtype(), [*outer, ceil_div(keys, 32) * 32], element))


def bits(seen: ir.TensorBox) -> ir.TensorBox:
    """A boolean mask with 32 keys to a word. The first is the lowest bit."""
    *outer, keys = seen.get_size()
    load = seen.make_loader()

    def bit(index: Index, lane: Index) -> Any:
        at = [*index[:-1], _WORD * index[-1] + lane[0]]
        value = _inside(seen, at, lambda: ops.to_dtype(load(at), torch.int32), 0)
        return ops.bitwise_left_shift(value, ops.index_expr(lane[0], torch.int32))

    return _stored(_reduced(seen, "sum", torch.int32, [*outer, ceil_div(keys, _WORD)], [_WORD], bit))


def summary_of_bits(words: ir.TensorBox) -> ir.TensorBox:
    load = words.make_loader()
    shown, tested = (lambda at, n=n: ops.ne(load(at), ops.constant(n, torch.int32)) for n in (0, -1))
    return _summary(words, SUMMARY_BLOCK // _WORD, shown, tested)


def summary_of_floats(mask: ir.TensorBox) -> ir.TensorBox:
    """A very low number hides a key only in a row that has a much higher one."""
    *outer, keys = mask.get_size()
    load = mapped(mask, torch.float32, lambda x: ops.to_dtype(x, torch.float32)).make_loader()
    greatest = _reduced(mask, "max", torch.float32, outer, [keys], lambda row, key: load([*row, *key]))
    load_greatest = _stored(greatest).make_loader()

    def number(value: float) -> Any:
        return ops.constant(value, torch.float32)

    def shown(at: Index) -> Any:
        limit = ops.where(ops.gt(load_greatest(at[:-1]), number(SHOWS)), number(HIDES), number(-math.inf))
        return ops.logical_not(ops.le(load(at), limit))

    return _summary(mask, SUMMARY_BLOCK, shown, lambda at: ops.ne(load(at), number(0.0)))


def _summary(
    x: ir.TensorBox, width: int, shown: Callable[[Index], Any], tested: Callable[[Index], Any]
) -> ir.TensorBox:
    """For each block of `width` columns, the count of those `shown`, plus `TESTED` for each one `tested`.

    It is one reduction, as torch 2.11 fails on pointwise code after it if the sizes are products of sums.
    """
    *outer, rows, columns = x.get_size()
    height = 1 if rows == 1 else SUMMARY_BLOCK
    size = [*outer, ceil_div(rows, height), ceil_div(columns, width)]

    def counted(at: Index) -> Any:
        zero, unit = (ops.constant(n, torch.int32) for n in (0, TESTED))
        return ops.add(ops.to_dtype(shown(at), torch.int32), ops.where(tested(at), unit, zero))

    def element(block: Index, within: Index) -> Any:
        at = [*block[:-2], block[-2] * height + within[0], block[-1] * width + within[1]]
        return _inside(x, at, lambda: counted(at), 0)

    return _stored(_reduced(x, "sum", torch.int32, size, [height, width], element))


def _inside(x: ir.TensorBox, at: Index, body: Callable[[], Any], other: float) -> Any:
    """`body()` where the row and the column of `at` lie in `x`, and `other` elsewhere."""
    row, column = (
        ops.lt(ops.index_expr(index, torch.int64), ops.index_expr(size, torch.int64))
        for index, size in zip(at[-2:], x.get_size()[-2:], strict=True)
    )
    return ops.masked(ops.and_(row, column), body, other)


def _pointwise(like: ir.TensorBox, dtype: torch.dtype, size: Index, element: Any) -> ir.TensorBox:
    return ir.Pointwise.create(device=like.get_device(), dtype=dtype, inner_fn=element, ranges=list(size))


def _reduced(
    like: ir.TensorBox, kind: str, dtype: torch.dtype, size: Index, over: Sequence[Any], element: Any
) -> ir.TensorBox:
    over = list(map(sympy.sympify, over))
    result = ir.Reduction.create(like.get_device(), dtype, dtype, element, list(size), over, kind)
    result.realize()
    return result


def _stored(x: ir.TensorBox) -> ir.TensorBox:
    x.realize()
    x.data.freeze_layout()  # in the order of its dimensions, with any padding that Inductor gives the strides
    return x
