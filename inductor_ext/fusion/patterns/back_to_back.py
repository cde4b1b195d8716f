"""A narrow MLP, as in the early stages of ConvNeXt and Swin.

before:  h = act(x @ w1); h @ w2
after:   one kernel, in which `h` never reaches memory
"""

from collections.abc import Sequence

from inductor_ext.templates.matmul import Problem, back_to_back

from ..group import FusionGroup
from ..merge import Proposal
from ..schedule import Schedule
from . import _matmul

NAME = "back_to_back"


def propose(group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule) -> Proposal | None:
    last = _matmul.single(group)
    if not last or not last.n.is_number or last.n > back_to_back.WIDEST or group.epilogue.reach:
        return None
    source, between = _matmul.leading_into(last.a, group, earlier, schedule) or (None, None)
    if not (source and between and (first := _matmul.single(source)) and _can_lead(first, last)):
        return None
    return Proposal(
        [source, group],
        back_to_back.BackToBack.of(first, between, last),
        group.epilogue.regions,
        [back_to_back],
    )


def _can_lead(first: Problem, last: Problem) -> bool:
    narrow = first.k.is_number and first.k <= back_to_back.WIDEST and first.n.is_number and first.n > first.k
    unscaled = first.alpha == first.beta == 1 and not first.scales
    bias_is_a_row = not (first.bias and any(first.bias.stride[:2]))
    dtypes = {matrix.dtype for p in (first, last) for matrix in (p.a, p.b, p.output)}
    return bool(narrow) and unscaled and bias_is_a_row and len(dtypes) == 1 and last.dtype.itemsize == 2
