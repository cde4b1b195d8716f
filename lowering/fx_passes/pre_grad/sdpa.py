"""Calls of `scaled_dot_product_attention` are put into the form that its fastest kernels take.

before:  sdpa(q, k, v, mask), where the mask is made from `arange`, and is causal or hides nothing
after:   sdpa(q, k, v, is_causal=...), which reads no mask and skips the hidden blocks

In inference, a mask that no fused kernel can read is copied, and the query may be laid out anew.
This works on Dynamo's graph, since PyTorch picks the kernel as it traces that.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext import _switches, _target
from inductor_ext.autotune import region_tuner
from inductor_ext.lowering.layout import strided_reads
from inductor_ext.problem.dtypes import HALVES

from . import _graph, checkpoints, masks, repeats, sdpa_forms
from ._graph import example
from .sdpa_forms import BY_TOKEN, Change, laid_out, order_of
from .updates import Updates

_OPERANDS = ("query", "key", "value")
_PARAMETERS = (*_OPERANDS, "attn_mask", "dropout_p", "is_causal")
# The fused kernels scale after they hide a key with -inf, so the scale must be a positive float32.
_SCALES = 2.0**-64, 2.0**16
_RESHAPES = ("view", "reshape", "flatten", torch.reshape, torch.flatten)
_PRODUCTS = (F.linear, torch.matmul, operator.matmul, torch.addmm, torch.mm)


def rewrite(graph: Graph) -> bool:
    # All are planned before any is made, since the new nodes have no examples.
    updates = Updates(graph)
    changes = _for_inference(graph, updates) | _for_training(graph)
    several_copies = sum(change.copies_mask for change in changes.values()) > 1
    originals = repeats.originals(graph, updates) if several_copies else {}
    copies: dict[tuple[Node, torch.dtype], Node] = {}
    for node, change in changes.items():
        mask: Any = _graph.arguments(node, _PARAMETERS).get("attn_mask")
        shared = originals.get(mask, mask), example(node).dtype
        if change.copies_mask and shared in copies:
            change = Change({"attn_mask": copies[shared]}, reorders_query=change.reorders_query)
        _apply(change, node)
        if change.copies_mask and updates.keeps_its_values(mask):
            copies[shared] = node.kwargs["attn_mask"]
    for body in {node.graph for node in changes} - {graph}:
        body.owning_module.recompile()
    return bool(changes)


def _for_inference(graph: Graph, updates: Updates) -> dict[Node, Change]:
    calls = list(
        _graph.calls(graph, F.scaled_dot_product_attention, _PARAMETERS, ["sdpa_mask", "sdpa_query"])
    )
    # Layers share their mask.
    is_causal = functools.cache(functools.partial(masks.is_causal, updates=updates))
    can_try = bool(calls) and not _switches.calls_sdpa_kernel(graph)
    return {
        node: change
        for node, call in calls
        if _applies(node, call, updates) and (change := _plan(node, call, is_causal, can_try)) != Change({})
    }


def _for_training(graph: Graph) -> dict[Node, Change]:
    """The constant masks that can be dropped from calls which need gradients, in checkpoints too."""

    def calls(its: Graph) -> Iterator[tuple[Node, dict[str, Any]]]:
        return _graph.calls(its, F.scaled_dot_product_attention, _PARAMETERS, ["sdpa_mask"], training=True)

    if not any(
        any(calls(part.graph)) for part in graph.owning_module.modules() if isinstance(part, GraphModule)
    ):
        return {}
    flat, originals = checkpoints.written_out(graph)
    updates, can_try, changes = Updates(flat), not _switches.calls_sdpa_kernel(flat), {}
    is_causal = functools.cache(functools.partial(masks.is_causal, updates=updates))
    for node, call in calls(flat):
        if not (_applies(node, call, updates) and _has_a_fixed_mask(call)):
            continue
        causal = is_causal(call["attn_mask"], *(example(call[name]).shape[2] for name in ("query", "key")))
        if causal is not None:
            change = Change({"attn_mask": None, "is_causal": causal})
            # `_apply` must make just the change that is timed.
            if (
                bool(_joined(node)) == bool(_joined(originals[node]))
                and _may_save_what_it_needs(change, node, call, updates, can_try)
                and _wins("sdpa_mask", node, call, Change({}), change, can_try)
            ):
                changes[originals[node]] = change
    return changes


def _has_a_fixed_mask(call: dict[str, Any]) -> bool:
    """Whether there is a mask that is not learned, over a static number of queries and of several keys.

    With one key, the gradients of Q and K are nothing but rounding errors, and cannot be verified.
    """
    mask, (queries, keys) = call.get("attn_mask"), (example(call[name]).shape[2] for name in ("query", "key"))
    is_static = isinstance(queries, int) and isinstance(keys, int)
    return bool(
        mask and not call.get("is_causal") and not example(mask).requires_grad and is_static and keys > 1
    )


def _may_save_what_it_needs(
    change: Change, node: Node, call: dict[str, Any], updates: Updates, can_try: bool
) -> bool:
    """Whether the backward pass of the changed call finds its operands and its result as they were.

    A fused kernel saves those very tensors, where the plain one saves others. And with another layout,
    `contiguous` may no longer copy the result. So a program may write to them that we would break.
    """
    if can_try and _try(Change({}), node, call) == _try(change, node, call):
        return True
    saved = [node, *(call[name] for name in _OPERANDS), *filter(None, [_joined(node)])]
    # The fused kernels have no second derivative.
    differentiates = node.graph.find_nodes(op="call_function", target=torch.autograd.grad)
    return not differentiates and all(updates.keeps_its_values(x) and updates.stays_inside(x) for x in saved)


def _applies(node: Node, call: dict[str, Any], updates: Updates) -> bool:
    """Whether the call may be changed. That may bring cuDNN, which does not check its operands."""
    scale = call.get("scale")
    return (
        all(map(updates.keeps_its_form, (node, *node.all_input_nodes)))
        and all(strided_reads.attention_can_read(example(call[name])) for name in _OPERANDS)
        and example(node).dtype in HALVES  # in float32 the fused kernels round otherwise than the plain one
        and torch._prims_common.is_non_overlapping_and_dense_or_false(example(node))
        and not call.get("dropout_p")
        and (scale is None or _SCALES[0] <= scale <= _SCALES[1])
    )


def _plan(node: Node, call: dict[str, Any], is_causal: Callable[..., bool | None], can_try: bool) -> Change:
    """The changes to the mask and to the query that suit the call and are no slower."""
    change = _of_the_mask(node, call, is_causal, can_try) if _target.enabled("sdpa_mask") else Change({})
    if change != Change({}) and not _wins("sdpa_mask", node, call, Change({}), change, can_try):
        change = Change({})
    if can_try and _target.enabled("sdpa_query") and _only_a_product_reads_the_joined_heads(node, call):
        # cuDNN lays out its result like the query, and the heads would then be joined by a copy.
        reordered = dataclasses.replace(change, reorders_query=True)
        spares_a_copy = (
            _try(change, node, call) not in (None, BY_TOKEN) and _try(reordered, node, call) == BY_TOKEN
        )
        if spares_a_copy and _wins("sdpa_query", node, call, change, reordered, can_try):
            return reordered
    return change


def _wins(name: str, node: Node, call: dict[str, Any], before: Change, after: Change, can_try: bool) -> bool:
    order = BY_TOKEN if _joined(node) else order_of(example(node))
    region = sdpa_forms.region(name, node, call, before, after, order)
    if example(node).requires_grad:
        region = sdpa_forms.with_its_backward_pass(region, order)
    why_untimed = None if can_try else "`sdpa_kernel` decides which kernel runs"
    return bool(region_tuner.choose(dataclasses.replace(region, why_untimed=why_untimed)))


def _of_the_mask(
    node: Node, call: dict[str, Any], is_causal: Callable[..., bool | None], can_try: bool
) -> Change:
    if (mask := call.get("attn_mask")) is None or call.get("is_causal"):
        return Change({})
    sizes = [example(call[name]).shape[2] for name in ("query", "key")]
    causal = is_causal(mask, *sizes) if all(isinstance(size, int) for size in sizes) else None
    if causal is not None:
        return Change({"attn_mask": None, "is_causal": causal})
    if masks.is_dense_along_keys(example(mask)):
        return Change({})
    copies = can_try and _can_copy_mask(node, call) and _try(Change({}, True), node, call) is not None
    return Change({}, copies_mask=copies)


def _can_copy_mask(node: Node, call: dict[str, Any]) -> bool:
    """Whether the mask has a column for each key, and a dtype that loses nothing as the query's."""
    mask, keys = example(call["attn_mask"]), example(call["key"]).shape[2]
    is_cast_anyway = _graph.is_under_autocast(node)
    return (
        2 <= mask.dim() <= 4
        and statically_known_true(mask.shape[-1] == keys)
        and statically_known_true(keys > 1)
        and (mask.dtype in (torch.bool, example(node).dtype) or (is_cast_anyway and mask.itemsize <= 4))
    )


