"""A LayerNorm or an RMSNorm, with the residual add before it, in the product that reads it.

before:  h = residual + y; norm(h) @ w
after:   one kernel

A program must hold whole rows of the operand. With a few tokens, each normalises all of them for itself, and
the first stores what others need. In `back_to_back`, each has rows of its own, however many there are.

The code is Inductor's own for the norm. No statistic is moved past a product, so none loses accuracy.
"""

import dataclasses
from collections.abc import Sequence

from torch._inductor import config as inductor_config
from torch._inductor.scheduler import BaseSchedulerNode

from inductor_ext._failure import Unsupported
from inductor_ext.problem.indexing import place
from inductor_ext.problem.matrix import Matrix
from inductor_ext.problem.prologue import Prologue
from inductor_ext.templates import matmul
from inductor_ext.templates.matmul import Problem
from inductor_ext.templates.matmul.back_to_back import BackToBack

from ..group import FusionGroup
from ..merge import Proposal
from ..schedule import Schedule
from . import _matmul

NAME = "input_norm"

_MOST_ROWS = 4  # every program repeats the work for all of them


def propose(group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule) -> Proposal | None:
    problem, epilogue = group.problem, group.epilogue
    if isinstance(problem, BackToBack):
        return _before_an_mlp(group, problem, schedule)
    if type(problem) is not Problem or problem.offsets or problem.operand_sum or epilogue.sums:
        return None
    if problem.hints[0] > 1 or problem.hints[1] > _MOST_ROWS or problem.dtype.itemsize != 2:
        return None
    if problem.b.has_thin_pieces:  # `skinny` cannot read them
        return None
    if not (producer := _norm_of(problem.a, schedule)):
        return None
    if group.may_branch:
        raise Unsupported("its sizes are dynamic")
    normed = dataclasses.replace(problem, prologue=_prologue(producer, problem.a, group, schedule))
    return Proposal([group], normed, epilogue.regions, matmul.NORMED, before=[producer], needs_timing=True)


def _before_an_mlp(group: FusionGroup, problem: BackToBack, schedule: Schedule) -> Proposal | None:
    assert problem.prologue
    if not (producer := _norm_of(problem.first.a, schedule)):
        return None
    norm = _prologue(producer, problem.first.a, group, schedule)
    if norm.kept or any(load.buffer in norm.buffers for load in problem.prologue.loads):
        raise Unsupported("something else needs a result of the norm")
    normed = dataclasses.replace(problem, prologue=dataclasses.replace(problem.prologue, earlier=norm))
    strategies = group.pending_op.strategies
    return Proposal([group], normed, group.epilogue.regions, strategies, before=[producer], needs_timing=True)


def _norm_of(operand: Matrix, schedule: Schedule) -> BaseSchedulerNode | None:
    producer = schedule.writer.get(operand.buffer)
    return producer if producer and schedule.is_free(producer) and _matmul.sums(producer) else None


def _prologue(norm: BaseSchedulerNode, operand: Matrix, group: FusionGroup, schedule: Schedule) -> Prologue:
    if not inductor_config.prologue_fusion:
        raise Unsupported("Inductor is set not to fuse it")
    region = place(norm.get_nodes(), operand)
    if region.size != operand.size:
        raise Unsupported("the norm makes only some of the operand's columns")
    kept = {*norm.get_buffer_names()} - {*schedule.unneeded([norm, *group.kernels])}
    return Prologue(operand, region, kept=tuple(sorted(kept)))
