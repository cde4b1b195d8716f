"""Sums down the columns of a result, such as a bias's gradient or a batch norm's statistics.

Stock splits such a sum: a first stage leaves a partial result for each run of rows in a slot, and a second
adds up the slots. Only the total counts, so our kernels share the rows among the slots as suits them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import sympy
from torch._inductor.scheduler import SchedulerNode

from .dtypes import HALVES
from .matrix import BATCH, COLS, ROWS, Matrix

# Inductor takes any name that starts with an s for a size.
SLOT = sympy.Symbol("nth_slot", integer=True, nonnegative=True)

#: The widths, best first, of the blocks of a row that a tile can reduce by itself.
BLOCK_WIDTHS = (128, 64)

#: A key of a buffer's `annotations`. The buffer holds partial sums over each image of the tensor that it
#: reads, by image, slot and channel. Its readers need only the total of an image's slots.
IMAGE_SUMS = "inductor_ext_image_sums"

#: Another such key, whose value is an `ImageMoments`. The buffer holds its means.
IMAGE_MOMENTS = "inductor_ext_image_moments"

# Stock masks the rows of a first stage unless they fill the slots evenly.
_MASKING = {"index_expr", "constant", "lt", "masked"}
_PLAIN_SUM = {"load", "to_dtype", "reduction", "store_reduction", "output", *_MASKING}


@dataclasses.dataclass(frozen=True)
class ColumnSum:
    buffers: tuple[str, ...]
    """Where the partial results go: one buffer for a sum; for a variance the means, the squares and the
    counts.
    """
    indices: tuple[sympy.Expr, ...]
    """The index into each buffer, by slot and column."""
    slots: int
    images: sympy.Expr = sympy.S.One
    """If not 1, each of so many images has slots of its own. In `indices`, ROWS then numbers the image."""

    def by_row(self, result: Matrix) -> sympy.Expr:
        """The index for a sum whose columns are the rows of `result`."""
        return self.indices[0].subs(COLS, ROWS if result.size[0] == 1 else BATCH * result.size[1] + ROWS)


@dataclasses.dataclass(frozen=True)
class ImageMoments:
    """Partial means and variances of each channel of one image. Readers weigh the slots by their counts."""

    size: tuple[sympy.Expr, ...]
    """The image's channels, height and width."""
    load: Callable[[Sequence[sympy.Expr]], Any]
    """Inductor's code for an element of the image, by (0, channel, y, x)."""
    target: ColumnSum


def fewest_slots(sums: Sequence[ColumnSum]) -> int:
    return min(column_sum.slots for column_sum in sums)


def sums_16_bit_values(node: SchedulerNode, product: Matrix) -> bool:
    """Whether the node sums the 16-bit product itself. Values computed from that stay in float32."""
    reads = {read.name for read in node.read_writes.reads}
    return product.dtype in HALVES and reads == {product.buffer} and node._body.op_counts.keys() <= _PLAIN_SUM
