"""Finds the nodes of Dynamo's graph that repeat earlier ones, as where each layer makes the same mask."""

import operator

import torch
from torch.fx import Graph, Node, map_arg
from torch.utils._pytree import tree_leaves

from . import _graph
from ._graph import example
from .updates import Updates

#: What masks are made with. None is random or writes to an argument, and autocast changes none.
_TARGETS = (
    *(torch.where, torch.arange, torch.full, torch.ones, torch.zeros, torch.tril, torch.triu),
    *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.invert),
    *(operator.eq, operator.ne, operator.ge, operator.gt, operator.le, operator.lt, operator.getitem),
    *("view", "reshape", "expand", "unsqueeze", "permute", "transpose", "to", "masked_fill", "tril", "triu"),
)


def originals(graph: Graph, updates: Updates) -> dict[Node, Node]:
    """Maps each node that always has the values of an earlier one to the first such."""
    found: dict[Node, Node] = {}
    by_call: dict[str, Node] = {}
    for node in filter(_is_repeatable, graph.nodes):
        arguments = map_arg((node.args, node.kwargs), lambda source: found.get(source, source))
        # As text, since 1 == 1.0 == True and 0.0 == -0.0.
        call = repr((node.target, arguments, example(node).dtype, example(node).device))
        first = by_call.setdefault(call, node)
        if first is not node and all(map(updates.keeps_its_values, (first, node, *node.all_input_nodes))):
            found[node] = first
    return found


def _is_repeatable(node: Node) -> bool:
    inputs = tree_leaves(list(map(example, node.all_input_nodes)))
    return (
        node.op in ("call_function", "call_method")
        and node.target in _TARGETS
        and _graph.is_plain(example(node))
        and all(_graph.is_plain(x) or isinstance(x, int | torch.SymInt) for x in inputs)
    )
