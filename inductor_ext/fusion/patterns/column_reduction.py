"""Sums over all rows of the result: a bias's gradient, and the sums of a batch norm and of its gradient.

before:  y = conv(x, w); partial sums of y; their totals
after:   one kernel for the first two

The code before the sum is Inductor's own, and so is the kernel for the totals.
"""

import contextlib
from collections.abc import Sequence

from torch._inductor.scheduler import BaseSchedulerNode

from inductor_ext._failure import Unsupported
from inductor_ext.problem.indexing import EpilogueRegion

from ..group import FusionGroup
from ..merge import Proposal, require_in_step
from ..schedule import Schedule
from . import _split_reduction

NAME = "column_reduction"


def propose(group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule) -> Proposal | None:
    output = group.problem.output
    if group.members or group.producer or output.size[0] != 1 or not group.epilogue.elementwise:
        return None
    readers = {reader for store in group.epilogue.stores for reader in schedule.free_readers(store.buffer)}
    regions, taken, refusal = [*group.epilogue.regions], list[BaseSchedulerNode](), None
    for reader in sorted(readers, key=schedule.position.__getitem__):
        reductions = [node for node in reader.get_nodes() if node.is_reduction()]
        if reductions and all(_split_reduction.starts_one(node, output) for node in reductions):
            try:
                regions.append(_region(group, reader, regions, [*group.kernels, *taken, reader], schedule))
                taken.append(reader)
            except Unsupported as error:
                refusal = error
    if refusal and not taken:
        raise refusal
    return (
        Proposal([group], group.problem, regions, group.pending_op.strategies, after=taken) if taken else None
    )


def _region(
    group: FusionGroup,
    reader: BaseSchedulerNode,
    regions: Sequence[EpilogueRegion],
    kernels: Sequence[BaseSchedulerNode],
    schedule: Schedule,
) -> EpilogueRegion:
    if not schedule.can_be_one(kernels):
        raise Unsupported("it also needs something that is computed from the result")
    for region in _split_reduction.placements(reader.get_nodes(), group.problem.output):
        with contextlib.suppress(Unsupported):
            require_in_step(group.problem, [*regions, region], kernels)
            return region
    raise Unsupported("it does not sum the columns of the result")
