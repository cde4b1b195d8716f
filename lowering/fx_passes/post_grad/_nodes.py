"""Puts nodes that we lower ourselves into a graph of ATen ops."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node


def as_lowering(function: Callable[..., Any], example: Any) -> Callable[..., Any]:
    """Marks a node's target as a function of Inductor's IR. `example` is its result, as fake tensors.

    Later releases of torch ask for that again when an input changes, as by an update in place.
    """
    vars(function).update(
        _inductor_lowering_function=True, _inductor_lowering_output_metadata_fn=lambda *_: example
    )
    return function


def metadata_of(node: Node) -> dict[str, Any]:
    """A copy for a node with other arguments, so without the layouts that eager gave this one's."""
    return {key: value for key, value in node.meta.items() if key != "eager_input_vals"}


def take_the_place(new: Node, old: Node) -> None:
    new.meta = metadata_of(old)
    old.replace_all_uses_with(new)


def erase_back_to(node: Node, inputs: Sequence[Node]) -> None:
    """Erases a node that nothing reads, and those between it and `inputs` that only it read."""
    if not (node.users or node in inputs or node.is_impure()):
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            erase_back_to(source, inputs)
