"""Renders a template, with Inductor generating the epilogue inside it.

Besides Inductor's `def_kernel`, `gen_argdefs` and `gen_defines`, a template can call:

- `store_output(value)`, once, where `batch`, `rows` (a column vector), `cols` (a row vector) and `left` (the
  tile's first column) are in scope. What it returns may be printed again;
- `column_work()`, before a loop in which `cols` stays the same, to take what depends on nothing else out of
  the epilogue;
- `compute_operand()`, if there is a `prologue`, to set `a` to the block at `rows` and `ks`;
- `read(matrix)` for the elements of a matrix at those coordinates;
- `pointer(matrix)` for the address of its first element.

Any size that a template prints is passed to the kernel if it is symbolic.
"""

import contextlib
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jinja2
import sympy
import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.codegen.common import DeferredLine, WorkspaceArg, WorkspaceZeroMode
from torch._inductor.codegen.simd import constant_repr
from torch._inductor.codegen.triton import IndexingOptions, TritonKernelOverrides, TritonScheduling, texpr
from torch._inductor.codegen.triton_utils import should_unwrap_unspec_arg
from torch._inductor.select_algorithm import PartialRender, SymbolicGridFn, TritonTemplateKernel
from torch._inductor.utils import Placeholder, triton_type
from torch._inductor.virtualized import V, ops
from torch.utils._ordered_set import OrderedSet

from inductor_ext import _compat

from . import hoisting
from .epilogue import Epilogue
from .matrix import COLS, ROWS, Matrix, simplify
from .parts.maths import HALVES
from .placement import Part
from .prologue import Prologue
from .strategy import Config, Problem
from .tensor import Tensor, is_multiple

_IMPORTS = """
from inductor_ext.templates import launch
from inductor_ext.templates.parts import split_k, tiles
"""
_GLUON_IMPORTS = """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
"""
_EPILOGUE = "<FUSED_EPILOGUE>"
_PROLOGUE = "<FUSED_PROLOGUE>"
_COLUMN_WORK = "<COLUMN_WORK>"
_TILE = ("ROWS", "COLS")


def _print(value: Any) -> Any:
    if isinstance(value, list):
        return f"[{', '.join(str(_print(item)) for item in value)}]"
    if isinstance(value, sympy.Expr):
        return texpr(V.kernel.rename_indexing(value))
    return triton_type(value) if isinstance(value, torch.dtype) else value


_JINJA = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    # Taking the context keeps Jinja from printing constants early, when there is no kernel.
    finalize=jinja2.pass_context(lambda context, value: _print(value)),
)
_JINJA.filters["code"] = _print
_JINJA.filters["product"] = math.prod
_JINJA.tests["multiple_of"] = is_multiple
_JINJA.globals.update(GLUON_BARRIER=_compat.GLUON_BARRIER)


@SymbolicGridFn
def _grid(programs: Any, meta: Any) -> tuple[Any, int, int]:
    return programs, 1, 1  # the other two axes end at 65,535


def _workspace(config: Config, output: ir.Buffer) -> WorkspaceArg:
    return WorkspaceArg(
        count=config.workspace,
        zero_mode=WorkspaceZeroMode.UNINITIALIZED,
        device=output.get_device(),
        outer_name=f"workspace_{output.get_name()}",
        dtype=torch.float32,
    )


def _extreme(name: str, a: Any, b: Any) -> str:
    """One instruction where stock's helper takes two or three."""
    dtypes = {getattr(x, "dtype", None) for x in (a, b)}
    if torch.float32 in dtypes and dtypes <= {torch.float32, torch.int32}:
        return f"tl.{name}({a}, {b}, tl.PropagateNan.ALL)"
    return getattr(TritonKernelOverrides, name)(a, b)


class _Overrides(TritonKernelOverrides):
    @classmethod
    def constant(cls, value: Any, dtype: torch.dtype) -> str:
        # A scalar suits any shape, and in Gluon any layout.
        return cls._shaped_constant(value, dtype, shape=[])

    @staticmethod
    def maximum(a: Any, b: Any) -> str:
        return _extreme("maximum", a, b)

    @staticmethod
    def minimum(a: Any, b: Any) -> str:
        return _extreme("minimum", a, b)

    @staticmethod
    def sqrt(x: Any) -> Any:
        kernel = V.kernel
        root = kernel.cse.generate(
            kernel.compute, TritonKernelOverrides.sqrt(x), dtype=x.dtype, shape=x.shape
        )
        kernel.radicands[root] = x
        return root

    @staticmethod
    def reciprocal(x: Any) -> Any:
        """Batch norm's 1 / sqrt(x) in one instruction, which is as accurate as Triton's division alone."""
        exact = inductor_config.emulate_precision_casts or inductor_config.eager_numerics.division_rounding
        if exact or x not in V.kernel.radicands or x.dtype != torch.float32:
            return TritonKernelOverrides.reciprocal(x)
        return ops.inline_asm_elementwise(
            V.kernel.radicands[x], asm="rsqrt.approx.f32 $0, $1;", constraints="=f,f"
        )


