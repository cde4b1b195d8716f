"""The first pass of a group norm over one large image, in the convolution before it.

before:  y = conv(x, w) + residual; partial means and variances of each channel of y; their totals
after:   one kernel for the first two, so that y is read once, to be normalised

The partial results are those of the `group_norm` region. Its own code for them subtracts another pixel, which
a tile does not have, so ours adds up the element at hand.
"""

import dataclasses
from collections.abc import Sequence

import sympy
import torch
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import ops
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext._failure import Unsupported
from inductor_ext.problem.indexing import EpilogueRegion, require_safe
from inductor_ext.problem.loop_body import PlacedNode, Trace
from inductor_ext.problem.matrix import COLS, ROWS
from inductor_ext.problem.partial_sums import IMAGE_MOMENTS, ImageMoments

from ..group import FusionGroup
from ..merge import Proposal
from ..schedule import Schedule
from . import _conv

NAME = "norm_moments"


@dataclasses.dataclass(frozen=True)
class _Addend(PlacedNode):
    """Runs in place of the node that stores the means, the squares or the counts."""

    moments: ImageMoments

    def run(self) -> None:
        width, target = self.moments.size[2], self.moments.target
        pixel = FloorDiv(ROWS, width), ModularIndexing(ROWS, 1, width)
        value = ops.to_dtype(self.moments.load([sympy.S.Zero, COLS, *pixel]), torch.float32)
        totals = ops.reduction(torch.float32, torch.float32, "welford_reduce", value)
        part = target.buffers.index(self.node.node.get_name())
        ops.store_reduction(target.buffers[part], target.indices[part], totals[part])


def propose(group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule) -> Proposal | None:
    if not (problem := _conv.single(group)):
        return None
    readers = (reader for store in group.epilogue.stores for reader in schedule.free_readers(store.buffer))
    for reader in readers:
        moments = [it.node.annotations.get(IMAGE_MOMENTS) for it in reader.get_nodes()]
        # The norm of a later layer may read the result too, as its residual.
        if any(moments) and schedule.can_be_one([*group.kernels, reader]):
            regions = [*group.epilogue.regions, _region(next(filter(None, moments)), reader, group, schedule)]
            strategies = group.pending_op.strategies
            return Proposal([group], problem, regions, strategies, after=[reader], needs_timing=True)
    return None


def _region(
    moments: ImageMoments, reader: BaseSchedulerNode, group: FusionGroup, schedule: Schedule
) -> EpilogueRegion:
    """Raises `Unsupported` unless it can stand for all of `reader`."""
    (channels, height, width), output, slots = moments.size, group.problem.output, moments.target.buffers
    if output.size != (1, height * width, channels):
        raise Unsupported("the norm is of another image than the result")
    if {*reader.get_buffer_names()} - {*schedule.unneeded([reader])} != {*slots}:
        raise Unsupported("stock has arranged the norm's kernels in another way")
    nodes = [node for node in reader.get_nodes() if node.node.get_name() in slots]
    addends = tuple(_Addend(node, (), moments) for node in nodes)
    if {name for name, _ in Trace.of(addends).loads} - {dep.name for dep in reader.read_writes.reads}:
        raise Unsupported("the norm's input is stored after its first kernel")
    require_safe(addends)
    return EpilogueRegion(addends, 0, output.size, sums=(moments.target,))
