"""Renders a template of `templates.attention`.

A template sees the call's `Shape` as `p`, its operands and results as `tensors`, and the names of the biases
among those as `biases`. `at(name, head, rows, columns)` gives the address of elements of one of them.
For TMA, `described` and `corner` do the same.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.select_algorithm import PartialRender
from torch._inductor.virtualized import V

from inductor_ext.problem.tensor import Tensor
from inductor_ext.templates.attention import problem
from inductor_ext.templates.attention.problem import Matrices, Shape, Storage
from inductor_ext.templates.base import Config

from . import jinja
from .config_kernel import ConfigKernel

_HEAD = sympy.Symbol("HEAD_INDEX", integer=True, nonnegative=True)
_OVERHANG = 256  # rows by which a tile may pass the last


class AttentionKernel(ConfigKernel):
    def __init__(
        self,
        shape: Shape,
        config: Config,
        tensors: Mapping[str, Matrices],
        inputs: Sequence[ir.IRNode],
        output: ir.Buffer,
        output_name: str,
    ) -> None:
        """`tensors` lie in `inputs`, of which the kernel may also write some."""
        self._shape, self._output_name = shape, output_name
        self._tensors = {**tensors, output_name: Matrices(Tensor.of(output))}
        buffers = [output, *(V.graph.get_buffer(node.get_name()) for node in inputs)]
        widest = max(shape.queries, shape.keys, key=shape.hint)
        fits = TritonScheduling.can_use_32bit_indexing(widest + _OVERHANG, buffers)
        super().__init__(config, not fits, inputs, output, prefix_args=len(inputs))
        self._register_extra_template_env_fns(self.at, self.described, self.corner)

    def render_config(self) -> PartialRender:
        self.args.output(self.output_node.get_name())
        variables = {
            "p": self._shape,
            "tensors": self._tensors,
            "biases": [name for name in self._tensors if name.startswith("bias")],
            "interleaved": [name for name, it in self._tensors.items() if it.storage is Storage.INTERLEAVED],
            "Storage": Storage,
            **{name: getattr(problem, name) for name in ("SUMMARY_BLOCK", "TESTED", "HIDES", "SHOWS")},
        }
        return self.rendered(variables)

    def at(self, name: str, head: str, rows: str | None, columns: Any = None) -> str:
        """The arguments are code. Without `rows` or `columns` it is the first row or column."""
        matrices = self._tensors[name]
        tensor = matrices.tensor
        base = (self.args.output if name == self._output_name else self.args.input)(tensor.buffer)
        start = matrices.start(_HEAD)
        terms = [f"({jinja.code(start).replace(_HEAD.name, head)})"] if start != 0 else []
        for index, stride in zip((rows, columns), tensor.stride[-2:], strict=True):
            if index is not None:
                terms.append(f"{index}" if stride == 1 else f"{index} * ({jinja.code(stride)})")
        return " + ".join([base, *terms])

    def described(self, name: str) -> str:
        """The first arguments of an operand's descriptor: its address, its sizes and its strides."""
        matrices = self._tensors[name]
        tensor = matrices.tensor
        sizes, strides = zip(
            *matrices.batch, *zip(tensor.size[-2:], tensor.stride[-2:], strict=True), strict=True
        )
        address = f"{self.args.input(tensor.buffer)} + ({jinja.code(tensor.offset)})"
        return f"{address}, {jinja.code(list(sizes))}, {jinja.code(list(strides))}"

    def corner(self, name: str, head: str, row: str, column: Any) -> str:
        """The coordinates of a block in that descriptor."""
        outer = [jinja.code(it).replace(_HEAD.name, head) for it in self._tensors[name].coordinates(_HEAD)]
        return f"[{', '.join(f'gl.to_tensor({it}).to(gl.int32)' for it in (*outer, row, column))}]"
