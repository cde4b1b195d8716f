"""A change to a call of `scaled_dot_product_attention`, and the region in which it is timed."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_map_only

from inductor_ext.autotune.region import Candidate, Region, close

from . import _graph, masks
from ._graph import example

BY_TOKEN = [0, 2, 1, 3]  # the order in memory in which the heads of a token lie side by side
_GAP = 64  # elements, which keep every alignment


@dataclasses.dataclass(frozen=True)
class Change:
    arguments: dict[str, Any]
    """Those that take the place of the call's own."""
    copies_mask: bool = False
    reorders_query: bool = False

    def operands(self, call: dict[str, Any], tensors: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
        """The operands that it computes. `tensors` is `call` with proxies or tensors in place of nodes."""
        new = {"query": laid_out(tensors["query"], BY_TOKEN)} if self.reorders_query else {}
        if self.copies_mask:
            new["attn_mask"] = masks.for_fused_kernels(
                tensors["attn_mask"], example(call["attn_mask"]), dtype
            )
        return new


def laid_out(x: Any, order: Sequence[int]) -> Any:
    """The same tensor or proxy, with its dimensions in this order in memory."""
    return x.permute(*order).contiguous().permute(*map(order.index, range(len(order))))


def order_of(tensor: torch.Tensor) -> list[int]:
    """Its dimensions, from the outermost in memory to the innermost."""
    return list(torch._prims_common.compute_elementwise_output_logical_to_physical_perm(tensor)[0])


def region(
    name: str, node: Node, call: dict[str, Any], before: Change, after: Change, order: Sequence[int]
) -> Region:
    """The call with the change `before`, against that with `after`. The result is needed in `order`."""
    values = [*(call | before.arguments).values(), *after.arguments.values()]
    sources = list(dict.fromkeys(value for value in values if isinstance(value, Node)))
    dtype, cast = example(node).dtype, _graph.is_under_autocast(node)

    def attend(change: Change, *inputs: torch.Tensor) -> torch.Tensor:
        tensors = dict(torch.fx.map_arg(call | change.arguments, dict(zip(sources, inputs, strict=True)).get))
        tensors |= change.operands(call, tensors, dtype)
        if cast:
            tensors = tree_map_only(
                torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tensors
            )
        return laid_out(F.scaled_dot_product_attention(**tensors), order)

    def prepare(*inputs: torch.Tensor) -> None:
        tensors = dict(zip(sources, inputs, strict=True))
        old, new = (tensors.get((call | change.arguments).get("attn_mask")) for change in (before, after))
        if old is not None:
            masks.fill(old, dropped=new is None, causal=bool(after.arguments.get("is_causal")))

    query, layouts = call["query"], {}
    # Inductor fuses the query's copy into pointwise code that makes the query for this one argument.
    if after.reorders_query and len(query.users) == 1 == values.count(query) and _graph.is_pointwise(query):
        with _graph.trying(node, lambda *_: None):
            layouts[sources.index(query)] = laid_out(_graph.stand_ins(query), BY_TOKEN)

    cuda = torch.backends.cuda
    kernels = cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
    forms = [
        (torch.fx.map_arg(call | change.arguments, sources.index), change.copies_mask, change.reorders_query)
        for change in (before, after)
    ]
    return Region(
        node,
        list(map(example, sources)),
        functools.partial(attend, before),
        [Candidate(name, functools.partial(attend, after), layouts=layouts)],
        arguments=(forms, order, cast, dtype, kernels, torch._C._get_sdp_priority_order()),
        prepare=prepare,
    )


def with_its_backward_pass(forward: Region, order: Sequence[int]) -> Region:
    """The region with the result's gradient, in `order`, as a last input, and the inputs' as more results."""
    node, learned = forward.node, [x.requires_grad for x in forward.inputs]
    with _graph.trying(node, lambda *_: None):
        gradient = laid_out(_graph.stand_ins(node), order)
        spaced = list(map(_with_other_strides, forward.inputs))

    def both_passes(attend: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> list[torch.Tensor]:
        with _graph.with_autograd():
            inputs = [x.detach().requires_grad_(flag) for x, flag in zip(tensors[:-1], learned, strict=True)]
            result = attend(*inputs)
            return [result, *torch.autograd.grad(result, [x for x in inputs if x.requires_grad], tensors[-1])]

    return dataclasses.replace(
        forward,
        inputs=[*spaced, gradient],
        stock=functools.partial(both_passes, forward.stock),
        candidates=[
            dataclasses.replace(it, function=functools.partial(both_passes, it.function))
            for it in forward.candidates
        ],
        arguments=(forward.arguments, learned),
        prepare=lambda *inputs: forward.prepare(*inputs[:-1]),
        # Under autocast a float32 input's gradient has been through 16 bits.
        agrees=functools.partial(close, rounding=torch.finfo(gradient.dtype).eps),
    )


def _with_other_strides(x: torch.Tensor) -> torch.Tensor:
    """A tensor like `x`, with a gap after each entry of its outermost dimension if it has four.

    Torch keeps one plan of cuDNN's backward pass for each layout of Q, K and V, whatever the layout of the
    result's gradient. We only guess that one, and a plan for a wrong guess would spoil the model's gradients.
    """
    strides = list(x.stride())
    steps = [
        d for d in order_of(x) if d < 3 and not statically_known_true((x.shape[d] == 1) | (strides[d] == 0))
    ]
    if x.dim() == 4 and steps:
        strides[steps[0]] += _GAP
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device)
