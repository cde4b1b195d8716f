"""Renders a template, with Inductor generating the epilogue inside it.

Besides Inductor's `def_kernel`, `gen_argdefs` and `gen_defines`, a template can call:

- `store_output(value)`, once, where `batch`, `rows` (a column vector), `cols` (a row vector) and `left` (the
  tile's first column) are in scope. What it returns may be printed again;
- `column_work()`, before a loop in which `cols` stays the same, to take what depends on nothing else out of
  the epilogue;
- `compute_operand()`, if there is a `prologue`, to set `a` to the block at `rows` and `ks`;
- `compute_earlier_operand(depth)`, if that prologue has an `earlier` one, to set `x` to whole rows;
- `store_in_slot(buffer, index, value)`, for the totals of a sum down the columns;
- `read(matrix)` for the elements of a matrix at those coordinates;
- `pointer(matrix)` for the address of its first element.
"""

import contextlib
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.select_algorithm import PartialRender
from torch._inductor.utils import triton_type
from torch._inductor.virtualized import V, ops
from torch.utils._ordered_set import OrderedSet

from inductor_ext import _patches
from inductor_ext.problem.base import Problem
from inductor_ext.problem.dtypes import HALVES
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.matrix import Joined, Matrix
from inductor_ext.problem.prologue import Prologue
from inductor_ext.problem.tensor import Tensor, real_name
from inductor_ext.templates.base import Config

from . import hoisting, jinja
from .epilogue_kernel import TILE
from .reducing_kernel import ReducingKernel

_EPILOGUE = "<FUSED_EPILOGUE>"
_COLUMN_WORK = "<COLUMN_WORK>"


