"""Reads past the zeros with which Inductor's `shape_padding` aligns a batched product.

It pads the operands at their ends, and cuts the result to size again. It decides by a timing of its own, so
the same attention may be padded in one compile and not in the next.
"""

from typing import Any

from torch.fx import Node

from . import calls
from .sources import aten, sizes


def operands(product: Node) -> tuple[Node, Node]:
    """Those whose product is `result(product)`."""
    return (_parts(product) or (product, *product.args[-2:]))[1:]


def result(product: Node) -> Node:
    return (_parts(product) or (product,))[0]


def product_of(node: Node) -> Node | None:
    """The `bmm` whose `result` the node is."""
    product = node
    while _keeps_the_start(product):
        product = product.args[0]
    return product if product.target is aten.bmm.default and result(product) is node else None


def _parts(product: Node) -> tuple[Node, Node, Node] | None:
    """The result that is cut to size and the plain operands, if the padding changes nothing in that."""
    if product.target is not aten.bmm.default:
        return None
    left, right = map(_unpadded, product.args)
    (batch, rows, depth), (_, right_depth, columns) = sizes(left), sizes(right)
    last = product
    while sizes(last) != (batch, rows, columns):
        user = calls.only_user(last)
        if not (user and _keeps_the_start(user)):
            return None
        last = user
    return (last, left, right) if depth == right_depth else None


def _unpadded(node: Any) -> Node:
    if node.target is aten.constant_pad_nd.default and not node.kwargs:
        plain, pads, *value = node.args
        at_the_ends = all(isinstance(n, int) and n >= 0 for n in pads) and not any((*pads[::2], *pads[4:]))
        if at_the_ends and not any(value):
            return plain
    return node


def _keeps_the_start(node: Node) -> bool:
    return node.target is aten.slice.Tensor and node.args[2:3] == (0,) and node.args[4:] in ((), (1,))
