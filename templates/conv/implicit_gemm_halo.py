"""`implicit_gemm_tma` for few output channels, where loading the input again for each tap takes the time.

A tile is a few rows of the image, one below the other. A stage holds them with their halo, the rows above and
below that the filter reaches, and serves all the taps of one column of the filter.
"""

import dataclasses

from torch._inductor.runtime.runtime_utils import next_power_of_2

from inductor_ext._failure import Unsupported
from inductor_ext._sizes import hint
from inductor_ext.problem.epilogue import Epilogue

from ..base import Config
from ..heuristics.tile import Tile
from . import implicit_gemm_tma
from .boxes import in_boxes
from .problem import Problem

NAME = "implicit_gemm_halo"


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    implicit_gemm_tma.require(problem)
    if len(problem.axes) < 2 or (down := problem.axes[-2]).taps < 2 or max(down.stride, down.dilation) > 1:
        raise Unsupported("needs a filter of several rows, with no stride or dilation between them")
    width = max(next_power_of_2(hint(problem.n)), 16)
    if not (tiles := [tile for tile in problem.arch.pingpong.halo_tiles if tile[0][1] == width]):
        raise Unsupported("it has too many output channels to gain")
    found = []
    for shape, consumers, form, share in tiles:
        tile = dataclasses.replace(Tile(*shape).scaled_to(problem), taps=down.taps)
        if tile.k <= implicit_gemm_tma.depth_for(problem):
            boxed = in_boxes(problem, tile.k, halo=tile.m // 64)
            found += implicit_gemm_tma.configs_for(NAME, boxed, epilogue, [(tile, consumers, form, share)])
    return found