def _try(change: Change, node: Node, call: dict[str, Any]) -> list[int] | None:
    """Runs the changed call on fake tensors.

    Returns its result's order in memory, or None if it is not fused.
    """
    ops: list[str] = []
    training = example(node).requires_grad  # which may bring another kernel
    with _graph.trying(node, lambda op, *_: ops.append(op.name())), _graph.with_autograd(training):
        tensors = dict(_graph.stand_ins(call | change.arguments))
        for name in _OPERANDS:
            tensors[name].requires_grad_(training)
        result = F.scaled_dot_product_attention(
            **tensors | change.operands(call, tensors, example(node).dtype)
        )
        return order_of(result) if any("_scaled_dot_product" in op for op in ops) else None


def _joined(node: Node) -> Node | None:
    """The node's `.transpose(1, 2).contiguous()`, if that is its only use. Then nothing sees its strides."""
    swaps = all(user.target == "transpose" and user.args[1:] in ((1, 2), (2, 1)) for user in node.users)
    copies = [last for user in node.users for last in user.users]
    # Two such copies would become one tensor, and an update of either would show in both.
    plain = len(copies) == 1 and copies[0].target == "contiguous" and len(copies[0].args) == 1
    return copies[0] if swaps and plain and not copies[0].kwargs else None


def _only_a_product_reads_the_joined_heads(node: Node, call: dict[str, Any]) -> bool:
    """Whether the heads are joined, and only a matmul reads them.

    Then stock joins them by a kernel of its own, and at worst the query's copy takes its place. Pointwise
    code would read the heads where they are, at no cost.
    """

    def multiplied(value: Node) -> bool:
        return all(
            multiplied(user) if user.target in (*_RESHAPES, "contiguous") else user.target in _PRODUCTS
            for user in value.users
        )

    joined, widths = _joined(node), [example(call[name]).shape[3] for name in ("query", "value")]
    no_larger = statically_known_true(widths[0] <= widths[1])
    return joined is not None and multiplied(joined) and no_larger


def _apply(change: Change, node: Node) -> None:
    graph, readers = node.graph, list(node.users)
    call = _graph.arguments(node, _PARAMETERS) | change.arguments
    with graph.inserting_before(node):
        proxies = {name: Proxy(value) for name, value in call.items() if isinstance(value, Node)}
        new = {
            name: proxy.node for name, proxy in change.operands(call, proxies, example(node).dtype).items()
        }
    # Another kernel may give other strides, which the code after it must not see.
    if not _joined(node):
        with graph.inserting_before(node.next):
            restored = laid_out(Proxy(node), order_of(example(node))).node
        restored.meta = dict(node.meta)
        for reader in readers:
            reader.replace_input_with(node, restored)
    node.args, node.kwargs = (), call | new
