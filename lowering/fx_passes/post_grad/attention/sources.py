"""Follows an operand of attention back through the views and copies that a kernel can do without."""

import dataclasses
import math
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._sympy.functions import FloorDiv

from inductor_ext._failure import Unsupported
from inductor_ext.lowering.kernel.attention.call import Source
from inductor_ext.problem.dtypes import HALVES

aten, prims = torch.ops.aten, torch.ops.prims

CAST = prims.convert_element_type.default
_REGROUPING = (
    *(aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.unsqueeze.default),
    *(aten.squeeze.dim, aten.squeeze.dims, aten.clone.default, aten.alias.default),
)
_MOST_TERMS = 3  # that a sum is taken apart into


def expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def sizes(node: Node) -> tuple[sympy.Expr, ...]:
    return tuple(map(expression, node.meta["val"].shape))


def is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(value.meta.get("val"), torch.Tensor)


def number(value: Any) -> float | None:
    """The value of a number, or of a tensor that is filled with one."""
    if isinstance(value, Node):
        if value.target is CAST:
            inner = number(value.args[0])
            return inner and _rounded(inner, value.meta["val"].dtype)
        position = {aten.full.default: 1, aten.scalar_tensor.default: 0}.get(value.target)
        inner = None if position is None else number(value.args[position])
        return inner and _rounded(inner, value.meta["val"].dtype)
    return float(value) if isinstance(value, int | float) else None


def _rounded(value: float, dtype: torch.dtype) -> float:
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        return float(torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype))


def scaling(node: Node) -> tuple[Node, float] | None:
    """For a tensor times or over a positive constant: the tensor, and the factor."""
    divides = node.target in (aten.div.Tensor, aten.div.Scalar)
    if divides or node.target in (aten.mul.Tensor, aten.mul.Scalar):
        for x, other in (node.args, node.args[::-1])[: 1 if divides else 2]:
            factor = number(other)
            if factor and 0 < factor < math.inf and is_tensor(x) and sizes(x) == sizes(node):
                return x, 1 / factor if divides else factor
    return None


def regroups(node: Node) -> bool:
    """Whether it has the same matrices as its first argument, in the same order."""
    if node.target is aten.expand.default:
        return sizes(node) == sizes(node.args[0])
    return (
        node.target in _REGROUPING and len(sizes(node)) > 1 and sizes(node)[-2:] == sizes(node.args[0])[-2:]
    )


def before_reshapes(node: Node) -> Node | None:
    """An earlier node with the same matrices, from which a run of reshapes leads here, as in `einsum`."""
    earlier = node
    while earlier.target in _REGROUPING or _moves_only_ones(earlier):
        earlier = earlier.args[0]
        if sizes(earlier)[-2:] == sizes(node)[-2:]:
            return earlier
    return None


def _moves_only_ones(node: Node) -> bool:
    if node.target is not aten.permute.default:
        return False
    order = [d % len(node.args[1]) for d, size in zip(node.args[1], sizes(node), strict=True) if size != 1]
    return order == sorted(order)


def broadcast(source: Source, operand: Node) -> Source:
    """Goes on from the source's node to an operand that it broadcasts."""
    if any(isinstance(n, torch.SymInt) and guard_or_false(n == 1) for n in operand.meta["val"].shape):
        raise Unsupported("a size that is computed from dynamic ones is 1, and may be broadcast")
    outer, inner = sizes(source.node)[:-2], sizes(operand)[:-2]
    inner = (1,) * (len(outer) - len(inner)) + inner
    step = tuple((size, own == 1 and size != 1) for size, own in zip(outer, inner, strict=True))
    steps = (step,) if any(repeats for _, repeats in step) else ()
    return dataclasses.replace(source, node=operand, broadcasts=source.broadcasts + steps)


def _before_repeating(source: Source, tile: Node) -> Source:
    """Goes on from the source's node to the tensor of which it has several copies along its batch."""
    outer, inner = sizes(source.node)[:-2], sizes(tile)[:-2]
    inner = (sympy.S.One,) * (len(outer) - len(inner)) + inner
    halves = [((FloorDiv(size, own), True), (own, False)) for size, own in zip(outer, inner, strict=True)]
    step = tuple(half for both in halves for half in both if half[0] != 1)
    return dataclasses.replace(source, node=tile, broadcasts=(*source.broadcasts, step))


def follow(source: Source, scales: bool = False, spreads: bool = False) -> Source:
    """The earliest tensor from which the same matrices can be read.

    `scales` lets it pass constant factors, and `spreads` the expansion of one row or one column.
    """
    node = source.node
    first: Any = node.args[0] if node.args else None
    if regroups(node) or (node.target is CAST and _widens(first, node)):
        earlier = dataclasses.replace(source, node=first)
    elif node.target is aten.expand.default and (spreads or sizes(node)[-2:] == sizes(first)[-2:]):
        earlier = broadcast(source, first)
    elif node.target is aten.repeat.default and sizes(node)[-2:] == sizes(first)[-2:]:
        earlier = _before_repeating(source, first)
    elif node.target is aten.permute.default and _swaps_the_last_two(node.args[1]):
        earlier = dataclasses.replace(source, node=first, transposed=not source.transposed)
    elif spreads and (rest := _beside_all_true(node)):
        earlier = broadcast(source, rest)
    elif unpadded := _before_padding(node):
        earlier = dataclasses.replace(source, node=unpadded)
    elif scales and (scaled := scaling(node)) and scaled[0].meta["val"].is_floating_point():
        earlier = dataclasses.replace(source, node=scaled[0], factor=source.factor * scaled[1])
    else:
        return source
    return follow(earlier, scales, spreads)


