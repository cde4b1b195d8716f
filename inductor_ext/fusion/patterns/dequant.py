"""Weights of 8 bits, as torchao's weight-only quantisation leaves them, are widened inside the kernel.

before:  wide = weights.to(bfloat16); x @ wide
after:   one kernel, which reads half as many bytes as the product alone did
"""

import dataclasses
from collections.abc import Sequence

import torch

from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.indexing import place
from inductor_ext.problem.loop_body import Trace
from inductor_ext.templates import matmul

from ..group import FusionGroup
from ..merge import Proposal
from ..schedule import Schedule
from . import _matmul

NAME = "dequant"

_MOST_ROWS = 512  # with more, converting once is cheaper than converting for each row of tiles


def propose(group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule) -> Proposal | None:
    problem = _matmul.single(group)
    if not problem or problem.dtype.itemsize != 2 or problem.hints[1] > _MOST_ROWS:
        return None
    producer = schedule.private_producer(problem.b.buffer, group.node)
    if (
        not producer
        or len(producer.get_nodes()) > 1
        or "to_dtype" not in producer.get_nodes()[0]._body.op_counts
    ):
        return None
    region = place(producer.get_nodes(), problem.b)
    if region.size != problem.b.size or Trace.of(region.nodes).ops != ["load", "to_dtype", "store"]:
        return None
    narrow = Epilogue.of(problem.b, [region], unneeded=[]).loads[0].as_matrix()
    if not narrow or narrow.dtype not in (torch.int8, torch.uint8):
        return None
    narrowed = dataclasses.replace(problem, b=narrow)
    return Proposal([group], narrowed, group.epilogue.regions, matmul.WIDENED, before=[producer])
