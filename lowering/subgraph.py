"""The nodes of a graph between some inputs and some results, as a function."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.lowering import process_subgraph_nodes
from torch.fx import Graph, GraphModule, Node, map_arg

from inductor_ext._failure import Unsupported


def between(inputs: Collection[Node], results: Sequence[Node]) -> list[Node]:
    """The nodes that lead from `inputs` to `results`, in the graph's order. Sizes are not among them."""
    found: set[Node] = set()
    pending = list(results)
    while pending:
        node = pending.pop()
        if node in found or node in inputs or isinstance(node.meta.get("val"), torch.SymInt):
            continue
        if node.op != "call_function":
            raise Unsupported(f"it also depends on {node.name}")
        found.add(node)
        pending += node.all_input_nodes
    return sorted(found)


def descendants(sources: Collection[Node], nodes: Sequence[Node]) -> list[Node]:
    """Those of `nodes`, which are in the graph's order, that depend on one of `sources`."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return [node for node in nodes if node in reached]


def function(
    inputs: Sequence[Node], results: Sequence[Node], sizes: Mapping[sympy.Symbol, int]
) -> Callable[..., list[Any]]:
    """Takes tensors for `inputs`, and gives the values of `results`. Symbolic sizes become `sizes`."""
    steps = [(node, node.args, node.kwargs) for node in between(inputs, results)]  # the graph may change

    def run(*tensors: torch.Tensor) -> list[Any]:
        values = dict(zip(inputs, tensors, strict=True))

        def value(node: Node) -> Any:
            return values[node] if node in values else int(node.meta["val"].node.expr.xreplace(sizes))

        for node, args, kwargs in steps:
            values[node] = node.target(*map_arg(args, value), **map_arg(kwargs, value))
        return list(map(value, results))

    return run


def lowering(inputs: Sequence[Node], results: Sequence[Node]) -> Callable[..., tuple[Any, ...]]:
    """Takes Inductor's IR for `inputs`, and lowers a copy of the nodes. The originals may be gone by then."""
    nodes, graph = between(inputs, results), Graph()
    read = dict.fromkeys(it for node in nodes for it in node.all_input_nodes)
    sizes = [node for node in read if isinstance(node.meta.get("val"), torch.SymInt)]
    copies = {node: graph.placeholder(node.name) for node in (*inputs, *sizes)}
    for node, placeholder in copies.items():
        placeholder.meta = dict(node.meta)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in results])
    module, symbols = GraphModule({}, graph), [node.meta["val"].node.expr for node in sizes]
    return lambda *values: tuple(process_subgraph_nodes(module, [*values, *symbols]))


def text(inputs: Sequence[Node], results: Sequence[Node]) -> list[object]:
    """A description that is equal for equal subgraphs."""
    nodes = between(inputs, results)
    numbers = {node: f"%{number}" for number, node in enumerate([*inputs, *nodes])}
    return [
        (
            str(node.target),
            map_arg((node.args, node.kwargs), lambda it: numbers.get(it) or str(it.meta["val"])),
        )
        for node in nodes
    ]
