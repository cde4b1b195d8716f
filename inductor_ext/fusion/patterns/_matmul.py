"""What the fusion patterns for matmuls ask about a fusion group."""

from collections.abc import Sequence

import torch
from torch._inductor import ir
from torch._inductor.scheduler import BaseSchedulerNode

from inductor_ext.problem.indexing import EpilogueRegion
from inductor_ext.problem.matrix import Matrix
from inductor_ext.problem.prologue import Prologue
from inductor_ext.templates.matmul import Problem

from ..group import FusionGroup
from ..schedule import Schedule


def single(group: FusionGroup, grouped: bool = False) -> Problem | None:
    """The group's problem, if that is one matmul with one set of weights. With `grouped`, offsets pass."""
    problem = group.problem
    if type(problem) is Problem and len(problem.all_weights) == 1 and (grouped or not problem.offsets):
        return problem
    return None


def alike(left: Problem, right: Problem) -> bool:
    """Whether they have the same first operand, and one kernel's code can read the rest of both."""

    def form(p: Problem) -> tuple[object, ...]:
        return p.a, p.b.dtype, p.b.stride, p.output.dtype, p.tf32, p.fast_accum, p.offsets

    return form(left) == form(right)


def sums(kernel: BaseSchedulerNode) -> bool:
    """Whether it has reductions, and all are sums or variances in float32."""
    reductions = [node.node.data for node in kernel.get_nodes() if node.is_reduction()]
    return bool(reductions) and all(
        isinstance(reduction, ir.Reduction)
        and reduction.reduction_type in ("sum", "welford_reduce")
        and reduction.src_dtype in (torch.float32, torch.float16, torch.bfloat16)
        and reduction.dtype != torch.float64
        for reduction in reductions
    )


def leading_into(
    operand: Matrix, group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule
) -> tuple[FusionGroup, Prologue] | None:
    """The group that stores `operand` for `group` alone, and nothing else; and its epilogue as a prologue."""
    source = next((it for it in earlier if operand.buffer in [s.buffer for s in it.epilogue.stores]), None)
    if not source or operand.buffer not in schedule.unneeded([*source.kernels, *group.kernels]):
        return None
    middle = source.epilogue
    if [store.as_matrix() for store in middle.stores] != [operand] or not middle.elementwise:
        return None
    region = EpilogueRegion(tuple(middle.nodes), 0, operand.size)
    return source, Prologue(operand, region, source=source.problem.output)
