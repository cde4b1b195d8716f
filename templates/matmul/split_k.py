"""`tensor_core` with several programs to a tile, for a small result and a long K."""

import dataclasses

from inductor_ext._failure import Unsupported
from inductor_ext.problem.epilogue import Epilogue

from ..base import Config
from ..heuristics.tile import Tile
from . import tensor_core
from .problem import Problem

NAME = "split_k"

_SHORTEST_K = 1024

# (tile for 16-bit operands, warps, stages at most, share of the peak rate)
_TILES = (
    (Tile(128, 128, 64), 8, 4, 0.75),
    (Tile(128, 64, 64), 4, 5, 0.65),
    (Tile(64, 64, 128), 4, 4, 0.5),
    (Tile(64, 32, 128), 4, 5, 0.35),
    (Tile(32, 32, 128), 4, 5, 0.2),
    (Tile(16, 64, 128), 4, 5, 0.2),
)


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    problem.require_split_k()
    if not problem.k.is_number or problem.k < _SHORTEST_K:
        raise Unsupported(f"needs a static K of {_SHORTEST_K} or more")
    if problem.second or problem.offsets or not problem.dtype.is_floating_point:
        raise Unsupported("needs one product, of floating-point operands")
    if not (found := tensor_core.configs(problem, epilogue, _TILES, split=True)):
        raise Unsupported("the tiles fill the GPU as they are")
    return [
        dataclasses.replace(config, name=f"{NAME} {config.name.split()[1]} by {config.constants['SPLITS']}")
        for config in found
    ]
