"""A weight gradient through matmul's pointer templates. The result is small, so programs share the pixels."""

import dataclasses

from inductor_ext._failure import Unsupported
from inductor_ext.problem.epilogue import Epilogue

from ..base import Config
from ..heuristics.tile import Tile
from ..matmul import tensor_core, tiled
from .weight_gradient import WeightGradient

NAME = "wgrad"

# (tile for 16-bit operands, warps, stages at most, share of the peak rate)
_TILES = (
    (Tile(128, 128, 64), 8, 4, 0.65),
    (Tile(128, 64, 64), 4, 4, 0.6),
    (Tile(64, 64, 64), 4, 4, 0.45),
    (Tile(64, 32, 128), 4, 4, 0.3),
    (Tile(32, 32, 128), 4, 4, 0.2),
)


def configs(problem: WeightGradient, epilogue: Epilogue) -> list[Config]:
    if problem.conv.depthwise:
        raise Unsupported("a depthwise convolution would leave its tiles almost empty")
    problem.require_static_pixels()
    if problem.on_tensor_cores:
        found = [c for split in (False, True) for c in tensor_core.configs(problem, epilogue, _TILES, split)]
    else:
        found = tiled.configs(problem, epilogue)
    return [dataclasses.replace(config, name=config.name_under(NAME)) for config in found]
