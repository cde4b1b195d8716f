"""A transposed convolution with a stride. A tile holds pixels of one phase, and takes only its taps."""

import dataclasses
import math

from inductor_ext.problem.epilogue import Epilogue

from ..base import Config
from . import depthwise, implicit_gemm
from .transposed import StridedDgrad

NAME = "dgrad_strided"


def configs(problem: StridedDgrad, epilogue: Epilogue) -> list[Config]:
    conv, masks = problem.conv, {"rows": "row_exists"}
    if conv.depthwise:
        channels = dataclasses.replace(problem, groups=1)
        found = [
            depthwise.config(
                channels,
                epilogue,
                tile,
                "conv/dgrad_strided_depthwise.py.jinja",
                taps=int(problem.sum_length),
            )
            for tile in depthwise.tiles_for(conv)
        ]
    else:
        # A block of K holds channels of one tap.
        deepest = min((128, 64, 32, 16), key=lambda block: math.ceil(conv.channels / block) * (block + 8))
        found = implicit_gemm.whole_tiles(problem, epilogue, deepest)
    return [
        dataclasses.replace(
            config,
            name=config.name_under(NAME),
            masks=masks | ({} if conv.depthwise else problem.masks(config.constants["BLOCK_N"])),
        )
        for config in found
    ]
