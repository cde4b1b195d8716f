"""The pointwise code that runs on a template's result, and what it reads and writes."""

import dataclasses
import functools
from collections.abc import Sequence

import sympy
from torch._inductor.virtualized import V

from inductor_ext._sizes import hint

from .indexing import EpilogueRegion
from .loop_body import PlacedNode, Trace
from .matrix import COLS, COORDINATES, ROWS, Matrix, simplify
from .partial_sums import ColumnSum
from .tensor import TMA_ALIGNMENT, is_multiple

_FREE = frozenset({"constant", "to_dtype", "to_dtype_bitcast", "abs", "neg", "load", "store", "masked"})
# Library functions take many instructions. Anything not named here counts as one.
_INSTRUCTIONS = {
    **dict.fromkeys(("erf", "erfc", "tanh", "log", "log1p", "expm1", "sin", "cos", "pow", "lgamma"), 20),
    "inline_asm_elementwise": 2, "truediv": 6, "exp": 6, "sigmoid": 10, "sqrt": 6, "rand": 80, "randn": 120,
    "reduction": 2,
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Access:
    buffer: str
    index: sympy.Expr
    size: tuple[sympy.Expr, ...]
    """The size of the window in which it happens."""
    masked: bool = False
    """Whether the window may begin or end inside a tile."""
    indirect: bool = False
    """Whether the index depends on data."""

    @staticmethod
    def of(buffer: str, index: sympy.Expr, region: EpilogueRegion) -> "Access":
        index = simplify(index, region.size)
        indirect = region.indirect and bool(index.free_symbols - {*COORDINATES})
        return Access(buffer, index, region.size, region.masked, indirect)

    @property
    def itemsize(self) -> int:
        return V.graph.get_dtype(self.buffer).itemsize

    @property
    def scatters(self) -> bool:
        """Whether neighbouring columns lie apart in memory."""
        first, second = (self.index.subs({**dict.fromkeys(COORDINATES, 0), COLS: col}) for col in (0, 1))
        return second - first not in (-1, 0, 1)

    def as_matrix(self) -> Matrix | None:
        dtype, index = V.graph.get_dtype(self.buffer), sympy.expand(self.index)
        offset = index.subs(dict.fromkeys(COORDINATES, 0))
        matrix = Matrix(self.buffer, dtype, offset, self.size, tuple(map(index.coeff, COORDINATES)))
        affine = not self.indirect and not any(step.has(*COORDINATES) for step in matrix.stride)
        return matrix if affine and sympy.expand(matrix.index - index) == 0 else None

    def as_tma_matrix(self) -> Matrix | None:
        """The accessed matrix, if it is row-major and TMA can write it."""
        usable = (
            (matrix := self.as_matrix())
            and not self.masked
            and matrix.dtype.is_floating_point
            and self.itemsize in (2, 4)
            and matrix.stride[2] == 1
            and is_multiple(matrix.size[2] * self.itemsize, TMA_ALIGNMENT)
            and not matrix.why_not_tma()
        )
        return matrix if usable else None


@dataclasses.dataclass(frozen=True)
class Epilogue:
    output: Matrix
    regions: tuple[EpilogueRegion, ...]
    loads: tuple[Access, ...]
    stores: tuple[Access, ...]
    """All stores but those of `sums`. The plain result is among them if anything else needs it."""
    instructions: float
    """A rough count of instructions for one element."""

    @staticmethod
    def of(
        output: Matrix,
        regions: Sequence[EpilogueRegion],
        unneeded: Sequence[str],
        second: Matrix | None = None,
    ) -> "Epilogue":
        """Traces the regions, which read `output` and `second`. Buffers in `unneeded` are not stored."""
        loads: list[Access] = []
        results = [matrix for _, matrix in output.pieces] + ([second] if second else [])
        stores, instructions = [Access(matrix.buffer, matrix.index, matrix.size) for matrix in results], 0.0
        for region in regions:
            trace = Trace.of(region.nodes)
            for found, accesses in ((trace.loads, loads), (trace.stores.items(), stores)):
                accesses += [Access.of(name, index, region) for name, index in found]
            count = sum(_INSTRUCTIONS.get(op, 1) for op in trace.ops_per_element if op not in _FREE)
            instructions += count * _share(region.size, output)
        written = {store.buffer for store in stores}
        slots = {name for region in regions for column_sum in region.sums for name in column_sum.buffers}
        return Epilogue(
            output,
            tuple(regions),
            tuple(dict.fromkeys(load for load in loads if load.buffer not in written)),
            tuple(store for store in stores if store.buffer not in slots.union(unneeded)),
            instructions,
        )

    @property
    def nodes(self) -> list[PlacedNode]:
        return [placed for region in self.regions for placed in region.nodes]

    @property
    def tile_loads(self) -> list[Access]:
        """The loads that read a whole tile, and not just a row, a column or a scalar."""
        return [load for load in self.loads if load.index.has(ROWS) and load.index.has(COLS)]

    @property
    def tile_stores(self) -> list[Access]:
        """The stores without those of one value for each block of a row."""
        nodes = [placed.node for region in self.regions if region.block for placed in region.nodes]
        per_block = {node.node.get_name() for node in nodes if node.is_reduction()}
        return [store for store in self.stores if store.buffer not in per_block]

    @functools.cached_property
    def bytes_per_element(self) -> float:
        stores = [store for store in self.tile_stores if store.index.has(COLS) or not self.reduces]
        return sum(a.itemsize * _share(a.size, self.output) for a in (*self.tile_loads, *stores))

    @functools.cached_property
    def scattered_per_element(self) -> float:
        """The count, for one element, of loads and stores that do not run along the rows."""
        return sum(_share(a.size, self.output) for a in (*self.tile_loads, *self.stores) if a.scatters)

    @functools.cached_property
    def tma_stores(self) -> dict[str, Matrix]:
        names = [store.buffer for store in self.stores]
        found = {s.buffer: s.as_tma_matrix() for s in self.stores if names.count(s.buffer) == 1}
        return {name: matrix for name, matrix in found.items() if matrix is not None}

    @property
    def windows(self) -> list[EpilogueRegion]:
        """The regions that cover only some columns."""
        return [region for region in self.regions if region.size != self.output.size]

    @property
    def reduces(self) -> bool:
        """Whether it sums along the rows of the result."""
        return any(
            placed.node.is_reduction()
            for region in self.regions
            if not (region.sums or region.block or region.head)
            for placed in region.nodes
        )

    @property
    def block(self) -> int:
        """The width of the blocks of a row that it reduces, and so of a tile. 0 if there are none."""
        return max((region.block for region in self.regions), default=0)

    @property
    def sums(self) -> list[ColumnSum]:
        return [column_sum for region in self.regions for column_sum in region.sums]

    @property
    def sums_each_image(self) -> bool:
        """Whether `sums` keep several images apart."""
        return any(column_sum.images != 1 for column_sum in self.sums)

    @property
    def running_sums(self) -> int:
        """How many values a thread keeps of `sums` for each of its columns."""
        return sum(len(column_sum.buffers) for column_sum in self.sums)

    @property
    def reach(self) -> int:
        """The width of the runs of columns that read each other, as in a rotary embedding or a norm for
        each head. 0 if there are none.
        """
        partners = (2 * source.partner for region in self.regions for source in region.sources.values())
        return max([0, *partners, *(region.head for region in self.regions)])

    @property
    def indirect(self) -> bool:
        """Whether an address in it depends on data."""
        return any(region.indirect for region in self.regions)

    @property
    def elementwise(self) -> bool:
        """Whether it treats all columns alike, and each by itself."""
        return not (self.windows or self.reduces or self.sums or self.reach or self.block or self.indirect)

    def suits(self, width: int) -> bool:
        """Whether no tile of this width straddles the edge of a window, a piece or a run."""
        edges = [] if self.output.has_thin_pieces else [start for start, _ in self.output.pieces]
        edges += [
            edge for region in self.windows if not region.masked for edge in (region.start, region.size[2])
        ]
        return self.block in (0, width) and width >= self.reach and all(edge % width == 0 for edge in edges)


def _share(window: Sequence[sympy.Expr], output: Matrix) -> float:
    return hint(window[2]) / hint(output.size[2])
