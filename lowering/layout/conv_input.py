"""Keeps the transposing copy before a one-row convolution in a kernel of its own."""

from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext import _record, _target
from inductor_ext.fusion import pending

_MOST_BETWEEN = 3  # pointwise buffers after a reduction


def transpose_apart(x: ir.IRNode) -> None:
    """Keeps the copy `x` out of a norm along the row, which would then store each element by itself."""
    _, _, height, length = x.get_size()
    if (
        _target.may_rewrite("conv_input", x.get_device())
        and height == 1 != length
        and x.get_stride()[1] == 1
        and _follows_a_sum(x.get_name(), length, _MOST_BETWEEN)
    ):
        _record.rule("conv_input")
        pending.keep_apart(x.get_name())


def _follows_a_sum(name: str, length: Any, steps: int) -> bool:
    buffer = V.graph.try_get_buffer(name)
    if not isinstance(buffer, ir.ComputedBuffer):
        return False
    if buffer.get_reduction_type():
        return V.graph.sizevars.statically_known_multiple_of(sympy.prod(buffer.get_reduction_size()), length)
    return steps > 0 and any(_follows_a_sum(read, length, steps - 1) for read in buffer.get_read_names())
