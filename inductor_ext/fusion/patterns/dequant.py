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

from ..group import Site
from ..merge import Merger
from ..schedule import Schedule
from . import _matmul

NAME = "narrow weights"

_MOST_ROWS = 512  # with more, converting once is cheaper than converting for each row of tiles


def propose(site: Site, earlier: Sequence[Site], schedule: Schedule) -> Merger | None:
    problem = _matmul.single(site)
    if not problem or problem.dtype.itemsize != 2 or problem.hints[1] > _MOST_ROWS:
        return None
    feeder = schedule.private_feeder(problem.b.buffer, site.node)
    if not feeder or len(feeder.get_nodes()) > 1 or "to_dtype" not in feeder.get_nodes()[0]._body.op_counts:
        return None
    part = place(feeder.get_nodes(), problem.b)
    if part.size != problem.b.size or Trace.of(part.steps).ops != ["load", "to_dtype", "store"]:
        return None
    narrow = Epilogue.of(problem.b, [part], unneeded=[]).loads[0].as_matrix()
    if not narrow or narrow.dtype not in (torch.int8, torch.uint8):
        return None
    narrowed = dataclasses.replace(problem, b=narrow)
    return Merger([site], narrowed, site.epilogue.parts, matmul.WIDENED, before=[feeder])
