"""Computes the nodes of Dynamo's graph that depend on no input, such as a mask made from `arange`."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_ext._failure import Unsupported

from . import _graph
from ._graph import example
from .updates import Updates

_MOST_ELEMENTS = 1 << 28
#: They give the same floats on every device. Any op does so with integers.
_EXACT = frozenset(
    """_to_copy clone fill_ full full_like masked_fill mul new_full new_ones new_zeros ones ones_like rsub
    scalar_tensor tril triu where zeros zeros_like""".split()  # noqa: SIM905
)


def value(node: Node, updates: Updates) -> torch.Tensor:
    """Computes the node on the CPU. Raises `Unsupported` unless every call of the graph gives just that."""
    needed = _ancestry(node)
    if not all(map(updates.keeps_its_values, needed)):
        raise Unsupported("a part of it may be updated in place")
    readers = {source: user for user in needed for source in user.all_input_nodes}
    values: dict[Node, Any] = {}
    with unset_fake_temporarily(), _ExactlyOnTheCpu():
        for step in needed:
            values[step] = _graph.call(step, *_on_cpu(torch.fx.map_arg((step.args, step.kwargs), values.get)))
            for source in step.all_input_nodes:
                if readers[source] is step:
                    del values[source]
    return values[node]


def _ancestry(node: Node) -> list[Node]:
    """The node and all that it depends on, in the graph's order."""
    found, pending = {node}, [node]
    while pending:
        step = pending.pop()
        if step.op not in ("call_function", "call_method"):
            raise Unsupported("it depends on an input, or on a dynamic size")
        if "example_value" not in step.meta:
            raise Unsupported(f"nothing is known of {step.target}")
        for tensor in (leaf for leaf in tree_leaves(example(step)) if isinstance(leaf, torch.Tensor)):
            if not _graph.is_plain(tensor):
                raise Unsupported("a part of it is no plain tensor")
            if not isinstance(tensor.numel(), int) or tensor.numel() > _MOST_ELEMENTS:
                raise Unsupported("it is too large to compute while compiling")
        pending += set(step.all_input_nodes) - found
        found.update(step.all_input_nodes)
    return sorted(found)


def _on_cpu(arguments: tuple[Any, Any]) -> tuple[Any, dict[str, Any]]:
    args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), arguments)
    return args, dict(kwargs) | ({"device": torch.device("cpu")} if "device" in kwargs else {})


class _ExactlyOnTheCpu(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace not in ("aten", "prim") or torch.Tag.nondeterministic_seeded in op.tags:
            raise Unsupported(f"{op} need not give the same in each call")
        # A method such as `.cuda()`, or the default device, names the device only at this level.
        args, kwargs = _on_cpu((args, kwargs or {}))
        result = op(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves([args, result]) if isinstance(leaf, torch.Tensor)]
        floats = any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)
        if floats and not (op.is_view or op.overloadpacket.__name__ in _EXACT):
            raise Unsupported(f"{op} may round otherwise on the GPU")
        return result
