"""digamma, which stock leaves to ATen. `digamma_` and `special.psi` arrive here as `digamma`."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import make_pointwise, to_dtype

from inductor_ext import _target, select
from inductor_ext.templates.parts import maths
from inductor_ext.templates.parts.digamma import digamma

aten = torch.ops.aten


def _digamma(stock: Callable[..., Any], x: ir.TensorBox) -> Any:
    if not _target.serves(x.get_device()):
        return stock(x)
    dtype = x.get_dtype()
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    if dtype not in maths.FLOATS:
        select.leave_to_stock("digamma", str(dtype), "not a dtype that digamma is defined for")
        return stock(x)
    return make_pointwise(lambda value: digamma(value, dtype))(to_dtype(x, dtype))


def _polygamma(stock: Callable[..., Any], order: Any, x: ir.TensorBox) -> Any:
    if order == 0:
        return _digamma(lambda x: stock(order, x), x)
    return stock(order, x)


LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.digamma.default: _digamma,
    aten.polygamma.default: _polygamma,
}
