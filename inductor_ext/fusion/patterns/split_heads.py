"""The result is split into heads, or transposed, at columns that need not be the edges of tiles.

before:  qkv = x @ w; q = (qkv[:, :96] * scale).view(...).contiguous(); k = ...; v = ...
after:   one kernel, in which a tile serves every part that it overlaps
"""

import contextlib
from collections.abc import Sequence

from inductor_ext._failure import Refusal
from inductor_ext.problem.indexing import place
from inductor_ext.templates import matmul

from ..group import Site
from ..merge import Merger
from ..schedule import Schedule
from . import _matmul

NAME = "heads"

_ALIGNMENT = 8  # columns, so that stores stay 16 bytes wide


def propose(site: Site, earlier: Sequence[Site], schedule: Schedule) -> Merger | None:
    if not (problem := _matmul.single(site)):
        return None
    parts = {}
    for reader in schedule.pointwise_readers(problem.output.buffer):
        with contextlib.suppress(Refusal):  # the site has the reason on record
            if (part := place(reader.get_nodes(), problem.output, _ALIGNMENT)).masked:
                parts[reader] = part
    if not parts:
        return None
    return Merger([site], problem, [*site.epilogue.parts, *parts.values()], matmul.WIDENED, after=[*parts])
