"""Grids and estimates for kernels that also sum down the columns of their result."""

import dataclasses
import math

import sympy

from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.partial_sums import fewest_slots

from ..base import Config
from .arch import Arch

_VECTOR = 8  # columns that a thread holds side by side


def rows_kept(epilogue: Epilogue, rows: int, cols: int, warps: int, after_mma: bool) -> int:
    """How many rows of a tile keep sums of their own until the end: those that the threads cover at once.

    Plain Triton leaves a product in the MMA's layout unless the code loads a tile too. There each warp has
    other rows, so the sums of a whole tile are taken at once.
    """
    if after_mma and not epilogue.tile_loads:
        return 1
    return min(rows, 32 * warps * min(_VECTOR, cols) // cols)


def with_more_tiles(config: Config, epilogue: Epilogue, across: int, gpu: Arch, after_mma: bool) -> Config:
    """Makes a config's programs take several tiles, so that there is a slot for each program."""
    down, (rows, cols) = int(config.programs) // across, (config.constants[f"BLOCK_{axis}"] for axis in "MN")
    slots = math.ceil(down / math.ceil(down / fewest_slots(epilogue.sums)))
    kept = rows_kept(epilogue, rows, cols, config.warps, after_mma)
    return dataclasses.replace(
        config,
        constants={**config.constants, "ACROSS": across, "TILES": int(config.programs), "KEPT": kept},
        programs=sympy.Integer(across * slots),
        cycles=config.cycles * (gpu.sums_across_warps if kept == 1 else 1),
        slots=slots,
    )
