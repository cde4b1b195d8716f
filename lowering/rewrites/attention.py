"""Calls of `scaled_dot_product_attention` are put into the form that its fastest kernels take.

before:  sdpa(q, k, v, mask), where the mask is made from `arange`, and is causal or hides nothing
after:   sdpa(q, k, v, is_causal=...), which reads no mask and skips the hidden blocks

`masks` has the other forms. This works on Dynamo's graph, since PyTorch picks the kernel as it traces that.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, Proxy

from inductor_ext.templates.parts.maths import HALVES

from . import masks, traced
from .traced import example

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_BY_TOKEN = [0, 2, 1, 3]  # the order in memory in which the heads of a token lie side by side


@dataclasses.dataclass(frozen=True)
class _Change:
    arguments: dict[str, Any]
    copies_mask: bool
    reorders_query: bool


def rewrite(graph: Graph) -> None:
    simplest = functools.cache(masks.simplest)  # layers share their mask
    for node, call in traced.inference_calls(graph, F.scaled_dot_product_attention, _PARAMETERS):
        if _applies(node, call):
            change = _plan(node, call, simplest)
            if change.arguments or change.copies_mask or change.reorders_query:
                _apply(change, node, call)


def _applies(node: Node, call: dict[str, Any]) -> bool:
    return (
        all(example(call[name]).dim() == 4 for name in _PARAMETERS[:3])
        and example(node).dtype in HALVES  # in float32 the fused kernels round otherwise than the plain one
        and not call.get("dropout_p")
    )


def _plan(node: Node, call: dict[str, Any], simplest: Callable[..., Node | bool]) -> _Change:
    # cuDNN lays out its result like the query, and the heads would then be joined by a copy.
    reorders = _joins_heads(node) and _BY_TOKEN not in map(_order, map(example, (node, call["query"])))
    if (mask := call.get("attn_mask")) is None or call.get("is_causal"):
        return _Change({}, False, reorders)
    sizes = [example(call[name]).shape[2] for name in ("query", "key")]
    simple = simplest(mask, *sizes) if all(isinstance(size, int) for size in sizes) else mask
    if isinstance(simple, bool):
        return _Change({"attn_mask": None, "is_causal": simple}, False, reorders)
    if masks.rules_out_fused_kernels(example(mask)):
        return _Change({}, True, reorders)
    return _Change({"attn_mask": simple} if simple is not mask else {}, False, reorders)


def _order(tensor: torch.Tensor) -> list[int]:
    return list(torch._prims_common.compute_elementwise_output_logical_to_physical_perm(tensor)[0])


def _joins_heads(node: Node) -> bool:
    """Whether its only use is `.transpose(1, 2)`, and then `.contiguous()`, which hides its strides."""
    swaps = all(user.target == "transpose" and user.args[1:] in ((1, 2), (2, 1)) for user in node.users)
    # Two such copies would become one tensor, and an update of either would show in both.
    return swaps and [last.target for user in node.users for last in user.users] == ["contiguous"]


def _apply(change: _Change, node: Node, call: dict[str, Any]) -> None:
    graph, call, readers = node.graph, call | change.arguments, list(node.users)
    with graph.inserting_before(node):
        if change.reorders_query:
            call["query"] = _laid_out(call["query"], _BY_TOKEN)
        if change.copies_mask:
            call["attn_mask"] = masks.for_fused_kernels(call["attn_mask"], example(node).dtype)
    # Another kernel may give other strides, which the code after it must not see.
    if not _joins_heads(node):
        with graph.inserting_before(node.next):
            restored = _laid_out(node, _order(example(node)))
        restored.meta = dict(node.meta)
        for reader in readers:
            reader.replace_input_with(node, restored)
    node.args, node.kwargs = (), call


def _laid_out(node: Node, order: Sequence[int]) -> Node:
    """The same tensor, with its dimensions in this order in memory."""
    return Proxy(node).permute(*order).contiguous().permute(*map(order.index, range(len(order)))).node
