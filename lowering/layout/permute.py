"""A permuted gradient is stored in the order in which its matmul reads it."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings
from torch._inductor.virtualized import V
from torch.fx import Node

from inductor_ext import _record

from . import _users

aten = torch.ops.aten


def _lower(stock: Callable[..., Any], x: Any, dims: Any) -> Any:
    """Stores pointwise code in the permuted order. Stock would store it as it is, and then copy it."""
    result = stock(x, dims)
    if (node := _users.node_for("gradient_layout", aten.permute.default, result)) and V.graph.is_backward:
        unstored = isinstance(getattr(x.data, "data", None), ir.Pointwise) and len(node.args[0].users) == 1
        if unstored and all(map(_makes_rows, node.users)):
            _record.rule("gradient_layout")
            return lowerings[aten.clone](result)
    return result


def _makes_rows(node: Node) -> bool:
    return (
        node.target is aten.reshape.default
        and node.meta["val"].dim() == 2
        and node.meta["val"].is_contiguous()
    )


LOWERINGS = {aten.permute.default: _lower}
