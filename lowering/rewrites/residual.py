"""The residual stream of a pre-norm model is stored, as in eager.

Stock adds it up again inside each norm, from up to five earlier results, which it must keep until then.
Storing it never moves more bytes, and leaves each norm one tensor to read besides the product before it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from . import uses

aten = torch.ops.aten
_ADD = aten.add.Tensor


def _lower(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = stock(*args, **kwargs)
    if (node := uses.node_of(_ADD, result)) and _adds_equals(node):
        later = list(uses.consumers(node))
        if any(map(_starts_a_norm, later)) and any(
            user.target is _ADD and _adds_equals(user) for user in later
        ):
            result.realize()
    return result


def _adds_equals(node: Node) -> bool:
    shapes = [getattr(arg.meta.get("val"), "shape", None) for arg in node.all_input_nodes]
    return len(shapes) == 2 and str(shapes[0]) == str(shapes[1])


def _starts_a_norm(node: Node) -> bool:
    """Over the last dimension."""
    if node.target is aten.pow.Tensor_Scalar and node.args[1] == 2:
        return any(user.target is aten.mean.dim and _over_last(user) for user in node.users)
    return node.target is aten.var_mean.correction and _over_last(node)


def _over_last(node: Node) -> bool:
    return len(node.args) > 1 and node.args[1] in ([-1], [node.all_input_nodes[0].meta["val"].dim() - 1])


LOWERINGS = {_ADD: _lower}