def without_repeats(source: Source, spreads: bool = False) -> Source:
    """Treats a stride of 0 in the source's tensor as the broadcast that it stands for."""
    example, size = source.example, sizes(source.node)
    dimensions = range(example.dim() if spreads else example.dim() - 2)
    repeated = tuple(d for d in dimensions if expression(example.stride(d)) == 0 and size[d] != 1)
    step = tuple((extent, d in repeated) for d, extent in enumerate(size[:-2]))
    steps = (step,) if any(repeats for _, repeats in step) else ()
    return dataclasses.replace(source, repeated=repeated, broadcasts=source.broadcasts + steps)


def terms(bias: Source, splits_sums: bool, hiding: float = -math.inf) -> list[Source]:
    """Takes a bias apart into boolean masks and smaller biases. A constant up to `hiding` stands for -inf."""
    bias = follow(bias, spreads=True)
    node = bias.node
    if number(node) == 0:
        return []
    if bias.is_boolean:
        raise Unsupported("a boolean tensor is added to the scores as a number")
    if (choice := hides(node, hiding)) and (splits_sums or number(choice[0]) == 0):
        rest, condition, hides_on, _ = choice
        mask = dataclasses.replace(broadcast(bias, condition), factor=1.0, hides_on=hides_on)
        return [*terms(broadcast(bias, rest), splits_sums, hiding), follow(mask, spreads=True)]
    if splits_sums and is_sum(node) and all(_is_a_smaller_float(part, node) for part in node.args):
        parts = [term for part in node.args for term in terms(broadcast(bias, part), splits_sums, hiding)]
        return parts if len(parts) <= _MOST_TERMS else [bias]
    return [bias]


def _is_a_smaller_float(part: Node, whole: Node) -> bool:
    return part.meta["val"].is_floating_point() and sizes(part) != sizes(whole)


def is_sum(node: Node) -> bool:
    return (
        node.target is aten.add.Tensor and node.kwargs.get("alpha", 1) == 1 and all(map(is_tensor, node.args))
    )


def hides(node: Node, hiding: float) -> tuple[Node, Node, bool, float] | None:
    """Takes apart a `where` with a constant up to `hiding`.

    Gives its other value, its condition, the value of that which picks the constant, and the constant.
    """
    if node.target is aten.where.self:
        condition, *values = node.args
        for picked_on, constant, rest in zip((True, False), map(number, values), values[::-1], strict=True):
            if constant is not None and constant <= hiding:
                return rest, condition, picked_on, constant
    return None


def _widens(narrow: Node, wide: Node) -> bool:
    return narrow.meta["val"].dtype in HALVES and wide.meta["val"].dtype == torch.float32


def _swaps_the_last_two(order: list[int]) -> bool:
    count = len(order)
    return count > 1 and [d % count for d in order] == [*range(count - 2), count - 1, count - 2]


def _before_padding(node: Node) -> Node | None:
    """The tensor whose rows were padded and cut to length again, as SDPA does to align a mask."""
    padded: Any = node.args[0] if node.target is aten.slice.Tensor else None
    if padded and padded.target is aten.constant_pad_nd.default and len(node.args) == 4:
        plain, pads = padded.args[:2]
        if node.args[2] == 0 and len(pads) == 2 and pads[0] == 0 and sizes(plain) == sizes(node):
            return plain
    return None


def _beside_all_true(node: Node) -> Node | None:
    """The other operand of an `&` with something that is true throughout.

    `transformers` spreads a padding mask over the queries by `& (positions >= 0)`.
    """
    if node.target is aten.bitwise_and.Tensor and all(
        it.meta["val"].dtype == torch.bool for it in node.all_input_nodes
    ):
        for first, second in (node.args, node.args[::-1]):
            if _is_all_true(first) and is_tensor(second):
                return second
    return None


def _is_all_true(node: Any) -> bool:
    if not is_tensor(node):
        return False
    if node.target is aten.bitwise_and.Tensor:
        return all(map(_is_all_true, node.args))
    if node.target is aten.ge.Scalar:
        return node.args[1] == 0 and _counts_up_from_zero(node.args[0])
    return number(node) == 1


def _counts_up_from_zero(node: Node) -> bool:
    if node.target in _REGROUPING or (node.target is aten.add.Tensor and node.args[1] == 0):
        return _counts_up_from_zero(node.args[0])
    is_range = node.target is prims.iota.default and node.kwargs["dtype"] == torch.int64
    return is_range and (node.kwargs["start"], node.kwargs["step"]) == (0, 1)
