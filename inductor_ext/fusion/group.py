"""One op in the schedule, with the pointwise kernels that could run inside it."""

import dataclasses
import functools
from collections.abc import Hashable

import sympy
from torch._inductor import ir
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V

from inductor_ext._sizes import hint, plain
from inductor_ext.problem.base import Problem
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.matrix import ROWS
from inductor_ext.problem.prologue import Prologue
from inductor_ext.problem.tensor import real_name
from inductor_ext.templates.heuristics import arch, cost

from .origins import op_names
from .pending import PendingOp
from .schedule import updated_by


@dataclasses.dataclass(frozen=True)
class FusionGroup:
    pending_op: PendingOp
    node: BaseSchedulerNode
    """Stock's node for the op itself."""
    kernels: tuple[BaseSchedulerNode, ...]
    """Everything that one kernel of ours would replace, the op's own kernel first."""
    problem: Problem
    epilogue: Epilogue
    refusals: dict[str, str]
    """Why other pointwise kernels that read the result stay outside."""
    producer: BaseSchedulerNode | None = None
    """A pointwise kernel that computes the first operand. A choice may take it in, or run after it."""
    prologue: Prologue | None = None
    """The producer's code."""
    weights_exceed_l2: bool = False
    """Whether the graph has so many weights that none stay in L2 from one call to the next."""
    condition: str = ""
    """A test for the wrapper. In a call in which it is false, stock's kernels must run."""
    pattern: str = ""
    """The name of the fusion pattern that merged `members` with the kernels `before` and `after` them."""
    members: tuple["FusionGroup", ...] = ()
    before: tuple[BaseSchedulerNode, ...] = ()
    after: tuple[BaseSchedulerNode, ...] = ()
    needs_timing: bool = False
    """Whether on a GPU it is kept only if it was timed, unless it is forced."""

    @property
    def patterns(self) -> list[str]:
        inner = [name for member in self.members for name in member.patterns]
        return list(dict.fromkeys(filter(None, [*inner, self.pattern])))

    @property
    def buffer(self) -> ir.Buffer:
        return self.node.node

    @functools.cached_property
    def work(self) -> sympy.Expr:
        """The count of multiply-adds without its constant factor. So it is 1 unless a size is dynamic."""
        return plain(sympy.prod(self.problem.output.size) * self.problem.sum_length).as_coeff_Mul()[1]

    @property
    def dynamic(self) -> bool:
        return not self.work.is_number

    @property
    def trust(self) -> arch.Trust:
        """How much the cost model may decide on its GPU."""
        return arch.of(self.problem.device).trust

    @property
    def may_branch(self) -> bool:
        """Whether stock's kernels may become one branch of several in the wrapper."""
        return self.dynamic or bool(self.condition)

    @property
    def ops(self) -> list["FusionGroup"]:
        """The fusion groups of single ops that it consists of."""
        return [op for member in self.members for op in member.ops] or [self]

    @functools.cached_property
    def kind(self) -> Hashable:
        """Equal for groups that are likely to get the same kernel. Only their generated code can prove it."""
        op, epilogue = self.pending_op, self.epilogue
        return op.op, op.summary, self.fused(False), epilogue.instructions, epilogue.bytes_per_element

    @property
    def stock_name(self) -> str:
        first = "Inductor template" if self.node.is_template() else self.pending_op.vendor
        return first + " + pointwise" * (len(self.kernels) > 1 or self.producer is not None)

    @property
    def cycles_around(self) -> float:
        """Estimates the cycles of the kernels `before` and `after` the members, from their bytes."""
        cycles = 0.0
        for kernel in (*self.before, *self.after):
            names = {dep.name for dep in kernel.read_writes.reads_and_writes()}
            targets = updated_by(kernel)  # it stores only its own elements of those
            moved = sum(
                hint(sympy.prod(kernel.group[1]) if real_name(name) in targets else V.graph.get_numel(name))
                * V.graph.get_dtype(name).itemsize
                for name in names - {*targets}
            )
            cycles += cost.of_moving(moved, self.problem.device)
        return cycles

    @property
    def weights_are_cold(self) -> bool:
        """Whether the weights come from memory, as parameters do. What was just computed is in L2."""
        names = [weights.buffer for weights in self.problem.all_weights]
        return all(name in V.graph.graph_inputs or name in V.graph.constants for name in names)

    @property
    def positive(self) -> set[str]:
        """The buffers that need positive test values: scales, and those with one value a column, as a
        variance.
        """
        loads = [*self.epilogue.loads, *(self.prologue.work.loads if self.prologue else ())]
        operands = {operand.buffer for operand in self.problem.inputs.values()}
        own = {load.buffer for load in loads if not load.index.has(ROWS)} - operands
        return own.union((scale.buffer for scale in self.problem.scales), *(m.positive for m in self.members))

    def fused(self, with_prologue: bool) -> tuple[str, ...]:
        if self.members:
            inner = [name for member in self.members for name in member.fused(False)]
            last = op_names([node for kernel in self.after for node in kernel.get_nodes()], self.node)
            return tuple(dict.fromkeys([*inner, *last]))
        first = op_names(self.producer.get_nodes()) if self.producer and with_prologue else ()
        return first + op_names([placed.node for placed in self.epilogue.nodes], self.node)
