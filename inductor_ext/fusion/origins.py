"""Names the ops that the pointwise code of a kernel came from, for the report."""

from collections.abc import Sequence

import torch
from torch._inductor import ir
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.utils._ordered_set import OrderedSet

aten = torch.ops.aten

_HIDDEN = {"_unsafe_view", "convert_element_type", "_to_copy"}
_PLAINER = {"_native_batch_norm_legit_no_training": "batch_norm"}


def op_names(nodes: Sequence[BaseSchedulerNode], after: BaseSchedulerNode | None = None) -> tuple[str, ...]:
    """The ATen ops that `nodes` came from, as the model called them, apart from views and casts.

    `after` is the op whose result they read.
    """
    origins = OrderedSet(origin for node in nodes for origin in node.node.origins)
    # An op's origins are its own node, which is the last, and those of its operands.
    own = max(after.node.origins, default=None) if after else None
    has_bias = own in origins and own and own.target is aten.convolution.default and own.args[2] is not None
    origins -= after.node.origins if after else OrderedSet()
    # A copy or a bias that stock makes for a library call bears that call's name.
    origins -= OrderedSet(op.fx_node for op in V.graph.operations if isinstance(op, ir.ExternKernel))
    origins = _serving(own, origins) if own and origins else origins
    working = [origin for origin in sorted(origins) if not getattr(origin.target, "is_view", False)]
    ops = [origin.meta.get("original_aten", origin.target) for origin in working]
    # Stock may take an op's bias out of it, as an add that still bears the op's name.
    own_op = own and own.meta.get("original_aten")
    ops = [origin.target if op is own_op else op for origin, op in zip(working, ops, strict=True)]
    names = ["bias"] if has_bias else []
    names += [op.overloadpacket.__name__ for op in ops if hasattr(op, "overloadpacket") and not op.is_view]
    return tuple(dict.fromkeys(_PLAINER.get(name, name) for name in names if name not in _HIDDEN))


def _serving(op: Node, origins: OrderedSet[Node]) -> OrderedSet[Node]:
    """Keeps the origins that use the op's result, or feed one that does.

    A tensor that stock stores for a library call also bears the origins of that call's other arguments.
    """
    reached, pending, last = {op}, [op], max(origins)
    while pending:
        users = {user for user in pending.pop().users if not last < user} - reached
        reached |= users
        pending += users
    kept: OrderedSet[Node] = OrderedSet()
    for origin in sorted(origins, reverse=True):
        if origin in reached or any(user in kept for user in origin.users):
            kept.add(origin)
    return kept
