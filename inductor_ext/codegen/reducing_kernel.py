"""What Inductor calls as it generates reductions of a tile: down its columns, or along its rows or parts."""

from typing import Any

import sympy
import torch
from torch._inductor.codegen.common import DeferredLine
from torch._inductor.virtualized import ops

from inductor_ext.problem.matrix import COLS, ROWS, simplify
from inductor_ext.problem.partial_sums import sums_16_bit_values

from . import jinja
from .epilogue_kernel import TILE, TileKernel, store_code

_LEFT = sympy.Symbol("left", integer=True, nonnegative=True)  # the tile's first column


class ReducingKernel(TileKernel):
    def reduction(self, dtype: torch.dtype, src_dtype: torch.dtype, reduction_type: str, value: Any) -> Any:
        if self._region.head:
            return self._over_heads(reduction_type, value)
        if self._region.block:
            return self._over_the_block(reduction_type, value)
        if self._region.sums:
            return self._down_columns(reduction_type, value)
        return self._along_rows(reduction_type, value)

    def _down_columns(self, reduction_type: str, value: Any) -> Any:
        """Adds the tile to the sums that the template has started, and stores at its end."""
        name, exists = self.current_node.node.get_name(), " & ".join(self._masks(["ROWS"])) or None
        if reduction_type == "sum":
            function, operands = "add", [value]
        else:
            moments = (value, 0.0, 1.0) if reduction_type == "welford_reduce" else value
            short = sums_16_bit_values(self.current_node, self.epilogue.output)
            function, operands = "add_moments", [*moments, short]
        for i, column_sum in enumerate(self.epilogue.sums):
            if name == column_sum.buffers[0]:
                arguments = ", ".join(map(str, [f"sums{i}", self._results[0], exists, *operands]))
                self.stores.writeline(f"sums{i} = columns.{function}({arguments})")
        return self._results[0] if reduction_type == "sum" else (self._results[0],) * 3

    def _over_heads(self, reduction_type: str, value: Any) -> Any:
        """Gives each element the result for the run of columns that it lies in."""
        values = self._tile(f"{self._tile_or_zeros(value)}.to(tl.float32)")
        total = self._head_sums(values)
        if reduction_type == "sum":
            return total
        mean = self._tile(f"{total} / {self._region.head}")
        away = self._tile(f"{values} - {mean}")
        return mean, self._head_sums(f"{away} * {away}"), ops.constant(self._region.head, torch.float32).value

    def _head_sums(self, values: Any) -> Any:
        code = f"tiles.head_sums({values}, {self._region.head})"
        return self._tile(f"gl.convert_layout({code}, OUT)" if self.config.gluon else code)

    def _tile(self, code: str) -> Any:
        return self.cse.generate(self.compute, code, dtype=torch.float32, shape=TILE)

    def _over_the_block(self, reduction_type: str, value: Any) -> Any:
        """Reduces each row of a tile that is one whole block wide."""
        tile = self._tile_or_zeros(value)
        code = (
            f"tl.sum({tile}, 1, keep_dims=True)" if reduction_type == "sum" else f"tiles.row_maxima({tile})"
        )
        return self.cse.generate(self.compute, code, dtype=torch.float32, shape=("ROWS", "1"))

    def _along_rows(self, reduction_type: str, value: Any) -> Any:
        """Reduces each row of the tile. A row that is wider than a tile is reduced across CTAs."""
        if (key := (reduction_type, value)) not in self.cse.reduction_cache:
            count, ctas = jinja.code(self._size[2]), self.config.constants.get("CTAS_PER_ROW", 1)
            exists = " & ".join(self._masks(["COLS"])) or None

            def per_row(code: str) -> Any:
                return self.cse.generate(self.compute, code, dtype=torch.float32, shape=("ROWS", "1"))

            total = squares = per_row(
                f"tl.sum({self._tile_or_zeros(value)}.to(tl.float32), 1, keep_dims=True)"
            )
            if reduction_type != "sum":
                mean = f"{total} / {count if ctas == 1 else 'BLOCK_N'}"
                squares = per_row(f"tiles.squares_about({mean}, {self._tile_or_zeros(value)}, {exists})")
            if ctas > 1:
                local = f"{total}, {squares}"
                total, squares = (self.cse.newvar(dtype=torch.float32, shape=("ROWS", "1")) for _ in range(2))
                self.compute.writeline(
                    f"{total}, {squares} = team.pool({local}, mailbox, message, CTAS_PER_ROW, BLOCK_N)"
                )
                self.compute.writeline("message += 1")
            moments = per_row(f"{total} / {count}"), squares, per_row(f"{total} * 0 + {count}")
            self.cse.reduction_cache[key] = total if reduction_type == "sum" else moments
        return self.cse.reduction_cache[key]

    def store_reduction(self, name: str, index: sympy.Expr, value: Any) -> None:
        if self._region.block:
            self._store_for_the_block(name, index, value)
        elif not self._region.sums:
            self.store(name, index, value)

    def _store_for_the_block(self, name: str, index: sympy.Expr, value: Any) -> None:
        index = simplify(index, self._size).subs(COLS, _LEFT)
        address = f"{self.args.output(name)} + ({jinja.code(index)}{' + 0 * rows' * (not index.has(ROWS))})"
        self.stores.writeline(DeferredLine(name, store_code(address, value, self._masks(["ROWS"]))))

    def store_in_slot(self, name: str, index: sympy.Expr, value: str) -> str:
        address, masks = self._address(self.args.output(name), index, whole_tile=False)
        if not self._shape(simplify(index, self._size)):  # there is just one sum
            address += " + 0 * cols" if self.epilogue.sums else " + 0 * rows"
        return store_code(address, value, masks)
