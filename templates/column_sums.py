"""Sums down the columns of a result, such as a bias's gradient or a batch norm's statistics.

Stock splits such a sum: a first stage leaves a partial result for each run of rows in a slot, and a second
adds up the slots. Only the total counts, so our kernels share the rows among the slots as suits them.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import sympy

from .strategy import Config

if TYPE_CHECKING:
    from .epilogue import Epilogue

# Inductor takes any name that starts with an s for a size.
SLOT = sympy.Symbol("nth_slot", integer=True, nonnegative=True)

_VECTOR = 8  # columns that a thread holds side by side


@dataclasses.dataclass(frozen=True)
class ColumnSum:
    buffers: tuple[str, ...]
    """One for a sum. For a variance: the means, the squares about them and the counts."""
    indices: tuple[sympy.Expr, ...]
    """Into each, by slot and column."""
    slots: int


def fewest_slots(sums: Sequence[ColumnSum]) -> int:
    return min(column_sum.slots for column_sum in sums)


def with_more_tiles(config: Config, epilogue: "Epilogue", across: int) -> Config:
    """A config of one tile to a program, with no more programs to a block of columns than there are slots."""
    down, (rows, cols) = int(config.programs) // across, (config.constants[f"BLOCK_{axis}"] for axis in "MN")
    slots = math.ceil(down / math.ceil(down / fewest_slots(epilogue.sums)))
    kept = min(rows, 32 * config.warps * min(_VECTOR, cols) // cols)
    constants = {**config.constants, "ACROSS": across, "TILES": int(config.programs), "KEPT": kept}
    return dataclasses.replace(
        config, constants=constants, programs=sympy.Integer(across * slots), slots=slots
    )
