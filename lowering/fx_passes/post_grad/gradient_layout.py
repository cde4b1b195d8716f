"""A gradient is stored in the order in which its convolution or matmul reads it.

before:  g = ... in whatever order its terms had; a copy of g, by cuDNN or by Inductor; the op
after:   the kernel that computes g stores it in that order; the op
"""

import torch
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match
from torch.fx import Node

from inductor_ext import _record, _target
from inductor_ext.lowering.layout import _users

aten = torch.ops.aten


def _needs_a_copy(match: Match) -> bool:
    grad, x = match.args[:2]
    return (
        _target.may_rewrite("gradient_layout", x.meta["val"].device)
        and _users.is_channels_last(x)
        and not _users.is_channels_last(grad)
    )


def _put_channels_last(match: Match, grad: Node, *_: object) -> None:
    graph, value = match.graph, grad.meta["val"]
    layout = _users.CHANNELS_LAST[value.dim()]
    # With the bias's gradient among its readers, the first order is never stored.
    readers = [
        user for user in grad.users if user is match.output_node() or user.target is aten.sum.dim_IntList
    ]
    with graph.inserting_before(min(readers)), value.fake_mode:
        relaid = graph.call_function(aten.clone.default, (grad,), {"memory_format": layout})
        relaid.meta["val"] = value.clone(memory_format=layout)
    for reader in readers:
        reader.update_arg(0, relaid)
    _record.rule("gradient_layout", match.output_node())


GRAPH_REWRITES = [(CallFunctionVarArgs(aten.convolution_backward.default), _needs_a_copy, _put_channels_last)]
