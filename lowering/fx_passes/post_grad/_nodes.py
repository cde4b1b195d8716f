"""Inspects a graph of ATen ops, and puts nodes that we lower ourselves into it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq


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


def has_shape(node: Any, shape: Sequence[Any]) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, torch.Tensor) and statically_known_true(sym_eq(tuple(value.shape), tuple(shape)))
