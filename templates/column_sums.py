"""Sums down the columns of a result, such as a bias's gradient or a batch norm's statistics.

Stock splits such a sum: a first stage leaves a partial result for each run of rows in a slot, and a second
adds up the slots. Only the total counts, so our kernels share the rows among the slots as suits them.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import sympy
from torch._inductor.scheduler import SchedulerNode

from .matrix import BATCH, COLS, ROWS, Matrix
from .parts.maths import HALVES
from .strategy import Config

if TYPE_CHECKING:
    from .epilogue import Epilogue

# Inductor takes any name that starts with an s for a size.
SLOT = sympy.Symbol("nth_slot", integer=True, nonnegative=True)

ACROSS_WARPS = 1.2  # times the estimate, if each tile's sums pass between warps
_VECTOR = 8  # columns that a thread holds side by side
# Stock masks the rows of a first stage unless they fill the slots evenly.
_MASKING = {"index_expr", "constant", "lt", "masked"}
_PLAIN_SUM = {"load", "to_dtype", "reduction", "store_reduction", "output", *_MASKING}


@dataclasses.dataclass(frozen=True)
class ColumnSum:
    buffers: tuple[str, ...]
    """One for a sum. For a variance: the means, the squares about them and the counts."""
    indices: tuple[sympy.Expr, ...]
    """Into each, by slot and column."""
    slots: int

    def by_row(self, result: Matrix) -> sympy.Expr:
        """The index of a sum whose columns are the rows of this result."""
        return self.indices[0].subs(COLS, ROWS if result.size[0] == 1 else BATCH * result.size[1] + ROWS)


def fewest_slots(sums: Sequence[ColumnSum]) -> int:
    return min(column_sum.slots for column_sum in sums)


def sums_16_bit_values(node: SchedulerNode, product: Matrix) -> bool:
    """Only the product is rounded. What is computed from it stays in float32, whatever its dtype."""
    reads = {read.name for read in node.read_writes.reads}
    return product.dtype in HALVES and reads == {product.buffer} and node._body.op_counts.keys() <= _PLAIN_SUM


def rows_kept(epilogue: "Epilogue", rows: int, cols: int, warps: int, after_mma: bool) -> int:
    """How many rows of a tile keep sums of their own until the end: those that the threads cover at once.

    Plain Triton leaves a product in the MMA's layout unless the code loads a tile too. There each warp has
    other rows, so the sums of a whole tile are taken at once.
    """
    if after_mma and not epilogue.tile_loads:
        return 1
    return min(rows, 32 * warps * min(_VECTOR, cols) // cols)


def with_more_tiles(config: Config, epilogue: "Epilogue", across: int, after_mma: bool) -> Config:
    """A config of one tile to a program, with no more programs to a block of columns than there are slots."""
    down, (rows, cols) = int(config.programs) // across, (config.constants[f"BLOCK_{axis}"] for axis in "MN")
    slots = math.ceil(down / math.ceil(down / fewest_slots(epilogue.sums)))
    kept = rows_kept(epilogue, rows, cols, config.warps, after_mma)
    return dataclasses.replace(
        config,
        constants={**config.constants, "ACROSS": across, "TILES": int(config.programs), "KEPT": kept},
        programs=sympy.Integer(across * slots),
        cycles=config.cycles * (ACROSS_WARPS if kept == 1 else 1),
        slots=slots,
    )