class _Render(PartialRender):
    def __init__(self, partial: PartialRender, kernel: "TemplateKernel") -> None:
        super().__init__(partial._code, partial.replacement_hooks)
        self.kernel = kernel

    def finalize_remaining(self) -> str:
        text, epilogue = super().finalize_remaining(), self.kernel.epilogue_code()
        columns, rest = hoisting.split(epilogue) if _COLUMN_WORK in text else ("", epilogue)
        code = {_COLUMN_WORK: columns, _EPILOGUE: rest}
        markers = re.compile(rf"^( *)({'|'.join(code)})\n?", re.MULTILINE)
        text = markers.sub(lambda at: textwrap.indent(code[at[2]] and f"{code[at[2]]}\n", at[1]), text)
        return f"{text.rstrip()}\n\n\n{Placeholder.KERNEL_NAME!s} = {self.kernel.kernel_name}\n"


class TemplateKernel(TritonTemplateKernel):
    overrides = _Overrides

    def __init__(
        self,
        problem: Problem,
        epilogue: Epilogue,
        config: Config,
        inputs: Sequence[ir.IRNode],
        output: ir.Buffer,
        prologue: Prologue | None = None,
    ) -> None:
        self.problem, self.epilogue, self.config, self._prologue = problem, epilogue, config, prologue
        self._width = config.constants["BLOCK_N"]
        self._wide = not self._fits_32_bits()
        self._tma_store: Any = None
        self.radicands: dict[Any, Any] = {}  # by their square roots
        self._start, self._size = 0, problem.output.size  # the window that code is being generated for
        constants = {**config.constants, "INDEX": self.index_dtype}
        super().__init__(
            # Inductor's name would differ from that in the race, and Triton would then compile it again.
            kernel_name=f"triton_tem_fused_{config.name.replace(' ', '_')}",
            input_nodes=tuple(inputs),
            output_node=output,
            defines="".join(f"{name}: tl.constexpr = {value}\n" for name, value in constants.items()),
            num_stages=config.stages,
            num_warps=config.warps,
            grid_fn=_grid,
            meta=dict(config.constants),
            call_sizes=[config.programs],
            workspace_arg=_workspace(config, output) if config.workspace != 0 else None,
        )
        self._register_extra_template_env_fns(self.read, self.pointer, self.column_work, self.compute_operand)
        self.prologue_fused_inputs.update([prologue.operand.buffer] if prologue else [])

    def _fits_32_bits(self) -> bool:
        names = [matrix.buffer for matrix in self.problem.inputs.values()]
        names += [access.buffer for access in (*self.epilogue.loads, *self.epilogue.stores)]
        names += [access.buffer for access in self._prologue.work.loads] if self._prologue else []
        overhang = 1024  # of the last tile
        elements = sympy.prod(self.problem.output.size) + overhang
        return TritonScheduling.can_use_32bit_indexing(elements, [V.graph.get_buffer(name) for name in names])

    @property
    def index_dtype(self) -> str:
        return "tl.int64" if self._wide else "tl.int32"

    def render_config(self) -> PartialRender:
        variables = {
            "p": self.config.problem or self.problem,
            "epilogue": self.epilogue,
            "prologue": self._prologue,
            "gluon": self.config.gluon,
            **self.config.constants,
            **self.config.options,
        }
        return _Render(self.render(_JINJA.get_template(self.config.template), variables), self)

    def gen_common_triton_imports(self) -> str:
        return super().gen_common_triton_imports() + _IMPORTS + _GLUON_IMPORTS * self.config.gluon

    def jit_lines(self) -> str:
        # Inductor names a kernel after the decorator that it finds in the text, so a comment keeps that.
        stock = "@triton_heuristics.template"
        lines = super().jit_lines().replace(f"{stock}(", f"@launch.template(  # in place of {stock}")
        return lines.replace("@triton.jit", "@gluon.jit") if self.config.gluon else lines

    # What templates call.

    def pointer(self, matrix: Tensor) -> str:
        is_input = any(matrix.buffer == operand.buffer for operand in self.problem.inputs.values())
        base = self.args.input(matrix.buffer) if is_input else self.args.output(matrix.buffer)
        return base if matrix.offset == 0 else f"{base} + ({_print(matrix.offset)})"

    def read(self, matrix: Matrix) -> str:
        return self._load_expression(matrix.buffer, matrix.index)

    def column_work(self) -> str:
        return _COLUMN_WORK

    def compute_operand(self) -> str:
        assert self._prologue is not None
        operand, depth = self._prologue.operand, self.config.constants["BLOCK_K"]
        with (
            self.create_subgraph_body(_PROLOGUE, clear_cse=True),
            mock.patch.multiple(self, _size=operand.size, _width=depth),
        ):
            for step in self._prologue.part.steps:
                step.node.codegen([list(step.indices), []])
            value = self.cse.store_cache[operand.buffer]
            # Past the end of K the code gives whatever it makes of no input, which may be a NaN.
            exists = " & ".join(
                ["(rows + cols >= 0)"] * (tuple(value.shape or ()) != _TILE) + self._masks(["COLS"])
            )
            value = f"tl.where({exists}, {value}, 0.0)" if exists else value
            self.compute.writeline(f"a = {value}.to({triton_type(operand.dtype)})")
            self.codegen_body()
            return re.sub(r"\bcols\b", "ks[None, :]", self.body.getvalue().strip())

    def store_output(self, value: str, tma_store: Any = None) -> str:
        """Round `value` to the output's dtype, run the epilogue on it, and store what is needed.

        `tma_store(matrix, value, shift)` gives the code for an output that the template has a descriptor
        for. It appends `shift` to the column.
        """
        output, self._tma_store = self.problem.output, tma_store
        if output.dtype in HALVES:
            value = f"{value}.to({triton_type(output.dtype)}).to(tl.float32)"
        with self.create_subgraph_body(_EPILOGUE, clear_cse=True):
            result = self.cse.generate(self.compute, value, dtype=torch.float32, shape=_TILE)
            ops.store(output.buffer, output.index, result)
            for part in self.epilogue.parts:
                with (
                    self._inside(part, result) if part in self.epilogue.windows else contextlib.nullcontext()
                ):
                    for step in part.steps:
                        step.node.codegen([list(step.indices), []])
            self.codegen_body()
        return _EPILOGUE

    @contextlib.contextmanager
    def _inside(self, window: Part, result: Any) -> Iterator[None]:
        """Code for the tiles in a window. It shares no value but `result` with the code round it."""
        self.codegen_body()
        self.cse.invalidate(OrderedSet([result]))
        self.body.writeline(f"if (left >= {window.start}) & (left < {window.start + window.size[2]}):")
        with self.body.indent(), mock.patch.multiple(self, _start=window.start, _size=window.size):
            self.body.writeline(f"cols -= {window.start}")
            yield
            self.codegen_body()
            self.body.writeline(f"cols += {window.start}")
        self.cse.invalidate(OrderedSet([result]))

    def epilogue_code(self) -> str:
        """Known only at the end, when Inductor has removed the stores that nothing reads."""
        return self.subgraph_bodies[_EPILOGUE].body.getvalue().strip()

    # What Inductor calls as it generates the epilogue.

    def _shape(self, index: sympy.Expr) -> tuple[str, ...]:
        shape = ("ROWS" if index.has(ROWS) else "1", "COLS" if index.has(COLS) else "1")
        return () if shape == ("1", "1") else shape

    def _masks(self, shape: Sequence[str]) -> list[str]:
        _, height, width = self._size
        axes = [
            ("ROWS", "rows", height, self.config.constants["BLOCK_M"]),
            ("COLS", "cols", width, self._width),
        ]
        return [
            self.config.masks.get(name, f"({name} < {_print(size)})")
            for axis, name, size, block in axes
            if axis in shape and (name in self.config.masks or not is_multiple(size, block))
        ]

    def _address(self, base: str, index: sympy.Expr, whole_tile: bool) -> tuple[str, list[str]]:
        """A pointer expression, and the masks that it needs."""
        index = simplify(index, self._size)
        missing = [f"0 * {axis}" for axis in (ROWS, COLS) if whole_tile and not index.has(axis)]
        masks = self._masks(_TILE if whole_tile else self._shape(index))
        return f"{base} + ({' + '.join([_print(index), *missing])})", masks

    def _load_expression(self, name: str, index: sympy.Expr) -> str:
        line, dtype = self.args.input(name), V.graph.get_dtype(name)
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
            shape=_TILE if self._load_mask else self._shape(simplify(index, self._size)),
        )

    def store(self, name: str, index: sympy.Expr, value: Any, mode: Any = None) -> None:
        if self._prologue and any(name in step.node.get_buffer_names() for step in self._prologue.part.steps):
            return  # nothing else reads it
        base = self.args.output(name)
        matrix = self.epilogue.tma_stores.get(name) if self._tma_store else None
        if matrix is None:
            address, masks = self._address(base, index, whole_tile=True)
            code = f"tl.store({', '.join([address, str(value), *filter(None, [' & '.join(masks)])])})"
        else:
            if tuple(value.shape or ()) != _TILE:
                value = f"tl.where(rows + cols >= 0, {value}, {value})"
            shift = f" - {self._start}" if self._start else ""
            code = self._tma_store(matrix, f"{value}.to({triton_type(matrix.dtype)})", shift)
        for line in code.strip().splitlines():
            self.stores.writeline(DeferredLine(name, line.strip()))

    def indexing(self, index: sympy.Expr, **_: Any) -> IndexingOptions:
        """For indices used as values, as by arange and random numbers."""
        index = simplify(index, self._size)
        shape = self._shape(index)
        code = _print(index) if shape else f"tl.cast({_print(index)}, {self.index_dtype})"
        return IndexingOptions(code, OrderedSet(), None, False, index, shape)
