"""Depthwise, one tap at a time. Takes any rank, layout, dilation and channel multiplier."""

from inductor_ext._failure import Unsupported
from inductor_ext._sizes import hint
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.tensor import ceil_div

from ..base import Config
from ..heuristics import cost
from ..heuristics.column_reduction import with_more_tiles
from ..heuristics.tile import Tile
from ..matmul.gemm import GemmProblem
from .problem import Problem

NAME = "depthwise"

_UNROLLED = 16  # taps
_ACROSS_CHANNELS = ((32, 64), (64, 32), (128, 16))
_ALONG_PIXELS = ((1024, 1), (512, 1), (256, 2), (128, 4), (64, 16), (32, 16))


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    if not problem.depthwise:
        raise Unsupported("needs one input channel in each of several groups")
    return [
        config(problem, epilogue, tile, "conv/depthwise.py.jinja", problem.taps)
        for tile in tiles_for(problem)
    ]


def tiles_for(problem: Problem) -> list[Tile]:
    return [
        Tile(rows, cols, 1) for rows, cols in (_ACROSS_CHANNELS if problem.channels_last else _ALONG_PIXELS)
    ]


def config(problem: GemmProblem, epilogue: Epilogue, tile: Tile, template: str, taps: int) -> Config:
    """The config for one tile, whose columns run through all groups."""
    batches, pixels, *_ = problem.size
    across = ceil_div(problem.output.size[2], tile.n)
    programs = batches * ceil_div(pixels, tile.m) * across
    gpu = problem.arch
    per_element = taps / gpu.depthwise.tap_rate + epilogue.instructions / gpu.lanes
    busy = -(-hint(programs) // problem.device.sms) * tile.m * tile.n * per_element
    found = Config(
        name=f"{NAME} {tile.m}x{tile.n}",
        template=template,
        constants=tile.constants,
        warps=4,
        stages=1,
        programs=programs,
        cycles=gpu.launch + cost.smooth_max(busy, cost.traffic(problem, epilogue.bytes_per_element)),
        options={"unrolled": taps <= _UNROLLED},
        problem=problem,
    )
    return with_more_tiles(found, epilogue, int(across), gpu, after_mma=False) if epilogue.sums else found
