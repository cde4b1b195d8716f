"""Calls of `scaled_dot_product_attention` are put into the form that its fastest kernels take.

before:  sdpa(q, k, v, mask), where the mask is made from `arange`, and is causal or hides nothing
after:   sdpa(q, k, v, is_causal=...), which reads no mask and skips the hidden blocks

A mask that is not contiguous along the keys rules out every fused kernel, so it is copied. This works on
Dynamo's graph, since PyTorch picks the kernel as it traces that.
"""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node, Proxy

from inductor_ext.templates.parts.maths import HALVES

from . import constants, traced
from .traced import example

log = logging.getLogger(__name__)

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_HIDDEN = -1e30  # added to any score, it leaves a weight of 0
_BY_TOKEN = [0, 2, 1, 3]  # the order in memory in which the heads of a token lie side by side


@dataclasses.dataclass(frozen=True)
class _Change:
    causal: bool | None = None
    """What stands in for the mask. None if that stays."""
    copies_mask: bool = False
    reorders_query: bool = False


def rewrite(graph: Graph) -> None:
    verdicts: dict[tuple[Node, int, int], bool | None] = {}
    for node, call in traced.inference_calls(graph, F.scaled_dot_product_attention, _PARAMETERS):
        if _applies(node, call) and (change := _plan(node, call, verdicts)) != _Change():
            _apply(change, node, call)


def _applies(node: Node, call: dict[str, Any]) -> bool:
    return (
        all(example(call[name]).dim() == 4 for name in _PARAMETERS[:3])
        and example(node).dtype in HALVES  # in float32 the fused kernels round otherwise than the plain one
        and not call.get("dropout_p")
    )


def _plan(node: Node, call: dict[str, Any], verdicts: dict[tuple[Node, int, int], bool | None]) -> _Change:
    # cuDNN lays out its result like the query, and the heads would then be joined by a copy.
    reorders = _joins_heads(node) and _BY_TOKEN not in map(_order, map(example, (node, call["query"])))
    if (mask := call.get("attn_mask")) is None or call.get("is_causal"):
        return _Change(reorders_query=reorders)
    queries, keys = (example(call[name]).shape[2] for name in ("query", "key"))
    static = isinstance(queries, int) and isinstance(keys, int)
    if static and (mask, queries, keys) not in verdicts:
        verdicts[mask, queries, keys] = _as_flag(mask, queries, keys)
    causal = verdicts[mask, queries, keys] if static else None
    step = example(mask).stride(-1) if example(mask).dim() > 1 else 1
    return _Change(causal, causal is None and not (isinstance(step, int) and step == 1), reorders)


def _as_flag(mask: Node, queries: int, keys: int) -> bool | None:
    try:
        values = constants.value(mask)
    except Exception as reason:  # such as code that runs only on a GPU
        log.debug("the attention mask %s stays: %s", mask, reason)
        return None
    with unset_fake_temporarily():
        values = values[_without_repeats(values)]
        seen, hidden = (
            (values, ~values) if values.dtype == torch.bool else (values == 0, values.float() <= _HIDDEN)
        )
        if seen.all():
            return False
        past = torch.ones(queries, keys, dtype=torch.bool, device="cpu").tril_()
        return True if queries == keys and seen.where(past, hidden).all() else None


def _without_repeats(tensor: torch.Tensor) -> tuple[slice, ...]:
    return tuple(slice(1 if isinstance(step, int) and step == 0 else None) for step in tensor.stride())


def _order(tensor: torch.Tensor) -> list[int]:
    return list(torch._prims_common.compute_elementwise_output_logical_to_physical_perm(tensor)[0])


def _joins_heads(node: Node) -> bool:
    """Whether its only use is `.transpose(1, 2)`, and then a copy or a reshape."""
    swaps = all(user.target == "transpose" and user.args[1:] in ((1, 2), (2, 1)) for user in node.users)
    return swaps and all(
        last.target in ("contiguous", "reshape") for user in node.users for last in user.users
    )


def _apply(change: _Change, node: Node, call: dict[str, Any]) -> None:
    graph, call, readers = node.graph, dict(call), list(node.users)
    with graph.inserting_before(node):
        if change.reorders_query:
            call["query"] = _laid_out(call["query"], _BY_TOKEN)
        if change.causal is not None:
            call |= {"attn_mask": None, "is_causal": change.causal}
        if change.copies_mask:
            mask = Proxy(call["attn_mask"])[(*_without_repeats(example(call["attn_mask"]))[:-1], slice(None))]
            call["attn_mask"] = mask.clone(memory_format=torch.contiguous_format).node
    # Another kernel may give other strides, which the code after it must not see.
    if not (
        _joins_heads(node) and all(last.target == "contiguous" for user in readers for last in user.users)
    ):
        with graph.inserting_before(node.next):
            restored = _laid_out(node, _order(example(node)))
        restored.meta = dict(node.meta)
        for reader in readers:
            reader.replace_input_with(node, restored)
    node.args, node.kwargs = (), call


def _laid_out(node: Node, order: Sequence[int]) -> Node:
    """The same tensor, with its dimensions in this order in memory."""
    return Proxy(node).permute(*order).contiguous().permute(*map(order.index, range(len(order)))).node
