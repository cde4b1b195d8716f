"""What the rewrites of Dynamo's graph ask about it."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch._subclasses import FakeTensor
from torch.fx import Graph, Node

from inductor_ext import _target


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def inference_calls(
    graph: Graph, function: Any, parameters: Sequence[str]
) -> Iterator[tuple[Node, dict[str, Any]]]:
    """Those on plain tensors of a device of ours that need no gradient, each with its arguments by name."""
    for node in graph.find_nodes(op="call_function", target=function):
        tensors = list(map(example, (node, *node.all_input_nodes)))
        plain = all(type(tensor) is FakeTensor and not tensor.is_nested for tensor in tensors)
        if plain and _target.serves(tensors[0].device) and not tensors[0].requires_grad:
            yield node, {**dict(zip(parameters, node.args, strict=False)), **node.kwargs}
