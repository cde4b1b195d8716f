"""What the lowerings of one graph leave for its scheduler."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext import _describe
from inductor_ext.problem.base import Problem
from inductor_ext.report import Decision
from inductor_ext.templates.base import Strategy

#: From a kernel's operands and output, once their strides are final. May raise `Unsupported`.
ProblemFactory = Callable[[Sequence[ir.IRNode], ir.Buffer], Problem]


def _current_source() -> str:
    return _describe.source(V.graph.current_node)


@dataclasses.dataclass(frozen=True)
class PendingOp:
    op: str
    summary: str
    vendor: str
    """The library that stock calls."""
    problem: ProblemFactory
    strategies: Sequence[Strategy]
    source: str = dataclasses.field(default_factory=_current_source)

    @property
    def convolves(self) -> bool:
        """Whether it is a convolution, or one of its gradients."""
        return self.op.startswith("convolution")


@dataclasses.dataclass
class Pending:
    ops: dict[str, PendingOp] = dataclasses.field(default_factory=dict)
    """The pending ops, by the name of their output buffer."""
    decisions: list[Decision] = dataclasses.field(default_factory=list)
    apart: set[str] = dataclasses.field(default_factory=set)
    """The buffers that stock's scheduler must not fuse, but we may."""


_by_graph: "weakref.WeakKeyDictionary[Any, Pending]" = weakref.WeakKeyDictionary()


def _current() -> Pending:
    return _by_graph.setdefault(V.graph, Pending())


def take() -> Pending:
    """Removes and returns all that the lowerings left. Call it when stock has fused all that it will."""
    noted = _by_graph.pop(V.graph, Pending())
    V.graph.no_fuse_buffer_names -= noted.apart
    return noted


def keep_apart(name: str) -> None:
    if name not in V.graph.no_fuse_buffer_names:
        V.graph.no_fuse_buffer_names.add(name)
        _current().apart.add(name)


def unboxed(value: Any) -> Any:
    while isinstance(value, ir.MutableBox):
        value = value.data
    return value


def follows_a_pending_op(x: ir.IRNode, steps: int = 2) -> bool:
    """Whether `x` is pointwise code on the result of a pending op, at most `steps` buffers after it."""
    x = unboxed(x)
    code = x.data if isinstance(x, ir.ComputedBuffer) else x
    if not (steps and isinstance(code, ir.Pointwise)):
        return False
    reads = (V.graph.get_buffer(name) for name in code.get_read_names())
    return any(
        read.get_name() in _current().ops or follows_a_pending_op(read, steps - 1)
        for read in reads
        if list(read.get_size()) == list(code.get_size())
    )


def defer(result: Any, pending_op: PendingOp) -> None:
    """Notes that the kernel which stock lowered to `result` is to be tuned, once its epilogue is known."""
    result = unboxed(result)
    if isinstance(result, ir.ExternKernelOut | ir.ExternKernelAlloc | ir.TemplateBuffer):
        # One lowering may hand its op on to another. The inner one knows what the kernel computes.
        _current().ops.setdefault(result.get_name(), pending_op)
    else:
        leave_to_stock(pending_op.op, pending_op.summary, "stock rewrites it into other ops")


def leave_to_stock(op: str, summary: str, reason: str) -> None:
    decision = Decision(op, summary, winner="stock", ours=False, reason=reason, source=_current_source())
    _current().decisions.append(decision)
