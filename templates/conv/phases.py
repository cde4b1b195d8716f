"""A transposed convolution with a stride. A tile holds pixels of one phase, and takes only its taps."""

import dataclasses
import math

from ..epilogue import Epilogue
from ..matmul.cost import Tile
from ..strategy import Config
from . import direct, gather
from .transposed import Phased

NAME = "phases"


def configs(problem: Phased, epilogue: Epilogue) -> list[Config]:
    conv, masks = problem.conv, {"rows": "row_exists"}
    if conv.depthwise:
        channels = dataclasses.replace(problem, groups=1)
        tiles = [Tile(rows, cols, 1) for rows, cols in direct.tiles_for(conv)]
        found = [
            direct.config(channels, epilogue, tile, "conv/phases_direct.py.jinja", taps=int(problem.depth))
            for tile in tiles
        ]
    else:
        # A block of K holds channels of one tap.
        deepest = min((128, 64, 32, 16), key=lambda block: math.ceil(conv.channels / block) * (block + 8))
        found = gather.whole_tiles(problem, epilogue, deepest)
    return [
        dataclasses.replace(
            config,
            name=f"{NAME} {config.name.partition(' ')[2]}",
            masks=masks | ({} if conv.depthwise else problem.masks(config.constants["BLOCK_N"])),
        )
        for config in found
    ]
