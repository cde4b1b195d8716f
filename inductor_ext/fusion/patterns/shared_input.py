"""Projections of one tensor, such as Q, K and V.

before:  q = x @ wq; k = x @ wk; v = x @ wv
after:   one kernel. Each tile reads the weights that it falls in, where they are, and runs their epilogue.
"""

import dataclasses
from collections.abc import Sequence

from inductor_ext.problem.matrix import Joined
from inductor_ext.templates import matmul
from inductor_ext.templates.matmul import Problem

from ..group import Site
from ..merge import Merger
from ..schedule import Schedule
from . import _matmul

NAME = "siblings"

_MOST = 4
_NEAR = 8  # kernels. To compute a result much earlier than stock does would hold its memory for longer.


def propose(site: Site, earlier: Sequence[Site], schedule: Schedule) -> Merger | None:
    if not (last := _joinable(site)):
        return None
    members, problems = [site], [last]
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
    parts = [
        dataclasses.replace(part, start=start + part.start)
        for member, (start, _) in zip(members, joined.output.pieces, strict=True)
        for part in member.epilogue.parts
    ]
    return Merger(members, joined, parts, matmul.WIDENED)


def _joinable(site: Site) -> Problem | None:
    problem = _matmul.single(site)
    if not problem or site.epilogue.reduces or any(part.masked for part in site.epilogue.parts):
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
