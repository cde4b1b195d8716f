"""Matmul's ping-pong template, with the TMA operand loader of a convolution."""

import dataclasses
import math

from inductor_ext._failure import Unsupported
from inductor_ext._sizes import hint
from inductor_ext.problem.epilogue import Epilogue

from ..base import Config
from ..heuristics.tile import Tile
from ..matmul import pingpong
from .boxes import TmaGemm, in_boxes
from .problem import Problem

NAME = "implicit_gemm_tma"


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    require(problem)
    return configs_for(NAME, in_boxes(problem, depth_for(problem)), epilogue)


def require(problem: Problem) -> None:
    if reason := pingpong.why_no_warp_groups(problem):
        raise Unsupported(reason)
    problem.require_tensor_cores((9, 0))


def configs_for(name: str, boxed: TmaGemm, epilogue: Epilogue, tiles: pingpong.Tiles = ()) -> list[Config]:
    """The configs under the name of a strategy, by default for all the tiles of a convolution."""
    pingpong.require_along_k(boxed.a, boxed.b)
    tiles = tiles or [
        (Tile(m, n, boxed.depth), consumers, form, share)
        for m, n, consumers, form, share in boxed.arch.pingpong.conv_tiles
    ]
    return [
        dataclasses.replace(
            config,
            name=f"{config.name_under(name)} by {'x'.join(map(str, boxed.sides))}",
            cycles=config.cycles * _overhang_penalty(boxed, config),
            problem=boxed,
            masks={"rows": "row_exists"},
        )
        for config in pingpong.configs_for(boxed, epilogue, tiles, direct=False)
    ]


def _overhang_penalty(boxed: TmaGemm, config: Config) -> float:
    """A factor on the estimate, if the tiles reach past the last filter. They were measured to be slower."""
    rows, width, filters = config.constants["BLOCK_M"], config.constants["BLOCK_N"], hint(boxed.n)
    absent = 0 if boxed.halo else -filters % width
    return 1 + absent / (filters + absent) * boxed.arch.pingpong.overhang / rows


def depth_for(problem: Problem) -> int:
    """The channels in a block of K: 128 bytes, or half that if a quarter of the work would be on zeros."""
    whole = 128 // problem.dtype.itemsize
    halves = math.ceil(2 * problem.channels / whole)
    return whole // 2 if halves in (1, 3) else whole
