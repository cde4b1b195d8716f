"""Reads past the zeros with which Inductor's `shape_padding` aligns a batched product.

It pads the operands at their ends, and cuts the result to size again. It decides by a timing of its own, so
the same attention may be padded in one compile and not in the next.
"""

from typing import Any, NamedTuple

from torch.fx import Node

from . import calls
from .sources import aten, sizes


class Product(NamedTuple):
    result: Node
    left: Node
    right: Node


def removed(product: Node) -> Product:
    """The product without its padding, or as it stands if it has none that is cut off again."""
    as_it_stands = Product(product, *product.args[-2:])
    if product.target is not aten.bmm.default:
        return as_it_stands
    left, right = map(_unpadded, product.args)
    (batch, rows, depth), (_, right_depth, columns) = sizes(left), sizes(right)
    last = product
    while sizes(last) != (batch, rows, columns):
        user = calls.only_user(last)
        if not (user and _keeps_the_start(user)):
            return as_it_stands
        last = user
    return Product(last, left, right) if depth == right_depth else as_it_stands


def product_of(node: Node) -> Node | None:
    """The `bmm` of which the node is the result, once any padding is cut off."""
    product = node
    while _keeps_the_start(product):
        product = product.args[0]
    return product if product.target is aten.bmm.default and removed(product).result is node else None


def _unpadded(node: Any) -> Node:
    if node.target is aten.constant_pad_nd.default and not node.kwargs:
        plain, pads, *value = node.args
        at_the_ends = all(isinstance(n, int) and n >= 0 for n in pads) and not any((*pads[::2], *pads[4:]))
        if at_the_ends and not any(value):
            return plain
    return node


def _keeps_the_start(node: Node) -> bool:
    return node.target is aten.slice.Tensor and node.args[2:3] == (0,) and node.args[4:] in ((), (1,))
