"""A LayerNorm or an RMSNorm of a few tokens, with the residual add before it, in the product that reads it.

before:  h = residual + y; norm(h) @ w
after:   one kernel. Each program normalises the rows for itself, and the first stores what others need.

The code is Inductor's own for the norm. No statistic is moved past a product, so none loses accuracy.
"""

import dataclasses
from collections.abc import Sequence

from torch._inductor import config as inductor_config

from inductor_ext._failure import Unsupported
from inductor_ext.problem.indexing import place
from inductor_ext.problem.prologue import Prologue
from inductor_ext.templates import matmul
from inductor_ext.templates.matmul import Problem

from ..group import FusionGroup
from ..merge import Proposal
from ..schedule import Schedule
from . import _matmul

NAME = "input_norm"

_MOST_ROWS = 4  # every program repeats the work for all of them


def propose(group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule) -> Proposal | None:
    problem, epilogue = group.problem, group.epilogue
    if type(problem) is not Problem or problem.offsets or problem.operand_sum or epilogue.sums:
        return None
    producer = schedule.writer.get(problem.a.buffer)
    if problem.hints[0] > 1 or problem.hints[1] > _MOST_ROWS or problem.dtype.itemsize != 2:
        return None
    if problem.b.has_thin_pieces:  # `skinny` cannot read them
        return None
    if not (producer and schedule.is_free(producer) and _matmul.sums(producer)):
        return None
    if group.may_branch:
        raise Unsupported("its sizes are dynamic")
    if not inductor_config.prologue_fusion:
        raise Unsupported("Inductor is set not to fuse it")
    region = place(producer.get_nodes(), problem.a)
    if region.size != problem.a.size:
        raise Unsupported("the norm makes only some of the operand's columns")
    kept = {*producer.get_buffer_names()} - {*schedule.unneeded([producer, *group.kernels])}
    normed = dataclasses.replace(problem, prologue=Prologue(problem.a, region, kept=tuple(sorted(kept))))
    return Proposal([group], normed, epilogue.regions, matmul.NORMED, before=[producer], needs_timing=True)
