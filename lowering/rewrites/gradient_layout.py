"""A gradient is stored in the order in which its convolution or matmul reads it.

before:  g = ... in whatever order its terms had; a copy of g, by cuDNN or by Inductor; the op
after:   the kernel that computes g stores it in that order; the op
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match
from torch._inductor.virtualized import V
from torch.fx import Node

from inductor_ext import _target

from . import uses

aten = torch.ops.aten


def _needs_a_copy(match: Match) -> bool:
    grad, x = match.args[:2]
    return (
        _target.takes_rules(x.meta["val"].device)
        and uses.is_channels_last(x)
        and not uses.is_channels_last(grad)
    )


def _put_channels_last(match: Match, grad: Node, *_: object) -> None:
    graph, value = match.graph, grad.meta["val"]
    layout = uses.CHANNELS_LAST[value.dim()]
    # With the bias's gradient among its readers, the first order is never stored.
    readers = [
        user for user in grad.users if user is match.output_node() or user.target is aten.sum.dim_IntList
    ]
    with graph.inserting_before(min(readers)), value.fake_mode:
        relaid = graph.call_function(aten.clone.default, (grad,), {"memory_format": layout})
        relaid.meta["val"] = value.clone(memory_format=layout)
    for reader in readers:
        reader.update_arg(0, relaid)


def _lower_permute(stock: Callable[..., Any], x: Any, dims: Any) -> Any:
    """Stock would store pointwise code as it is, and then copy it to get the rows of a matrix."""
    result = stock(x, dims)
    if (node := uses.node_of(aten.permute.default, result)) and V.graph.is_backward:
        unstored = isinstance(getattr(x.data, "data", None), ir.Pointwise) and len(node.args[0].users) == 1
        if unstored and all(map(_makes_rows, node.users)):
            return lowerings[aten.clone](result)
    return result


def _makes_rows(node: Node) -> bool:
    return (
        node.target is aten.reshape.default
        and node.meta["val"].dim() == 2
        and node.meta["val"].is_contiguous()
    )


LOWERINGS = {aten.permute.default: _lower_permute}
GRAPH_REWRITES = [(CallFunctionVarArgs(aten.convolution_backward.default), _needs_a_copy, _put_channels_last)]
