"""The result is split into heads, or transposed, at columns that need not be the edges of tiles.

before:  qkv = x @ w; q = (qkv[:, :96] * scale).view(...).contiguous(); k = ...; v = ...
after:   one kernel, in which a tile serves every part that it overlaps
"""

import contextlib
from collections.abc import Sequence

from inductor_ext._failure import Unsupported
from inductor_ext.problem.indexing import place
from inductor_ext.templates import matmul

from ..group import FusionGroup
from ..merge import Proposal
from ..schedule import Schedule
from . import _matmul

NAME = "split_heads"

_ALIGNMENT = 8  # columns, so that stores stay 16 bytes wide


def propose(group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule) -> Proposal | None:
    if not (problem := _matmul.single(group)):
        return None
    regions = {}
    for reader in schedule.pointwise_readers(problem.output.buffer):
        with contextlib.suppress(Unsupported):  # the fusion group has the reason on record
            if (region := place(reader.get_nodes(), problem.output, _ALIGNMENT)).masked:
                regions[reader] = region
    if not regions:
        return None
    return Proposal(
        [group], problem, [*group.epilogue.regions, *regions.values()], matmul.WIDENED, after=[*regions]
    )
