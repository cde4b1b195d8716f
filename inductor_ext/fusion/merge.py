"""Makes one site of several, or of one and more of stock's kernels, as a rewrite proposes."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import sympy
from torch._inductor.scheduler import BaseSchedulerNode

from inductor_ext import _switches
from inductor_ext._failure import Refusal
from inductor_ext.problem.base import Problem
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.indexing import Part
from inductor_ext.problem.loop_body import Trace
from inductor_ext.problem.matrix import simplify
from inductor_ext.templates.base import Strategy

from .group import Site
from .schedule import Schedule, require_fusible


@dataclasses.dataclass(frozen=True)
class Merger:
    members: Sequence[Site]
    """In an order in which they can run. Our kernel stands for the last one's op."""
    problem: Problem
    parts: Sequence[Part]
    strategies: Sequence[Strategy]
    before: Sequence[BaseSchedulerNode] = ()
    after: Sequence[BaseSchedulerNode] = ()


class Rewrite(Protocol):
    """A module of `lowering.rewrites`. What it proposes is kept if it beats the best for its parts."""

    NAME: str

    def propose(self, site: Site, earlier: Sequence[Site], schedule: Schedule) -> Merger | None:
        """`earlier` holds the sites that it may merge `site` with, the nearest first. May raise `Refusal`."""


def merge(name: str, merger: Merger, schedule: Schedule) -> Site:
    *others, last = merger.members
    extra = [*merger.before, *merger.after]
    kernels = [*last.kernels, *(kernel for member in others for kernel in member.kernels), *extra]
    require_fusible(kernels)
    if any(kernel.has_aliasing_or_mutation() for kernel in kernels):
        raise Refusal("it updates a tensor in place")
    if not schedule.can_be_one(kernels):
        raise Refusal("another kernel must run between its parts")
    if _switches.eager_bits() and any(kernel.is_reduction() for kernel in kernels):
        raise Refusal("it would sum in another order, and eager's bits are asked for")
    problem = merger.problem
    require_in_step(problem, merger.parts, kernels)
    second = problem.second.output if problem.second else None
    return Site(
        dataclasses.replace(last.entry, strategies=merger.strategies),
        last.node,
        tuple(kernels),
        problem,
        Epilogue.of(problem.output, merger.parts, schedule.unneeded(kernels), second),
        refusals={},
        crowded=last.crowded,
        condition=last.condition,
        rewrite=name,
        members=tuple(merger.members),
        before=tuple(merger.before),
        after=tuple(merger.after),
    )


def require_in_step(problem: Problem, parts: Sequence[Part], kernels: Sequence[BaseSchedulerNode]) -> None:
    """What the kernels write is not yet in memory, so a part may read only the element that is at hand."""
    unseen = {name for kernel in kernels for name in kernel.get_buffer_names()}
    if unseen & {operand.buffer for operand in problem.inputs.values()}:
        raise Refusal("one of its products needs the result of another")
    results = [*problem.output.pieces, *([(0, problem.second.output)] if problem.second else [])]
    stored: list[tuple[str, sympy.Expr]] = []
    for part in parts:
        trace, whole = Trace.of(part.steps), part.size == problem.output.size
        at_hand = stored * whole + [
            (matrix.buffer, matrix.columns(part.start - start, part.size[2]).index)
            for start, matrix in results
            if whole or start <= part.start < start + matrix.size[2]
        ]
        for name, index in trace.loads:
            if name in unseen and name not in trace.stores and (name, index) not in part.sources:
                wanted = simplify(index, part.size)
                if not any(name == buffer and (wanted - held).expand() == 0 for buffer, held in at_hand):
                    raise Refusal("it reads a result in another order than it is computed in")
        # The values of a window do not outlast it.
        stored = stored + [(n, simplify(i, part.size)) for n, i in trace.stores.items()] if whole else []
