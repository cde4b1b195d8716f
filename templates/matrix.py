"""A batch of matrices in memory, and whether TMA can address it."""

import dataclasses
from collections.abc import Sequence

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.common import TensorArg
from torch._inductor.codegen.triton_utils import is_unaligned_buffer
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext._compat import hint

from .strategy import Refusal

#: An element's coordinates. Every template has variables of these names where it stores.
BATCH, ROWS, COLS = COORDINATES = sympy.symbols("batch rows cols", integer=True, nonnegative=True)

TMA_ALIGNMENT = 16  # bytes


def is_multiple(size: sympy.Expr, factor: sympy.Expr) -> bool:
    return size == 0 or V.graph.sizevars.statically_known_multiple_of(size, factor)


def within(index: sympy.Expr, variables: Sequence[sympy.Symbol], sizes: Sequence[sympy.Expr]) -> sympy.Expr:
    """`index`, simplified by the knowledge that each variable counts from 0 to below its size."""
    sizevars, ranges = V.graph.sizevars, dict(zip(variables, sizes, strict=True))

    def stays_below(value: sympy.Expr, limit: sympy.Expr) -> bool:
        terms = sympy.expand(value).as_coefficients_dict()
        rising = all(term in (1, *ranges) and factor >= 0 for term, factor in terms.items())
        return rising and sizevars.statically_known_lt(
            value.subs({v: n - 1 for v, n in ranges.items()}), limit
        )

    # Inductor bounds single variables only. Views of views leave sums of them under a division.
    index = sizevars.simplify_with_ranges(sympy.sympify(index), ranges)
    index = index.replace(
        FloorDiv, lambda x, step: sympy.S.Zero if stays_below(x, step) else FloorDiv(x, step)
    )
    return index.replace(
        ModularIndexing,
        lambda x, step, n: FloorDiv(x, step) if stays_below(x, step * n) else ModularIndexing(x, step, n),
    )


def simplify(index: sympy.Expr, size: Sequence[sympy.Expr]) -> sympy.Expr:
    return within(index, COORDINATES, size)


@dataclasses.dataclass(frozen=True)
class Matrix:
    buffer: str
    dtype: torch.dtype
    offset: sympy.Expr
    size: tuple[sympy.Expr, ...]
    """(batch, rows, cols)"""
    stride: tuple[sympy.Expr, ...]
    """0 wherever the size is 1."""

    @staticmethod
    def of(node: ir.IRNode, broadcast_to: Sequence[sympy.Expr] | None = None) -> "Matrix":
        layout, sizevars = node.get_layout(), V.graph.sizevars

        def padded(values: Sequence[sympy.Expr], filler: int) -> tuple[sympy.Expr, ...]:
            return tuple(
                sizevars.simplify(sympy.sympify(v)) for v in [*[filler] * (3 - len(values)), *values]
            )

        size, stride = padded(layout.size, 1), padded(layout.stride, 0)
        offset = sympy.sympify(layout.offset)
        if free_unbacked_symbols([*size, *stride, offset]):
            raise Refusal("a size depends on the data, so there is nothing to tune for")
        if not all(sizevars.guard_or_false(sympy.Gt(extent, 0)) for extent in size):
            raise Refusal("the problem is empty")
        stride = tuple(
            sympy.S.Zero if extent == 1 else step for extent, step in zip(size, stride, strict=True)
        )
        size = size if broadcast_to is None else padded(broadcast_to, 1)
        return Matrix(node.get_name(), node.get_dtype(), offset, size, stride)

    @property
    def index(self) -> sympy.Expr:
        return self.offset + sum(step * at for step, at in zip(self.stride, COORDINATES, strict=True))

    @property
    def batched(self) -> bool:
        return self.stride[0] != 0

    @property
    def column_major(self) -> bool:
        return self.stride[1] == 1 and self.stride[2] != 1

    @property
    def bytes(self) -> int:
        """Of the distinct elements, at the sizes being compiled for."""
        extents = [extent for extent, step in zip(self.size, self.stride, strict=True) if step != 0]
        return hint(sympy.prod(extents)) * self.dtype.itemsize

    @property
    def tma_size(self) -> list[sympy.Expr]:
        return self._outermost_first(self.size)

    @property
    def tma_stride(self) -> list[sympy.Expr]:
        # A dimension of size 1 is never stepped along, but its stride must still be a valid one.
        *outer, _ = self._outermost_first(self.stride)
        return [step or sympy.Integer(TMA_ALIGNMENT) for step in outer] + [sympy.S.One]

    def _outermost_first(self, values: Sequence[sympy.Expr]) -> list[sympy.Expr]:
        batch, rows, cols = values
        return [batch] * self.batched + ([cols, rows] if self.column_major else [rows, cols])

    def why_not_tma(self) -> str | None:
        sizevars, per_unit = V.graph.sizevars, TMA_ALIGNMENT // self.dtype.itemsize
        *outer, inner = self._outermost_first(self.stride)
        if inner != 1:
            return "neither its rows nor its columns are contiguous"
        if outer[-1] == 0 and self.tma_size[-2] != 1:
            return "it is broadcast"
        if not all(is_multiple(step, per_unit) for step in outer):
            return f"its strides are not known to be multiples of {TMA_ALIGNMENT} bytes"
        memory = V.graph.scheduler.mutation_real_name.get(self.buffer, self.buffer)
        if not is_multiple(self.offset, per_unit) or is_unaligned_buffer(TensorArg("", memory, self.dtype)):
            return f"its start is not known to be aligned to {TMA_ALIGNMENT} bytes"
        # Coordinates are 32 bits wide, and those of the last tile run past the end.
        if not all(sizevars.guard_or_false(sympy.Lt(extent, 2**31 - 1024)) for extent in self.size):
            return "a size needs more than 31 bits"
        return None
