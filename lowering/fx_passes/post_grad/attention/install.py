"""Puts one node for our kernels in the place of an attention call."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from inductor_ext import _record
from inductor_ext._failure import fallback_reason
from inductor_ext.lowering import subgraph
from inductor_ext.lowering.kernel.attention import lower
from inductor_ext.lowering.kernel.attention.call import Call
from inductor_ext.templates.attention.problem import Plan

from .._nodes import as_lowering, metadata_of, take_the_place
from . import fused
from .sources import aten


def replace(call: Call, plan: Plan, same: dict[Node, Node], row: str) -> None:
    """`same` gives the nodes that are read in place of some inputs. `row` names the call in the report."""
    graph, inputs = call.node.graph, [*call.inputs, *fused.unused_tensors(call.node)]
    leftovers = (
        [it for i, it in fused.read_results(call.node).items() if i > 1] if _is_forward_op(call) else []
    )
    with graph.inserting_before(call.node):
        ours = graph.call_function(
            _lowering(call, plan, inputs, same, row), tuple(same.get(node, node) for node in inputs)
        )
        ours.meta = metadata_of(call.node) | {"val": _examples(call)}
        for position, result in enumerate(call.results.values()):
            take_the_place(graph.call_function(operator.getitem, (ours, position)), result.node)
        for node in leftovers:  # the state of dropout, which a backward pass is handed but does not read
            x = node.meta["val"]
            empty = graph.call_function(
                aten.empty.memory_format, (list(x.shape),), {"dtype": x.dtype, "device": x.device}
            )
            take_the_place(empty, node)


def _lowering(
    call: Call, plan: Plan, inputs: Sequence[Node], same: dict[Node, Node], row: str
) -> Callable[..., Any]:
    """Falls back on a copy of stock's nodes, since the benchmark lowered the plan at fixed sizes only."""
    stock = subgraph.lowering(inputs, [result.node for result in call.results.values()])
    record = _record.rewrite_later(row, call.node)

    def attend(*values: Any) -> Any:
        try:
            return lower.lower(call, plan, *values[: len(call.inputs)], same=same)
        except Exception as error:
            record(winner="stock", ours=False, reason=fallback_reason(error, "lowering attention"))
            return stock(*values)

    return as_lowering(attend, _examples(call))


def _examples(call: Call) -> tuple[torch.Tensor, ...]:
    return tuple(result.node.meta["val"] for result in call.results.values())


def _is_forward_op(call: Call) -> bool:
    return call.node.target in fused.OPS and not call.is_backward
