"""A tensor in one of the graph's buffers."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.common import TensorArg
from torch._inductor.codegen.triton_utils import is_unaligned_buffer
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import CeilDiv, Min

from inductor_ext._failure import Unsupported
from inductor_ext._sizes import hint

TMA_ALIGNMENT = 16  # bytes


def is_multiple(size: sympy.Expr, factor: sympy.Expr) -> bool:
    if isinstance(size, int | sympy.Integer) and isinstance(factor, int | sympy.Integer) and factor:
        return int(size) % int(factor) == 0  # many times faster
    return size == 0 or V.graph.sizevars.statically_known_multiple_of(size, factor)


def has_32_bit_coordinates(size: sympy.Expr) -> bool:
    """Whether 32 bits hold every coordinate along this size, with room for the last tile to run past it."""
    size, limit = sympy.sympify(size), 2**31 - 1024
    return int(size) < limit if size.is_number else V.graph.sizevars.guard_or_false(sympy.Lt(size, limit))


def ceil_div(size: sympy.Expr, step: int) -> sympy.Expr:
    size = sympy.sympify(size)
    return sympy.Integer(-(-int(size) // step)) if size.is_number else _symbolic_ceil_div(size, step)


_symbolic_ceil_div = functools.lru_cache(4096)(CeilDiv)  # it takes a polynomial gcd


def at_most(size: sympy.Expr, limit: int) -> sympy.Expr:
    """As `Min`, which takes a tenth of a millisecond even for two numbers."""
    return sympy.Integer(min(int(size), limit)) if size.is_number else Min(size, limit)


def real_name(name: str) -> str:
    """The buffer whose memory `name` uses. An update in place has a name of its own, but no memory."""
    return V.graph.scheduler.mutation_real_name.get(name, name) if V.graph.scheduler else name


def equal(left: sympy.Expr, right: sympy.Expr) -> bool:
    return V.graph.sizevars.statically_known_equals(left, right)


@dataclasses.dataclass(frozen=True)
class Tensor:
    buffer: str
    dtype: torch.dtype
    offset: sympy.Expr
    size: tuple[sympy.Expr, ...]
    stride: tuple[sympy.Expr, ...]
    """The strides, with 0 wherever the size is 1."""

    @staticmethod
    def of(node: ir.IRNode) -> "Tensor":
        layout, sizevars = node.get_layout(), V.graph.sizevars
        size, stride = (
            tuple(sizevars.simplify(sympy.sympify(value)) for value in values)
            for values in (layout.size, layout.stride)
        )
        offset = sympy.sympify(layout.offset)
        if node.get_dtype() != V.graph.get_dtype(node.get_name()):
            raise Unsupported("an operand is a view of a tensor of another dtype")
        if free_unbacked_symbols([*size, *stride, offset]):
            raise Unsupported("a size depends on the data, so there is nothing to tune for")
        if not all(it.is_positive or sizevars.guard_or_false(sympy.Gt(it, 0)) for it in size):
            raise Unsupported("the problem is empty")
        stride = tuple(
            sympy.S.Zero if extent == 1 else step for extent, step in zip(size, stride, strict=True)
        )
        return Tensor(node.get_name(), node.get_dtype(), offset, size, stride)

    @property
    def bytes(self) -> int:
        """The bytes of its distinct elements, at the sizes being compiled for."""
        extents = [extent for extent, step in zip(self.size, self.stride, strict=True) if step != 0]
        return hint(sympy.prod(extents)) * self.dtype.itemsize

    def is_dense_along(self, *dimensions: int) -> bool:
        """Whether they can be walked as one, an element at a time. A broadcast has a stride of 0 too."""
        return all(self.size[d] == 1 for d in dimensions) or self.merged_stride(dimensions) == 1

    def merged_stride(self, dimensions: Sequence[int]) -> sympy.Expr | None:
        """The stride with which these dimensions, outermost first, can be walked as one."""
        inner_first = [d for d in reversed(dimensions) if self.size[d] != 1]
        for inner, outer in itertools.pairwise(inner_first):
            if not equal(self.stride[inner] * self.size[inner], self.stride[outer]):
                return None
        return self.stride[inner_first[0]] if inner_first else sympy.S.Zero

    def starts_aligned(self, elements: int) -> bool:
        return is_multiple(self.offset, elements) and not is_unaligned_buffer(
            TensorArg("", real_name(self.buffer), self.dtype)
        )

    def why_not_described(self, outer_strides: Sequence[sympy.Expr]) -> str | None:
        """Why TMA cannot have a descriptor for it, or None. One dimension is taken to be contiguous."""
        per_unit = TMA_ALIGNMENT // self.dtype.itemsize
        if not all(is_multiple(step, per_unit) for step in outer_strides):
            return f"its strides are not known to be multiples of {TMA_ALIGNMENT} bytes"
        if any(sympy.sympify(step).is_negative for step in outer_strides):
            return "it is read backwards"
        if not self.starts_aligned(per_unit):
            return f"its start is not known to be aligned to {TMA_ALIGNMENT} bytes"
        if not all(map(has_32_bit_coordinates, self.size)):
            return "a size needs more than 31 bits"
        return None
