"""A batch of matrices in memory, and whether TMA can address it."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from .tensor import TMA_ALIGNMENT, Tensor, is_multiple

#: An element's coordinates. Every template has variables of these names where it stores.
BATCH, ROWS, COLS = COORDINATES = sympy.symbols("batch rows cols", integer=True, nonnegative=True)


def within(index: sympy.Expr, variables: Sequence[sympy.Symbol], sizes: Sequence[sympy.Expr]) -> sympy.Expr:
    """`index`, simplified by the knowledge that each variable counts from 0 to below its size."""
    index = sympy.sympify(index)
    is_static = index.free_symbols <= {*variables} and all(sympy.sympify(size).is_Number for size in sizes)
    return (_within_static if is_static else _within)(index, tuple(variables), tuple(sizes))


def _within(index: sympy.Expr, variables: Sequence[sympy.Symbol], sizes: Sequence[sympy.Expr]) -> sympy.Expr:
    sizevars, ranges = V.graph.sizevars, dict(zip(variables, sizes, strict=True))

    def stays_below(value: sympy.Expr, limit: sympy.Expr) -> bool:
        terms = sympy.expand(value).as_coefficients_dict()
        rising = all(term in (1, *ranges) and factor >= 0 for term, factor in terms.items())
        return rising and sizevars.statically_known_lt(
            value.subs({v: n - 1 for v, n in ranges.items()}), limit
        )

    index = sizevars.simplify_with_ranges(index, ranges)
    # Inductor bounds single variables only. Views of views leave sums of them under a division.
    index = index.replace(
        FloorDiv, lambda x, step: sympy.S.Zero if stays_below(x, step) else FloorDiv(x, step)
    )
    index = index.replace(
        ModularIndexing,
        lambda x, step, n: FloorDiv(x, step) if stays_below(x, step * n) else ModularIndexing(x, step, n),
    )
    return _rejoined(index, variables)


# With static sizes the result depends on no graph, and a model's layers ask for the same ones many times.
_within_static = functools.lru_cache(maxsize=4096)(_within)


def _rejoined(index: sympy.Expr, variables: Sequence[sympy.Symbol]) -> sympy.Expr:
    """`index` without its divisions, if they only take a number apart into digits that it adds up again.

    Inductor does not see that where a dynamic radix is a sum, as the side of a strided convolution is.
    """
    digits = [digit for digit in index.atoms(ModularIndexing) if digit.has(*variables)]
    if all(digit.args[2].is_number for digit in digits):
        return index
    unknowns: dict[tuple[sympy.Expr, sympy.Expr], sympy.Dummy] = {}

    def quotient(x: sympy.Expr, step: sympy.Expr) -> sympy.Expr:
        return x if step == 1 else unknowns.setdefault((x, sympy.expand(step)), sympy.Dummy())

    parts = {it: quotient(*it.args) for it in index.atoms(FloorDiv) if it.has(*variables)}
    for digit in digits:
        x, step, n = digit.args
        parts[digit] = quotient(x, step) - n * quotient(x, step * n)
    joined = sympy.expand(index.xreplace(parts))
    return index if joined.has(*unknowns.values()) else joined


def simplify(index: sympy.Expr, size: Sequence[sympy.Expr]) -> sympy.Expr:
    return within(index, COORDINATES, size)


@dataclasses.dataclass(frozen=True)
class Matrix(Tensor):
    """A batch of matrices in memory. Its size is (batch, rows, cols)."""

    @staticmethod
    def of(node: ir.IRNode, broadcast_to: Sequence[sympy.Expr] | None = None) -> "Matrix":
        def padded(values: Sequence[sympy.Expr], filler: int) -> tuple[sympy.Expr, ...]:
            values = [*[filler] * (3 - len(values)), *values]
            return tuple(V.graph.sizevars.simplify(sympy.sympify(value)) for value in values)

        tensor = Tensor.of(node)
        own = padded(tensor.size, 1)
        size = own if broadcast_to is None else padded(broadcast_to, 1)
        # An extent such as n // 4 may be 1 without being written so.
        stride = tuple(
            sympy.S.Zero if extent != wanted and V.graph.sizevars.is_size_one_or_false(extent) else step
            for extent, wanted, step in zip(own, size, padded(tensor.stride, 0), strict=True)
        )
        return Matrix(tensor.buffer, tensor.dtype, tensor.offset, size, stride)

    @property
    def index(self) -> sympy.Expr:
        return self.offset + sum(step * at for step, at in zip(self.stride, COORDINATES, strict=True))

    @property
    def has_thin_pieces(self) -> bool:
        """Whether a tile may hold columns of several `pieces`."""
        return False

    @property
    def pieces(self) -> list[tuple[int, "Matrix"]]:
        """The matrices in memory that it consists of, each with its first column."""
        return [(0, self)]

    def columns(self, start: sympy.Expr, count: sympy.Expr, step: int = 1) -> "Matrix":
        (batches, rows, _), (between, down, across) = self.size, self.stride
        offset, size, stride = (
            self.offset + start * across,
            (batches, rows, count),
            (between, down, across * step),
        )
        return Matrix(self.buffer, self.dtype, offset, size, stride)

    @property
    def transposed(self) -> "Matrix":
        size, stride = ((values[0], values[2], values[1]) for values in (self.size, self.stride))
        return Matrix(self.buffer, self.dtype, self.offset, size, stride)

    @property
    def batched(self) -> bool:
        return self.stride[0] != 0

    @property
    def column_major(self) -> bool:
        return self.stride[1] == 1 and self.stride[2] != 1

    @property
    def tma_size(self) -> list[sympy.Expr]:
        return self._outermost_first(self.size)

    @property
    def tma_stride(self) -> list[sympy.Expr]:
        # A dimension of size 1 is never stepped along, but its stride must still be a valid one.
        *outer, _ = self._outermost_first(self.stride)
        return [step or sympy.Integer(TMA_ALIGNMENT) for step in outer] + [sympy.S.One]

    def box(self, rows: str, cols: str, batch: str = "1") -> list[str]:
        """The shape or the corner of a block, in the order of the TMA descriptor."""
        return self._outermost_first((batch, rows, cols))

    def _outermost_first(self, values: Sequence[sympy.Expr]) -> list[sympy.Expr]:
        batch, rows, cols = values
        return [batch] * self.batched + ([cols, rows] if self.column_major else [rows, cols])

    def why_not_tma(self) -> str | None:
        *outer, inner = self._outermost_first(self.stride)
        if inner != 1:
            return "neither its rows nor its columns are contiguous"
        if outer[-1] == 0 and self.tma_size[-2] != 1:
            return "it is broadcast"
        return self.why_not_described(outer)


@dataclasses.dataclass(frozen=True)
class Joined(Matrix):
    """Matrices side by side, each in its own memory. Its buffer, offset and strides are the first's."""

    members: tuple[Matrix, ...]
    thin: bool = False

    @staticmethod
    def side_by_side(members: Sequence[Matrix], thin: bool = False) -> "Joined":
        first = members[0]
        size = (*first.size[:2], sum(member.size[2] for member in members))
        return Joined(first.buffer, first.dtype, first.offset, size, first.stride, tuple(members), thin)

    @property
    def has_thin_pieces(self) -> bool:
        return self.thin

    @property
    def pieces_are_aligned(self) -> bool:
        """Whether each piece, continued back to column 0, would start at a multiple of 16 bytes."""
        unit = 16 // self.dtype.itemsize
        return all(
            piece.starts_aligned(unit) and is_multiple(start * piece.stride[2], unit)
            for start, piece in self.pieces
        )

    @property
    def pieces(self) -> list[tuple[int, Matrix]]:
        starts = itertools.accumulate((int(member.size[2]) for member in self.members), initial=0)
        return list(zip(starts, self.members, strict=False))

    def why_not_tma(self) -> str | None:
        return next(filter(None, (member.why_not_tma() for member in self.members)), None)


def along_k(a: Any, b: Matrix) -> bool:
    """Whether neither operand of `a @ b` has to be transposed for an MMA. `a` may stand in for a matrix."""
    return not a.column_major and b.column_major
