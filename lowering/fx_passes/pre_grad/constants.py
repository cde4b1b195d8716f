"""Computes the nodes of Dynamo's graph that depend on no input, such as a mask made from `arange`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_ext import _cache
from inductor_ext._failure import Unsupported

from . import _graph
from ._graph import example
from .updates import Updates

_KIND = "constants"
#: Modules whose functions change only with the version of torch.
_TORCHS_OWN = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator")
_MOST_ELEMENTS = 1 << 28
#: They give the same floats on every device. Any op does so with integers.
_EXACT = frozenset(
    """_to_copy clone fill_ full full_like masked_fill mul new_full new_ones new_zeros ones ones_like rsub
    scalar_tensor tril triu where zeros zeros_like""".split()  # noqa: SIM905
)


def ask(question: Callable[..., Any], node: Node, updates: Updates, *args: object) -> Any:
    """Returns `question(value, *args)` for the node's value, which is computed on the CPU.

    Raises `Unsupported` unless every call of the graph gives just that value. The answer must be something
    that JSON can hold, and not None. It is cached, since a large mask takes seconds to compute.
    """
    needed = _ancestry(node)
    if not all(map(updates.keeps_its_values, needed)):
        raise Unsupported("a part of it may be updated in place")
    program = _program(needed)
    settings = _cache.source_hash(), torch.__version__, torch.get_default_dtype()
    key = _cache.digest(program, question.__name__, args, settings)
    if program and (answer := _cache.read(_KIND, key)) is not None:
        return answer
    value = _evaluate(needed)
    with unset_fake_temporarily():
        answer = question(value, *args)
    if program:
        _cache.write(_KIND, key, answer)
    return answer


def _program(nodes: Sequence[Node]) -> list[object] | None:
    """The nodes' calls, with numbers in place of their names. None if one may run code of the user's."""
    numbers, steps = {node: f"%{number}" for number, node in enumerate(nodes)}, list[object]()
    for node in nodes:
        if node.op == "call_function" and getattr(node.target, "__module__", None) not in _TORCHS_OWN:
            return None
        target = node.target if node.op == "call_method" else torch.typename(node.target)
        steps.append((node.op, target, torch.fx.map_arg((node.args, node.kwargs), numbers.get)))
    return steps


def _evaluate(needed: Sequence[Node]) -> torch.Tensor:
    """Runs the nodes on the CPU, and returns the value of the last."""
    readers = {source: user for user in needed for source in user.all_input_nodes}
    values: dict[Node, Any] = {}
    with unset_fake_temporarily(), _ExactlyOnTheCpu():
        for step in needed:
            values[step] = _graph.call(step, *_on_cpu(torch.fx.map_arg((step.args, step.kwargs), values.get)))
            for source in step.all_input_nodes:
                if readers[source] is step:
                    del values[source]
    return values[needed[-1]]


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
