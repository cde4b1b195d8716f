"""The mean over each image of a convolution's result, as in squeeze-and-excite.

before:  y = act(conv(x, w)); partial sums of each image of y; their totals
after:   one kernel for the first two, which does not read y again

The partial sums are those of the `pooling` region. Only `depthwise_nhwc` keeps several images apart: each of
its threads stays in one. For a single image they are plain sums down the columns.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V, ops

from inductor_ext.problem.epilogue import Access
from inductor_ext.problem.indexing import EpilogueRegion
from inductor_ext.problem.loop_body import PlacedNode
from inductor_ext.problem.matrix import COLS, ROWS
from inductor_ext.problem.partial_sums import IMAGE_SUMS, SLOT, ColumnSum
from inductor_ext.problem.tensor import Tensor, equal
from inductor_ext.templates import conv
from inductor_ext.templates.conv import depthwise_nhwc

from ..group import FusionGroup
from ..merge import Proposal
from ..schedule import Schedule
from . import _conv

NAME = "image_mean"


@dataclasses.dataclass(frozen=True)
class _Addend(PlacedNode):
    """Runs in place of the node, whose code adds up pixels that lie far apart. Adds the element at hand."""

    source: Access
    target: ColumnSum

    def run(self) -> None:
        value = ops.load(self.source.buffer, self.source.index)
        total = ops.reduction(torch.float32, torch.float32, "sum", value)
        ops.store_reduction(self.target.buffers[0], self.target.indices[0], total)


def propose(group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule) -> Proposal | None:
    if not (problem := _conv.single(group)):
        return None
    is_one_image = problem.x.size[0] == 1
    if not problem.channels_last or not (is_one_image or problem.depthwise):
        return None
    for store in group.epilogue.stores:
        for reader in filter(_sums_images, schedule.free_readers(store.buffer)):
            if _holds_the_images(store, problem):
                target = _column_sum(Tensor.of(reader.node))
                addend = _Addend(reader, (), store, target)
                region = EpilogueRegion((addend,), 0, problem.output.size, sums=(target,))
                strategies = group.pending_op.strategies if is_one_image else (depthwise_nhwc,)
                regions = [*group.epilogue.regions, region]
                return Proposal([group], problem, regions, strategies, after=[reader], needs_timing=True)
    return None


def _sums_images(kernel: BaseSchedulerNode) -> bool:
    """Whether it does nothing else. Where one slot holds a whole image, stock has fused the division in."""
    return len(kernel.get_nodes()) == 1 and IMAGE_SUMS in kernel.node.annotations


def _holds_the_images(store: Access, problem: conv.Problem) -> bool:
    """Whether the stored tensor has the images and the channels of the result, and not a view's."""
    stored, matrix = Tensor.of(V.graph.get_buffer(store.buffer)), store.as_matrix()
    return (
        matrix is not None
        and len(stored.size) == 4
        and equal(stored.size[0], problem.x.size[0])
        and stored.size[1] == matrix.size[2]
        and (stored.merged_stride([0, 2, 3]), stored.stride[1]) == matrix.stride[1:]
    )


def _column_sum(sums: Tensor) -> ColumnSum:
    (images, slots, _), (between, down, across) = sums.size, sums.stride
    index = SLOT * down + COLS * across + (0 if images == 1 else ROWS * between)
    return ColumnSum((sums.buffer,), (index,), int(slots), images)