class TemplateKernel(ReducingKernel):
    def __init__(
        self,
        problem: Problem,
        epilogue: Epilogue,
        config: Config,
        inputs: Sequence[ir.IRNode],
        output: ir.Buffer,
        prologue: Prologue | None = None,
    ) -> None:
        self.problem, self._prologue = config.problem or problem, prologue or problem.prologue
        self._flops = 2 * problem.products
        super().__init__(epilogue, config, self._prologue, not self._fits_32_bits(epilogue), inputs, output)
        self._register_extra_template_env_fns(
            self.read,
            self.pointer,
            self.column_work,
            self.compute_operand,
            self.compute_earlier_operand,
            self.store_in_slot,
        )

    def _fits_32_bits(self, epilogue: Epilogue) -> bool:
        names = [matrix.buffer for matrix in self.problem.inputs.values()]
        names += [access.buffer for access in (*epilogue.loads, *epilogue.stores)]
        names += [access.buffer for access in self._prologue.loads] if self._prologue else []
        overhang = 1024  # of the last tile
        elements = sympy.prod(self.problem.output.size) + overhang
        buffers = list(map(V.graph.get_buffer, dict.fromkeys(names)))
        return TritonScheduling.can_use_32bit_indexing(elements, buffers)

    def render_config(self) -> PartialRender:
        return self.rendered(
            {
                "p": self.problem,
                "epilogue": self.epilogue,
                "prologue": self._prologue,
                "gluon": self.config.gluon,
            }
        )

    def completed(self, text: str) -> str:
        epilogue = self.epilogue_code()
        columns, rest = hoisting.split(epilogue) if _COLUMN_WORK in text else ("", epilogue)
        code = {_COLUMN_WORK: columns, _EPILOGUE: rest}
        markers = re.compile(rf"^( *)({'|'.join(code)})\n?", re.MULTILINE)
        return markers.sub(lambda at: textwrap.indent(code[at[2]] and f"{code[at[2]]}\n", at[1]), text)

    def inductor_meta_common(self) -> dict[str, Any]:
        """Adds the count of FLOPs, which PyTorch's profiler shows with each launch."""
        flops = {"kernel_flop": int(self._flops)} if self._flops.is_number else {}
        return super().inductor_meta_common() | flops

    # What templates call.

    def def_kernel(self) -> str:
        """Emits the signature, with the problem's operands. A merged problem has more than its op."""
        for name, operand in self.problem.inputs.items():
            if operand.buffer not in self._unstored:
                self.args.input_buffers.setdefault(real_name(operand.buffer), f"arg_{name}")
        with _patches.TEMPLATE_INPUTS.during((), self):
            return super().def_kernel()

    def pointer(self, matrix: Tensor) -> str:
        if isinstance(matrix, Joined):
            return self._pointer_by_piece(matrix)
        is_input = any(matrix.buffer == operand.buffer for operand in self.problem.inputs.values())
        base = self.args.input(matrix.buffer) if is_input else self.args.output(matrix.buffer)
        return base if matrix.offset == 0 else f"{base} + ({jinja.code(matrix.offset)})"

    def _pointer_by_piece(self, matrix: Joined) -> str:
        """The address that element 0 would have if the whole matrix were the piece that holds the tile.

        With thin pieces, there is one such address for each of `cols`.
        """
        (_, first), *others = matrix.pieces
        code, column = self.pointer(first), "cols" if matrix.thin else "left"
        for start, piece in others:
            code = f"tl.where({column} < {start}, {code}, {self.pointer(piece)} - {start * piece.stride[2]})"
        # Triton 3.9 forgets the alignment of pointers that are chosen by column, and loads single elements.
        return f"tl.multiple_of({code}, [16, 16])" if matrix.thin and matrix.pieces_are_aligned else code

    def read(self, matrix: Matrix) -> str:
        if isinstance(matrix, Joined):
            return self._load_expression(matrix.buffer, matrix.index - matrix.offset, self.pointer(matrix))
        return self._load_expression(matrix.buffer, matrix.index)

    def column_work(self) -> str:
        return _COLUMN_WORK

    def compute_operand(self, product: str | None = None, depth: int | None = None) -> str:
        """Emits the prologue, which sets `a`. If it reads a product, `product` names its variable.

        `depth` is the length of `ks`, if that is not a block of K.
        """
        assert self._prologue
        return self._operand(self._prologue, "a", "ks", depth or self.config.constants["BLOCK_K"], product)

    def compute_earlier_operand(self, depth: int) -> str:
        assert self._prologue and self._prologue.earlier
        return self._operand(self._prologue.earlier, "x", f"tl.arange(0, {depth}).to(INDEX)", depth)

    def _operand(
        self, prologue: Prologue, variable: str, columns: str, depth: int, product: str | None = None
    ) -> str:
        operand = prologue.operand
        with (
            self.create_subgraph_body(f"<PROLOGUE_OF_{variable}>", clear_cse=True),
            _patches.attributes(self, _size=operand.size, _width=depth),
        ):
            if prologue.source and product:
                ops.store(
                    prologue.source.buffer, prologue.source.index, self._rounded(product, prologue.source)
                )
            self._generate(prologue.region, [])
            value = self._tile_or_zeros(self.cse.store_cache[operand.buffer])
            self.compute.writeline(f"{variable} = {value}.to({triton_type(operand.dtype)})")
            self.codegen_body()
            return re.sub(r"\bcols\b", f"{columns}[None, :]", self.body.getvalue().strip())

    def store_output(self, value: str, tma_store: Any = None) -> str:
        """Emits code that rounds `value` to the output's dtype, runs the epilogue, and stores what is needed.

        A second product is in the variable `second`. `tma_store(matrix, value, shift)` gives the code for an
        output that the template has a descriptor for. It appends `shift` to the column.
        """
        output, second, self._tma_store = self.problem.output, self.problem.second, tma_store
        with self.create_subgraph_body(_EPILOGUE, clear_cse=True):
            results = [self._rounded(value, output)]
            for start, piece in output.pieces:
                with self._inside(start, piece.size, results, output.has_thin_pieces):
                    ops.store(piece.buffer, piece.index, results[0])
            if second:
                results.append(self._rounded("second", second.output))
                ops.store(second.output.buffer, second.output.index, results[1])
            for region in self.epilogue.regions:
                with self._inside(region.start, region.size, results, region.masked):
                    self._generate(region, results)
            self.codegen_body()
        return _EPILOGUE

    def _rounded(self, value: str, matrix: Matrix) -> Any:
        if matrix.dtype in HALVES:
            value = f"{value}.to({triton_type(matrix.dtype)}).to(tl.float32)"
        dtype = torch.float32 if matrix.dtype.is_floating_point else matrix.dtype
        return self.cse.generate(self.compute, value, dtype=dtype, shape=TILE)

    @contextlib.contextmanager
    def _inside(
        self, start: int, size: Sequence[sympy.Expr], results: Sequence[Any], masked: bool = False
    ) -> Iterator[None]:
        """Limits the block's code to the tiles in a window of columns. Only `results` pass into it."""
        if size == self._size:
            yield
            return
        self.codegen_body()
        self.cse.invalidate(OrderedSet(results))
        first = start - self._width + 1 if masked else start
        self.body.writeline(f"if (left >= {first}) & (left < {start + size[2]}):")
        with self.body.indent(), _patches.attributes(self, _start=start, _size=size, _masked=masked):
            self.body.writeline(f"cols -= {start}")
            yield
            self.codegen_body()
            self.body.writeline(f"cols += {start}")
        self.cse.invalidate(OrderedSet(results))

    def epilogue_code(self) -> str:
        """The epilogue's text. It is known only at the end, when Inductor has removed the unread stores."""
        return self.subgraph_bodies[_EPILOGUE].body.getvalue().strip()
