"""A depthwise or a dense convolution, and the 1x1 after it, as in MobileNets and fused MBConv blocks.

before:  h = act(conv(x, w1)); conv1x1(h, w2)
after:   one kernel, in which `h` never reaches memory
"""

from collections.abc import Sequence

from inductor_ext.problem.dtypes import HALVES
from inductor_ext.templates import conv
from inductor_ext.templates.conv import conv_pair

from ..group import FusionGroup
from ..merge import Proposal
from ..schedule import Schedule
from . import _conv, _matmul

NAME = "conv_pair"

_MOST_TAPS = 9  # each is a load for each element


def propose(group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule) -> Proposal | None:
    problem = _channels_last(group)
    if not (problem and (last := problem.as_matmul()) and last.n <= conv_pair.WIDEST):
        return None
    source, between = _matmul.leading_into(last.a, group, earlier, schedule) or (None, None)
    if not (source and between and (first := _channels_last(source)) and _can_lead(first)):
        return None
    pair = conv_pair.ConvPair.of(first, between, last)
    return Proposal([source, group], pair, group.epilogue.regions, [conv_pair], needs_timing=True)


def _channels_last(group: FusionGroup) -> conv.Problem | None:
    """The group's problem, if that is a plain convolution of 16 bits, with its channels last."""
    if not (problem := _conv.single(group)):
        return None
    is_plain = not problem.mirrored and problem.leap == 0
    return problem if is_plain and problem.channels_last and problem.dtype in HALVES else None


def _can_lead(first: conv.Problem) -> bool:
    is_dense_or_depthwise = first.groups == 1 or (first.depthwise and first.n == 1)
    return is_dense_or_depthwise and 1 < first.taps <= _MOST_TAPS and first.x.size[1] % conv_pair.VECTOR == 0
