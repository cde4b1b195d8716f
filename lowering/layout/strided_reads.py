"""Ops that read a tensor's memory as it lies get one that they can read.

Our rewrites change where Inductor stores a tensor, and take away copies. Stock's lowerings of these ops
count on what eager's strides would be, and do not check.
"""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import clone
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext import _target

aten = torch.ops.aten

_ALIGNMENT = 8  # elements of 16 bits
_FUSED_ATTENTION = (
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention.default,
)


def attention_can_read(x: torch.Tensor) -> bool:
    """Whether it is sure that each head of this query, key or value is a dense, aligned vector of its own."""
    if x.dim() != 4 or not statically_known_true(x.stride(3) == 1):
        return False
    steps = [x.stride(d) for d in range(3) if not statically_known_true(x.shape[d] == 1)]
    aligned = (n % _ALIGNMENT == 0 for n in (x.shape[3], x.storage_offset(), *steps))
    return all(map(statically_known_true, aligned)) and not any(statically_known_true(n == 0) for n in steps)


def _attention(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Copies an operand that starts unaligned. One whose example is aligned may lie inside a `cat`."""
    if _target.serves(args[0].get_device()):
        args = (*(_dense_copy(x) if _starts_unaligned(x) else x for x in args[:3]), *args[3:])
    return stock(*args, **kwargs)


def _starts_unaligned(x: ir.IRNode) -> bool:
    if x.get_dtype().itemsize != 2 or not ir.is_storage_and_layout(x):
        return False
    storage, layout = ir.as_storage_and_layout(x, freeze=False)
    offset = layout.offset
    while isinstance(layout := storage.get_layout(), ir.NonOwningLayout):
        storage, inside = ir.as_storage_and_layout(layout.view, freeze=False)
        offset += inside.offset
    return V.graph.sizevars.statically_known_true(sympy.Ne(sympy.Mod(offset, _ALIGNMENT), 0))


def _view_as_dtype(stock: Callable[..., Any], x: ir.TensorBox, dtype: torch.dtype) -> Any:
    """Copies `x` unless its last dimension is dense, as a view with elements of another size needs."""
    if _target.serves(x.get_device()) and x.get_dtype().itemsize != dtype.itemsize and x.get_size():
        stored = ir.ExternKernel.realize_input(x)
        if ir.as_storage_and_layout(stored)[1].stride[-1] != 1:
            x = _dense_copy(x)
    return stock(x, dtype)


def _dense_copy(x: ir.IRNode) -> ir.TensorBox:
    copy = clone(ir.TensorBox(x) if not isinstance(x, ir.TensorBox) else x)
    copy.realize()
    ir.as_storage_and_layout(copy, stride_order=range(len(x.get_size()))[::-1])
    return copy


LOWERINGS = {aten.view.dtype: _view_as_dtype, **dict.fromkeys(_FUSED_ATTENTION, _attention)}
