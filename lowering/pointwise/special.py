"""digamma and trigamma, which stock leaves to ATen. They are the gradients of lgamma and digamma.

`digamma_` and `special.psi` arrive here as `digamma`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import make_pointwise, to_dtype

from inductor_ext import _record, _target
from inductor_ext.fusion import pending
from inductor_ext.problem.dtypes import FLOATS

from .math.digamma import digamma
from .math.trigamma import trigamma

aten = torch.ops.aten

_BY_ORDER = {0: digamma, 1: trigamma}


def _of_order(op: str, order: Any, x: ir.TensorBox) -> ir.TensorBox | None:
    """Lowers polygamma of this order. Returns None if the op must go to ATen."""
    if not _target.may_approximate("digamma", x.get_device()):
        return None
    dtype = x.get_dtype()
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    if dtype not in FLOATS:
        pending.leave_to_stock(op, str(dtype), f"not a dtype that {op} is defined for")
    elif order not in _BY_ORDER:
        pending.leave_to_stock(op, f"order {order} {dtype}", "needs a constant order of 0 or 1")
    else:
        _record.rule("digamma")
        return make_pointwise(lambda value: _BY_ORDER[order](value, dtype))(to_dtype(x, dtype))
    return None


def _digamma(stock: Callable[..., Any], x: ir.TensorBox) -> Any:
    result = _of_order("digamma", 0, x)
    return stock(x) if result is None else result


def _polygamma(stock: Callable[..., Any], order: Any, x: ir.TensorBox) -> Any:
    result = _of_order("polygamma", order, x)
    return stock(order, x) if result is None else result


LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.digamma.default: _digamma,
    aten.polygamma.default: _polygamma,
}
