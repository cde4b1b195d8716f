"""What Inductor calls as it generates pointwise code for a tile, whose coordinates are `rows` and `cols`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config as inductor_config
from torch._inductor.codegen.common import DeferredLine
from torch._inductor.codegen.simd import constant_repr
from torch._inductor.codegen.triton import IndexingOptions
from torch._inductor.codegen.triton_utils import should_unwrap_unspec_arg
from torch._inductor.ops_handler import WrapperHandler
from torch._inductor.utils import triton_type
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet
from torch.utils._sympy.symbol import SymT, symbol_is_type

from inductor_ext.problem.dtypes import HALVES
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.indexing import EpilogueRegion
from inductor_ext.problem.matrix import BATCH, COLS, ROWS, simplify
from inductor_ext.problem.prologue import Prologue
from inductor_ext.problem.tensor import is_multiple
from inductor_ext.templates.base import Config

from . import jinja
from .config_kernel import ConfigKernel
from .inductor_kernels.masked_loads import with_the_fill_value
from .overrides import Overrides

TILE = ("ROWS", "COLS")


def store_code(address: str, value: Any, masks: Sequence[str]) -> str:
    return f"tl.store({address}, {value}, {' & '.join(masks)})" if masks else f"tl.store({address}, {value})"


class _FromRegisters(WrapperHandler):
    """Serves the loads of what the kernel has computed itself.

    Registers hold those values in float32. Those of the buffers in `rounded` are rounded to their dtype.
    """

    def __init__(self, values: Mapping[tuple[str, sympy.Expr], Any], rounded: Collection[str]) -> None:
        super().__init__(V.get_ops_handler())
        self._values, self._rounded = values, rounded

    def load(self, name: str, index: sympy.Expr) -> Any:
        value = self._values.get((name, index), V.kernel.cse.store_cache.get(name))
        value = self._inner.load(name, index) if value is None else with_the_fill_value(self, value)
        if name not in self._rounded or (dtype := V.graph.get_dtype(name)) not in HALVES:
            return value
        return self._inner.to_dtype(self._inner.to_dtype(value, dtype, use_compute_types=False), dtype)


class TileKernel(ConfigKernel):
    overrides = Overrides

    def __init__(self, epilogue: Epilogue, config: Config, prologue: Prologue | None, *rest: Any) -> None:
        """`rest` are the further arguments of `ConfigKernel`."""
        self.epilogue = epilogue
        # Every program computes these, and only the first stores them.
        self._stored_once = prologue.kept if prologue else ()
        self._unstored = prologue.buffers - {*prologue.kept} if prologue else set()
        self._tma_store: Callable[..., str] | None = None
        self.radicands: dict[Any, Any] = {}  # by their square roots
        # The window that code is being generated for, and the width of a tile.
        self._start, self._size, self._masked = 0, epilogue.output.size, False
        self._width = config.constants["BLOCK_N"]
        # The region that code is being generated for, and the products that it reads.
        self._region: EpilogueRegion
        self._results: Sequence[Any] = ()
        super().__init__(config, *rest)

    def _generate(self, region: EpilogueRegion, results: Sequence[Any]) -> None:
        """Generates the code of one region. `results` holds the product, and the second if there is one."""
        values = {read: self._partners(results[at.second], at.partner) for read, at in region.sources.items()}
        self._region, self._results = region, results
        # Stock sums down the columns in a later kernel, which reads rounded values from memory. Ours must
        # round them too: where many values are equal, their rounding errors add up and fail verification.
        before = [it for it in self.epilogue.regions if region.sums and not it.sums]
        rounded = {name for it in before for placed in it.nodes for name in placed.node.get_buffer_names()}
        for placed in region.nodes:
            with V.set_ops_handler(_FromRegisters(values, rounded)), self.set_current_node(placed.node):
                placed.run()

    def _partners(self, value: Any, distance: int) -> Any:
        if not distance:
            return value
        code = f"tiles.partners({value}, {distance})"
        code = f"gl.convert_layout({code}, OUT)" if self.config.gluon else code
        return self.cse.generate(self.compute, code, dtype=value.dtype, shape=TILE)

    def _tile_or_zeros(self, value: Any) -> str:
        """The value with zeros past the last column, where the code may have made a NaN of no input."""
        exists = ["(rows + cols >= 0)"] * (tuple(value.shape or ()) != TILE) + self._masks(["COLS"])
        return f"tl.where({' & '.join(exists)}, {value}, 0.0)" if exists else str(value)

    def _shape(self, index: sympy.Expr) -> tuple[str, ...]:
        """An index that was loaded varies along the axes that its variable does."""
        for symbol in filter(lambda it: symbol_is_type(it, SymT.TMP), index.free_symbols):
            axes = self.cse.varname_map[symbol.name].shape
            index += symbol * sum(at for at, axis in zip((ROWS, COLS), TILE, strict=True) if axis in axes)
        shape = ("ROWS" if index.has(ROWS) else "1", "COLS" if index.has(COLS) else "1")
        return () if shape == ("1", "1") else shape

    def _masks(self, shape: Sequence[str]) -> list[str]:
        _, height, width = self._size
        axes = [
            ("ROWS", "rows", height, self.config.constants["BLOCK_M"]),
            ("COLS", "cols", width, self._width),
        ]
        masks = (
            {**self.config.masks, "cols": f"tiles.inside(cols, {width})"}
            if self._masked
            else self.config.masks
        )
        return [
            masks.get(name, f"({name} < {jinja.code(size)})")
            for axis, name, size, block in axes
            if axis in shape and (name in masks or not is_multiple(size, block))
        ]

    def _address(self, base: str, index: sympy.Expr, whole_tile: bool) -> tuple[str, list[str]]:
        """Returns the code of a pointer, and the masks that it needs."""
        index = simplify(index, self._size)
        missing = [f"0 * {axis}" for axis in (ROWS, COLS) if whole_tile and not index.has(axis)]
        masks = self._masks(TILE if whole_tile else self._shape(index))
        return f"{base} + ({' + '.join([jinja.code(index), *missing])})", masks

    def _load_expression(self, name: str, index: sympy.Expr, base: str | None = None) -> str:
        line, dtype = base or self.args.input(name), V.graph.get_dtype(name)
        if should_unwrap_unspec_arg(name):  # a CPU scalar, passed by value
            return line
        address, masks = self._address(line, index, whole_tile=bool(self._load_mask))
        other = f", other={constant_repr(self._load_other or 0)}" if self._load_mask else ""
        masks += [str(self._load_mask)] if self._load_mask else []
        line = f"tl.load({address}, {' & '.join(masks)}{other})" if masks else f"tl.load({address})"
        if dtype == torch.bool:
            return f"{line}.to(tl.int1)"
        return f"{line}.to(tl.float32)" if self._loaded_type(dtype) != dtype else line

    @staticmethod
    def _loaded_type(dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype in HALVES and inductor_config.triton.codegen_upcast_to_fp32 else dtype

    def load(self, name: str, index: sympy.Expr) -> Any:
        # Unconditional loads go first, so that they are all in flight before any is needed.
        return self.cse.generate(
            self.compute if self._load_mask else self.loads,
            self._load_expression(name, index),
            dtype=self._loaded_type(V.graph.get_dtype(name)),
            shape=TILE if self._load_mask else self._shape(simplify(index, self._size)),
        )

    def store(self, name: str, index: sympy.Expr, value: Any, mode: Any = None) -> None:
        if name in self._unstored:
            return
        base = self.args.output(name)
        matrix = self.epilogue.tma_stores.get(name)
        if matrix is None or self._tma_store is None:
            per_row = self.epilogue.reduces and not simplify(index, self._size).has(COLS)
            whole_tile = not per_row or not simplify(index, self._size).has(ROWS)
            address, masks = self._address(base, index, whole_tile)
            masks += ["(tl.program_id(0) == 0)"] * (name in self._stored_once)
            code = store_code(address, value, masks)
        else:
            if tuple(value.shape or ()) != TILE:
                value = f"tl.where(rows + cols >= 0, {value}, {value})"
            shift = f" - {self._start}" if self._start else ""
            code = self._tma_store(matrix, f"{value}.to({triton_type(matrix.dtype)})", shift)
        for line in code.strip().splitlines():
            self.stores.writeline(DeferredLine(name, line.strip()))

    def indexing(self, index: sympy.Expr, **_: Any) -> IndexingOptions:
        """Gives the code of an index that is used as a value, as by `arange` and random numbers."""
        index = simplify(index, self._size)
        shape = self._shape(index)
        code = jinja.code(index) if shape else f"tl.cast({jinja.code(index)}, {self.index_dtype})"
        # Given an empty shape, Inductor's `get_block_shape` derives one from the index's symbols, and
        # raises on BATCH. That is one value for the whole tile, so a constant gives the same shape.
        return IndexingOptions(code, OrderedSet(), None, False, index.xreplace({BATCH: sympy.S.One}), shape)

    def check_bounds(self, expr: sympy.Expr, size: sympy.Expr, lower: bool, upper: bool) -> None:
        if lower or upper:
            masks = [*self._masks(self._shape(expr)), *([str(self._load_mask)] if self._load_mask else [])]
            limits = "0" if lower else None, jinja.code(size) if upper else None
            self.compute.writeline(self.indirect_assert(jinja.code(expr), *limits, " & ".join(masks)))
