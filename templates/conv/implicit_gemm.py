"""Matmul's pointer templates with the im2col reader. Takes any convolution, on any GPU."""

import dataclasses

import sympy

from inductor_ext._failure import Unsupported
from inductor_ext.problem.epilogue import Epilogue

from ..base import Config
from ..heuristics.tile import Tile
from ..matmul import tensor_core, tiled
from ..matmul.gemm import GemmProblem
from .im2col import Im2col
from .problem import Problem

NAME = "implicit_gemm"

# (tile for 16-bit operands, warps, stages at most, share of the peak rate)
_TILES = (
    (Tile(128, 128, 64), 8, 3, 0.75),
    (Tile(128, 128, 32), 8, 4, 0.7),
    (Tile(128, 64, 64), 4, 3, 0.65),
    (Tile(64, 128, 64), 4, 3, 0.65),
    (Tile(128, 64, 32), 4, 3, 0.55),
    (Tile(64, 64, 64), 4, 4, 0.5),
    (Tile(64, 64, 32), 4, 3, 0.45),
    (Tile(128, 32, 32), 4, 3, 0.35),
    (Tile(64, 32, 128), 4, 4, 0.35),
    (Tile(64, 16, 128), 4, 4, 0.2),
    (Tile(32, 32, 128), 4, 4, 0.2),
    (Tile(16, 16, 256), 2, 4, 0.1),
)
_SPLIT_TILES = (
    (Tile(64, 128, 64), 4, 4, 0.65),
    (Tile(64, 64, 64), 4, 5, 0.5),
    (Tile(64, 32, 128), 4, 4, 0.35),
)


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    if problem.depthwise:
        raise Unsupported("a depthwise convolution would leave its tiles almost empty")
    unfolded = Im2col.of(problem)
    product = problem.as_matmul() or unfolded
    found = whole_tiles(product, epilogue)
    # With dynamic sizes a larger call would split too, into a huge workspace.
    if product.on_tensor_cores and sympy.prod(product.size).is_number:
        found += tensor_core.configs(product, epilogue, _SPLIT_TILES, split=True)
    return [
        dataclasses.replace(
            config,
            name=config.name_under(NAME),
            problem=product,
            takes_prologue="SPLITS" not in config.constants,
            masks=unfolded.masks(config.constants["BLOCK_N"]),
        )
        for config in found
    ]


def whole_tiles(product: GemmProblem, epilogue: Epilogue, deepest: int = 512) -> list[Config]:
    """With blocks of K no deeper than that."""
    if not product.on_tensor_cores:
        return tiled.configs(product, epilogue)
    deepest = deepest * product.dtype.itemsize // 2  # as the tiles are given, for 16 bits
    tiles = [(Tile(t.m, t.n, min(t.k, deepest)), warps, stages, share) for t, warps, stages, share in _TILES]
    return tensor_core.configs(product, epilogue, tiles)
