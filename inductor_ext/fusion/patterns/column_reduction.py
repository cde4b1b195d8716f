"""Sums over all rows of the result: a bias's gradient, and the sums of a batch norm and of its gradient.

before:  y = conv(x, w); partial sums of y; their totals
after:   one kernel for the first two

The code before the sum is Inductor's own, and so is the kernel for the totals.
"""

import contextlib
from collections.abc import Sequence

from torch._inductor.scheduler import BaseSchedulerNode

from inductor_ext._failure import Refusal
from inductor_ext.problem.indexing import Part

from ..group import Site
from ..merge import Merger, require_in_step
from ..schedule import Schedule
from . import _split_reduction

NAME = "column sums"


def propose(site: Site, earlier: Sequence[Site], schedule: Schedule) -> Merger | None:
    output = site.problem.output
    if site.members or site.feeder or site.dynamic or output.size[0] != 1 or not site.epilogue.elementwise:
        return None
    readers = {reader for store in site.epilogue.stores for reader in schedule.free_readers(store.buffer)}
    parts, taken, refusal = [*site.epilogue.parts], list[BaseSchedulerNode](), None
    for reader in sorted(readers, key=schedule.position.__getitem__):
        reductions = [node for node in reader.get_nodes() if node.is_reduction()]
        if reductions and all(_split_reduction.starts_one(node, output) for node in reductions):
            try:
                parts.append(_part(site, reader, parts, [*site.kernels, *taken, reader], schedule))
                taken.append(reader)
            except Refusal as error:
                refusal = error
    if refusal and not taken:
        raise refusal
    return Merger([site], site.problem, parts, site.entry.strategies, after=taken) if taken else None


def _part(
    site: Site,
    reader: BaseSchedulerNode,
    parts: Sequence[Part],
    kernels: Sequence[BaseSchedulerNode],
    schedule: Schedule,
) -> Part:
    if not schedule.can_be_one(kernels):
        raise Refusal("it also needs something that is computed from the result")
    for part in _split_reduction.placements(reader.get_nodes(), site.problem.output):
        with contextlib.suppress(Refusal):
            require_in_step(site.problem, [*parts, part], kernels)
            return part
    raise Refusal("it does not sum the columns of the result")
