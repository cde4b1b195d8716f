"""Projections of one tensor, such as Q, K and V.

before:  q = x @ wq; k = x @ wk; v = x @ wv
after:   one kernel. Each tile reads the weights that it falls in, where they are, and runs their epilogue.

Thin ones, such as those layers' LoRA adapters, share a tile, in which each column finds its own weights.
"""

import dataclasses
import functools
from collections.abc import Sequence

from inductor_ext.problem.matrix import Joined
from inductor_ext.templates import matmul
from inductor_ext.templates.matmul import Problem, split_k, tensor_core

from ..group import FusionGroup
from ..merge import Proposal
from ..schedule import Schedule
from . import _matmul

NAME = "shared_input"

_MOST = 4
_NEAR = 8  # kernels. To compute a result much earlier than stock does would hold its memory for longer.
_FEW_ROWS = 64  # up to which `skinny` has tiles 16 wide, and a product's time is that of reading its weights
_THIN = 32  # columns of the narrowest tile for more rows
# No tile is wider than the narrowest member, and with more rows that would slow down a wide one.
_NARROW, _WIDE = 128, 1024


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
        fits = problem and _match(problem, last) and _widths_fit([problem, *problems])
        if problem and fits and not feeds and schedule.can_be_one(kernels):
            members, problems = [other, *members], [problem, *problems]
    if len(members) == 1:
        return None
    thin = _share_a_tile(problems)
    join = functools.partial(Joined.side_by_side, thin=thin)
    joined = dataclasses.replace(
        last,
        b=join([problem.b for problem in problems]),
        bias=last.bias and join([problem.bias for problem in problems if problem.bias]),
        scales=tuple(map(join, zip(*(problem.scales for problem in problems), strict=True))),
        output=join([problem.output for problem in problems]),
    )
    regions = [
        dataclasses.replace(region, start=start + region.start, masked=thin)
        for member, (start, _) in zip(members, joined.output.pieces, strict=True)
        for region in member.epilogue.regions
    ]
    strategies = (tensor_core, split_k) if thin else matmul.WIDENED
    return Proposal(members, joined, regions, strategies, needs_timing=thin)


def _joinable(group: FusionGroup) -> Problem | None:
    problem = _matmul.single(group)
    if not problem or group.epilogue.reduces or any(region.masked for region in group.epilogue.regions):
        return None
    # The columns of all are counted through in 32 bits.
    static = problem.n.is_number and problem.b.stride[2].is_number
    if not static or _MOST * problem.n * problem.b.stride[2] >= 2**31:
        return None
    return problem if problem.n >= _THIN or group.epilogue.elementwise else None


def _share_a_tile(problems: Sequence[Problem]) -> bool:
    """Whether they are thin, and no strategy has a tile for each. Loads must run along K to stay wide."""
    have_tiles = problems[0].hints[1] <= _FEW_ROWS and all(problem.n % 16 == 0 for problem in problems)
    return not have_tiles and all(problem.n < _THIN and problem.b.column_major for problem in problems)


def _widths_fit(problems: Sequence[Problem]) -> bool:
    widths, has_few_rows = [problem.n for problem in problems], problems[0].hints[1] <= _FEW_ROWS
    if _share_a_tile(problems):
        return True
    return all(n % 16 == 0 for n in widths) and (
        has_few_rows or min(widths) >= _NARROW or max(widths) < _WIDE
    )


def _match(left: Problem, right: Problem) -> bool:
    def form(p: Problem) -> tuple[object, ...]:
        return p.alpha, p.beta, bool(p.bias), [(m.dtype, m.stride) for m in (p.bias, *p.scales) if m]

    return _matmul.alike(left, right) and form(left) == form(right)
