"""A network's first convolution, and the max pool after it.

before:  y = act(conv(x, w)); max_pool2d(y, 3, stride=2)
after:   one kernel, in which `y` never reaches memory
"""

import dataclasses
from collections.abc import Sequence

from torch._inductor.virtualized import V, ops

from inductor_ext.problem.dtypes import HALVES
from inductor_ext.problem.epilogue import Access
from inductor_ext.problem.indexing import EpilogueRegion
from inductor_ext.problem.loop_body import PlacedNode
from inductor_ext.problem.pool import MAX_POOL
from inductor_ext.problem.tensor import Tensor
from inductor_ext.templates import conv
from inductor_ext.templates.conv import pooled

from ..group import FusionGroup
from ..merge import Proposal
from ..schedule import Schedule

NAME = "stem_pool"


@dataclasses.dataclass(frozen=True)
class _HandedOn(PlacedNode):
    """Runs in place of the pool. The template takes the value of this store, and stores the maxima itself."""

    source: Access

    def run(self) -> None:
        ops.store(
            self.node.node.get_name(), self.source.index, ops.load(self.source.buffer, self.source.index)
        )


def propose(group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule) -> Proposal | None:
    problem, epilogue = group.problem, group.epilogue
    if type(problem) is not conv.Problem or group.members or group.producer or not epilogue.elementwise:
        return None
    if len(epilogue.stores) != 1 or not pooled.suits(problem):
        return None
    (store,) = epilogue.stores
    for reader in schedule.pointwise_readers(store.buffer):
        node, *others = reader.get_nodes()
        pool = node.node.annotations.get(MAX_POOL)
        if others or not pool or store.buffer not in schedule.unneeded([*group.kernels, reader]):
            continue
        result = Tensor.of(node.node)
        if pool.source == store.buffer and _is_the_image(store, problem) and _takes_vectors(result):
            region = EpilogueRegion((_HandedOn(node, (), store),), 0, problem.output.size)
            merged, regions = pooled.Pooled.of_pool(problem, pool, result), [*epilogue.regions, region]
            return Proposal([group], merged, regions, [pooled], after=[reader], needs_timing=True)
    return None


def _is_the_image(store: Access, problem: conv.Problem) -> bool:
    """Whether the stored tensor has the pixels and the channels of the result, and not a view's."""
    stored, matrix = Tensor.of(V.graph.get_buffer(store.buffer)), store.as_tma_matrix()
    size = problem.x.size[0], problem.n, *(axis.outputs for axis in problem.axes)
    return (
        matrix is not None
        and stored.size == size
        and (stored.merged_stride([0, 2, 3]), stored.stride[1]) == matrix.stride[1:]
    )


def _takes_vectors(result: Tensor) -> bool:
    return result.dtype in HALVES and result.stride[1] == 1
