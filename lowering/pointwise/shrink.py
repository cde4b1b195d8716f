"""hardshrink, and the gradient that it shares with softshrink.

Stock compares an unrounded value with an unrounded lambda. Eager rounds both to the tensor's dtype, and
at a jump the difference is the whole value.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import broadcast_tensors, make_pointwise
from torch._inductor.virtualized import ops

from inductor_ext import _record, _target
from inductor_ext.fusion import pending
from inductor_ext.problem.dtypes import FLOATS

from .math import primitives
from .scalars import as_element

aten = torch.ops.aten


def _zero_inside(op: str, value: ir.TensorBox, x: ir.TensorBox, lambd: Any) -> ir.TensorBox | None:
    """`value`, but 0 where |x| <= lambd. NaN is outside. None if the op must go to ATen."""
    dtype = x.get_dtype()
    if not (_target.enabled("shrink") and _target.serves(x.get_device())):
        return None
    bound = as_element(lambd, dtype) if dtype in FLOATS and value.get_dtype() == dtype else None
    if bound is None:
        pending.leave_to_stock(
            op, f"lambda={lambd} {dtype}", "needs a constant lambda that fits a float dtype"
        )
        return None

    def shrink(value: Any, x: Any) -> Any:
        inside = ops.le(ops.abs(primitives.round_to(x, dtype)), ops.constant(bound, dtype))
        return ops.where(inside, ops.constant(0, dtype), value)

    _record.rule("shrink")
    return make_pointwise(shrink)(*broadcast_tensors(value, x))


def _hardshrink(stock: Callable[..., Any], x: ir.TensorBox, lambd: Any = 0.5) -> Any:
    result = _zero_inside("hardshrink", x, x, lambd)
    return stock(x, lambd) if result is None else result


def _backward(op: str, stock: Callable[..., Any], grad: ir.TensorBox, x: ir.TensorBox, lambd: Any) -> Any:
    result = _zero_inside(op, grad, x, lambd)
    return stock(grad, x, lambd) if result is None else result


def _keep(x: torch.Tensor, lambd: Any = 0.5) -> bool:
    return _target.enabled("shrink") and _target.serves(x.device) and isinstance(lambd, int | float)


LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.hardshrink.default: _hardshrink,
    aten.hardshrink_backward.default: functools.partial(_backward, "hardshrink_backward"),
    aten.softshrink_backward.default: functools.partial(_backward, "softshrink_backward"),
}
KEPT_WHOLE: dict[Any, Callable[..., bool]] = {
    aten.hardshrink.default: _keep,
    aten.softshrink_backward.default: lambda grad, x, lambd: _keep(x, lambd),
}
