"""Looks at the producers and the users of the node that is being lowered."""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Node

from inductor_ext import _target

_SAME_VALUES = (torch.ops.aten.clone.default, torch.ops.prims.convert_element_type.default)
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_MOST_BETWEEN = 24  # nodes on the way to the next convolution


def node_for(name: str, op: Any, result: Any) -> Node | None:
    """The node being lowered, if it calls `op` itself and the optimisation `name` may apply to `result`."""
    node = V.graph.current_node
    ours = (
        isinstance(result, ir.TensorBox)
        and result.get_device()
        and _target.may_rewrite(name, result.get_device())
    )
    return node if ours and getattr(node, "target", None) is op else None


def consumers(node: Node, past: Collection[Any] = _SAME_VALUES) -> Iterator[Node]:
    """The nodes that use its values, past any views and the ops in `past`: by default, copies and casts."""
    for user in node.users:
        if user.target in past or getattr(user.target, "is_view", False):
            yield from consumers(user, past)
        else:
            yield user


def is_computed(node: Node) -> bool:
    """Whether an op of the graph makes the tensor. False for an input or a constant, or a view of one."""
    return is_computed(node.args[0]) if getattr(node.target, "is_view", False) else node.op == "call_function"


def example_in(layout: torch.memory_format, example: torch.Tensor) -> torch.Tensor:
    """A fake tensor like `example` in this layout, for a region. It adds no guard on dynamic sizes."""
    with unguarded(example):
        return torch.empty_like(example, memory_format=layout)


def is_channels_last(node: Node) -> bool:
    """Whether eager has its channels last, at the sizes of the first call."""
    with unguarded(value := node.meta["val"]):
        return torch._prims_common.suggest_memory_format(value) == CHANNELS_LAST.get(value.dim())


def unguarded(example: torch.Tensor) -> contextlib.AbstractContextManager[None]:
    """A block in which dynamic sizes compare as in the first call, and add no guard."""
    shape_env = example.fake_mode.shape_env
    return shape_env.suppress_guards() if shape_env else contextlib.nullcontext()


def reads_channels_last(x: ir.TensorBox) -> bool:
    """Whether `x` is stored with its channels last, or is pointwise code on such tensors."""

    def innermost(buffer: Any) -> int:
        if isinstance(buffer, ir.ComputedBuffer) and isinstance(buffer.layout, ir.FlexibleLayout):
            return (buffer.get_fill_order() or [-1])[0]
        return 1 if buffer.get_stride()[1] == 1 else -1

    buffers = map(V.graph.get_buffer, x.get_read_names())
    whole = [buffer for buffer in buffers if list(buffer.get_size()) == list(x.get_size())]
    return bool(whole) and all(innermost(buffer) == 1 for buffer in whole)


def feeds_channels_last(node: Node, suits: Callable[[Node], bool] = lambda convolution: True) -> bool:
    """Whether the result reaches only channels-last convolutions that suit, through a few pointwise ops."""
    return V.graph.layout_opt and _reaches_only(
        node, lambda user, value: convolves(user, value) and suits(user), is_pointwise
    )


def is_stored_whole(node: Node) -> bool:
    """Whether all that is made of the result, by pointwise ops and `cat`, is convolved or returned."""
    return _reaches_only(
        node, lambda user, value: user.op == "output" or convolves(user, value), _is_pointwise_or_cat
    )


def may_be_returned(node: Node) -> bool:
    """Whether the graph may return it, or what pointwise ops and `cat` make of it."""
    return not _reaches_only(node, lambda user, value: user.op != "output", _is_pointwise_or_cat)


def _reaches_only(node: Node, ends: Callable[[Node, Node], bool], passes: Callable[[Node], bool]) -> bool:
    pending, seen = [node], set[Node]()
    while pending and len(seen) <= _MOST_BETWEEN:
        seen.add(value := pending.pop())
        for user in value.users:
            if passes(user):
                pending += [user] * (user not in seen)
            elif not ends(user, value):
                return False
    return not pending


def is_pointwise(node: Node) -> bool:
    plain = operator.getitem, torch.ops.prims.convert_element_type.default
    activation = hasattr(node.target, "_inductor_lowering_function")  # one that a pattern has replaced
    return node.target in plain or activation or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_pointwise_or_cat(node: Node) -> bool:
    return is_pointwise(node) or node.target is torch.ops.aten.cat.default


def ends_in_channels_last(node: Node) -> bool:
    """Whether a channels-last convolution reads it as it is, or as a part of a concatenation."""
    return V.graph.layout_opt and is_convolved(node)


def is_convolved(node: Node) -> bool:
    """Whether a convolution reads it as it is, or as a part of a concatenation."""
    return any(
        is_convolved(user) if user.target is torch.ops.aten.cat.default else convolves(user, node)
        for user in node.users
    )


def convolves(user: Node, value: Node) -> bool:
    return user.target is torch.ops.aten.convolution.default and user.args[0] is value
