"""Looks ahead in the graph from the node that is being lowered."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Node

from inductor_ext import _target

_SAME_VALUES = (torch.ops.aten.clone.default, torch.ops.prims.convert_element_type.default)


def node_of(op: Any, result: Any) -> Node | None:
    """The graph's node, unless another op's lowering has called that of `op`, or the device is not ours."""
    node = V.graph.current_node
    ours = isinstance(result, ir.TensorBox) and result.get_device() and _target.serves(result.get_device())
    return node if ours and getattr(node, "target", None) is op else None


def consumers(node: Node) -> Iterator[Node]:
    """The nodes that use its values, past any views, copies and casts."""
    for user in node.users:
        if user.target in _SAME_VALUES or getattr(user.target, "is_view", False):
            yield from consumers(user)
        else:
            yield user
