"""Projections of one tensor, such as Q, K and V.

before:  q = x @ wq; k = x @ wk; v = x @ wv
after:   one kernel. Each tile reads the weights that it falls in, where they are, and runs their epilogue.
"""

import dataclasses
from collections.abc import Sequence

from inductor_ext.problem.matrix import Joined
from inductor_ext.templates import matmul
from inductor_ext.templates.matmul import Problem

from ..group import FusionGroup
from ..merge import Proposal
from ..schedule import Schedule
from . import _matmul

NAME = "shared_input"

_MOST = 4
_NEAR = 8  # kernels. To compute a result much earlier than stock does would hold its memory for longer.


def propose(group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule) -> Proposal | None:
    if not (last := _joinable(group)):
        return None
    members, problems = [group], [last]
    for other in earlier:
        far = schedule.position[members[0].kernels[0]] - schedule.position[other.kernels[0]] > _NEAR
        if far or len(members) == _MOST:
            break
        problem, kernels = _joinable(other), [k for member in (other, *members) for k in member.kernels]
        feeds = any(
            source in other.kernels
            for member in members
            for k in member.kernels
            for source in schedule.sources(k)
        )
        if problem and _match(problem, last) and not feeds and schedule.can_be_one(kernels):
            members, problems = [other, *members], [problem, *problems]
    if len(members) == 1:
        return None
    joined = dataclasses.replace(
        last,
        b=Joined.side_by_side([problem.b for problem in problems]),
        bias=last.bias and Joined.side_by_side([problem.bias for problem in problems if problem.bias]),
        scales=tuple(map(Joined.side_by_side, zip(*(problem.scales for problem in problems), strict=True))),
        output=Joined.side_by_side([problem.output for problem in problems]),
    )
    regions = [
        dataclasses.replace(region, start=start + region.start)
        for member, (start, _) in zip(members, joined.output.pieces, strict=True)
        for region in member.epilogue.regions
    ]
    return Proposal(members, joined, regions, matmul.WIDENED)


def _joinable(group: FusionGroup) -> Problem | None:
    problem = _matmul.single(group)
    if not problem or group.epilogue.reduces or any(region.masked for region in group.epilogue.regions):
        return None
    # The columns of all are counted through in 32 bits.
    static = problem.n.is_number and problem.b.stride[2].is_number
    return (
        problem
        if static and problem.n % 16 == 0 and _MOST * problem.n * problem.b.stride[2] < 2**31
        else None
    )


def _match(left: Problem, right: Problem) -> bool:
    def form(p: Problem) -> tuple[object, ...]:
        return p.alpha, p.beta, bool(p.bias), [(m.dtype, m.stride) for m in (p.bias, *p.scales) if m]

    return _matmul.alike(left, right) and form(left) == form(right)
