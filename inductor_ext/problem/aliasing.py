"""Which inputs of a graph may share memory.

Dynamo does not guard against that, so two inputs that are apart while compiling may overlap in a later call.
"""

from collections.abc import Collection

from torch._inductor.compile_fx import get_static_input_idxs
from torch._inductor.virtualized import V


def may_be_overwritten(name: str, targets: Collection[str] | None = None) -> bool:
    """Whether a store into one of the `targets` could change this buffer.

    By default they are all the inputs that the graph updates. A parameter or a module's buffer is taken to
    have its memory to itself, and so is a tensor of another dtype than the target's.
    """
    graph = V.graph
    targets = graph.mutated_inputs if targets is None else targets
    if name in targets:
        return True
    if name not in graph.graph_inputs or name in _owned_by_the_model():
        return False
    return any(graph.get_dtype(target) == graph.get_dtype(name) for target in targets)


def _owned_by_the_model() -> set[str]:
    graph = V.graph
    if graph.is_backward or getattr(graph, "parent", None):  # the indices count the forward graph's inputs
        return set()
    static = set(get_static_input_idxs(0))
    return {name for position, name in enumerate(graph.graph_input_names) if position in static}
