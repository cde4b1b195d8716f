"""A norm along the rows whose result is copied transposed, as in the token mixing of MLP-Mixer and gMLP.

Stock fuses the copy into the norm, whose stores are then a column apart. Kept apart, the norm holds a row in
registers and stores it densely, and the copy moves tiles. That is one more pass over the result, so it
applies only if it is timed.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.dependencies import MemoryDep
from torch._inductor.lowering import clone, permute, process_subgraph_nodes
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext.autotune import region_tuner
from inductor_ext.autotune.benchmark import standalone
from inductor_ext.autotune.region import Candidate, Region
from inductor_ext.fusion import pending
from inductor_ext.lowering import subgraph

from . import _liveness, _users

aten = torch.ops.aten
_CLONE, _CAST = aten.clone.default, torch.ops.prims.convert_element_type.default
_REDUCTIONS = aten.var_mean.correction, aten.mean.dim  # of a LayerNorm and of an RMSNorm
_STORED_FOR = aten.mm.default, aten.addmm.default, aten.bmm.default, "output"

_LARGE = 1 << 20  # elements. With fewer, a launch more could cost what this gains.
_MOST_STEPS = 8  # ops from the reduction to the norm's result
_LIMIT = 0.9  # no neighbour gains, so a tie would not repay the launch


@dataclasses.dataclass(frozen=True)
class _Norm:
    reduction: Node
    steps: Sequence[Node]
    """Its nodes, in the graph's order. The last is its result."""

    @staticmethod
    def ending_in(result: Node) -> "_Norm | None":
        if not (reduction := _nearest_reduction(result)):
            return None
        x = reduction.args[0]
        for prepares in (aten.pow.Tensor_Scalar, _CAST):
            x = x.args[0] if x.target is prepares else x
        x = x.args[0] if x.target is _CLONE and _has_dense_rows(x.args[0]) else x
        steps = subgraph.descendants([x], _ancestors(result, after=x))
        whole = str(x.meta["val"].shape) == str(result.meta["val"].shape)
        plain = all(_is_aten_pointwise(step) for step in steps if step is not reduction)
        return _Norm(reduction, steps) if whole and plain else None

    @property
    def inputs(self) -> list[Node]:
        read = dict.fromkeys(source for step in self.steps for source in step.all_input_nodes)
        return [source for source in read if source not in self.steps]


def _nearest_reduction(result: Node) -> Node | None:
    level = [result]
    for _ in range(_MOST_STEPS):
        level = [
            *dict.fromkeys(it for node in filter(_is_aten_pointwise, level) for it in node.all_input_nodes)
        ]
        if reduction := next(filter(_reduces_rows, level), None):
            return reduction
    return None


def _ancestors(result: Node, after: Node) -> list[Node]:
    found, left = {result}, [result]
    while left:
        sources = [source for source in left.pop().all_input_nodes if source > after and source not in found]
        found.update(sources)
        left += sources
    return sorted(found)


def _reduces_rows(node: Node) -> bool:
    return node.target in _REDUCTIONS and node.args[1:2] in (([-1],), ([node.args[0].meta["val"].dim() - 1],))


def _is_aten_pointwise(node: Node) -> bool:
    """Not one that a pattern has replaced, which cannot be traced again."""
    return _users.is_pointwise(node) and not hasattr(node.target, "_inductor_lowering_function")


def _has_dense_rows(node: Node) -> bool:
    return node.meta["val"].dim() > 0 and statically_known_true(node.meta["val"].stride(-1) == 1)


def _reductions(buffers: Iterable[ir.Buffer]) -> list[ir.ComputedBuffer]:
    return [it for it in buffers if isinstance(it, ir.ComputedBuffer) and it.get_reduction_type()]


def _reads_along_rows(reduction: ir.ComputedBuffer) -> bool:
    """Whether memory is as the region takes it to be. Inductor may choose other strides than eager's."""

    def stays_in_order(buffer: Any) -> bool:
        undecided = isinstance(buffer, ir.ComputedBuffer) and isinstance(buffer.layout, ir.FlexibleLayout)
        order = buffer.get_fill_order() if undecided else None
        return not order or order[0] == len(order) - 1

    return all(
        isinstance(dep, MemoryDep)
        and V.graph.sizevars.stride_hints(dep.index, dep.var_names)[-1] in (0, 1)
        and stays_in_order(V.graph.try_get_buffer(dep.name))
        for dep in reduction.get_read_writes().reads
    )


def _apart(transposed: ir.TensorBox, reductions: Iterable[ir.ComputedBuffer]) -> ir.TensorBox:
    """Stores the norm that `transposed` is a view of, and copies it in a kernel of its own."""
    for reduction in reductions:  # stock would loop over rows that have gaps between them
        object.__setattr__(reduction.data, "reduction_hint", ReductionHint.INNER)
    transposed.realize()
    copy = clone(transposed)
    copy.realize()
    ir.as_storage_and_layout(copy, want_contiguous=True)
    pending.keep_apart(copy.get_name())
    return copy


def _region(node: Node, norm: _Norm, order: Sequence[int]) -> Region:
    examples = [
        it.meta["val"] if _has_dense_rows(it) else _users.example_in(torch.contiguous_format, it.meta["val"])
        for it in norm.inputs
    ]
    normalise = subgraph.function(norm.inputs, norm.steps[-1:], {})

    def ours(*inputs: ir.TensorBox) -> ir.TensorBox:
        operands = [*filter(None, map(standalone.Operand.like, examples))]
        (rows,) = process_subgraph_nodes(standalone.trace(normalise, operands), list(inputs))
        return _apart(permute(rows, order), _reductions(V.graph.buffers))

    return Region(
        node,
        examples,
        lambda *inputs: normalise(*inputs)[0].permute(order).contiguous(),
        [Candidate("transposed_norm", ours, is_lowering=True)],
        arguments=(subgraph.text(norm.inputs, norm.steps[-1:]), order),
        limit=_LIMIT,
        needs_timing=True,
    )


def _transposes(node: Node) -> bool:
    """Whether it is a large copy that moves the last dimension, is stored, and alone reads its source."""
    view = node.args[0]
    return (
        view.target is aten.permute.default
        and node.kwargs.get("memory_format") == torch.contiguous_format
        and _liveness.elements(node) >= _LARGE
        and (view.args[1][-1] + 1) % len(view.args[1]) != 0
        and len(view.users) == len(view.args[0].users) == 1
        and all(user.target in _STORED_FOR for user in _users.consumers(node))
    )


def _lower(stock: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    node = _users.node_for("transposed_norm", _CLONE, x)
    if node and V.graph.is_inference and _transposes(node):
        result, order = node.args[0].args
        norm = _Norm.ending_in(result)
        if norm and all(isinstance(it.meta.get("val"), torch.Tensor) for it in norm.inputs):
            reductions = [it for it in _reductions(V.graph.buffers) if norm.reduction in it.origins]
            suits = reductions and all(map(_reads_along_rows, reductions))
            if suits and region_tuner.choose(_region(node, norm, order)):
                return _apart(x, reductions)
    return stock(x, *args, **kwargs)


LOWERINGS = {_CLONE: _lower}
