"""digamma and trigamma, which stock leaves to ATen. They are the gradients of lgamma and digamma.

`digamma_` and `special.psi` arrive here as `digamma`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import make_pointwise, to_dtype
from torch._inductor.virtualized import V

from inductor_ext import _target, select
from inductor_ext.templates.parts import maths
from inductor_ext.templates.parts.digamma import digamma
from inductor_ext.templates.parts.trigamma import trigamma

aten = torch.ops.aten

_BY_ORDER = {0: digamma, 1: trigamma}


def _of_order(op: str, order: Any, x: ir.TensorBox) -> ir.TensorBox | None:
    """None if the op must go to ATen."""
    if not _target.may_approximate(x.get_device()):
        return None
    dtype = x.get_dtype()
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    if dtype not in maths.FLOATS:
        select.leave_to_stock(op, str(dtype), f"not a dtype that {op} is defined for")
    elif order not in _BY_ORDER:
        select.leave_to_stock(op, f"order {order} {dtype}", "needs a constant order of 0 or 1")
    else:
        return make_pointwise(lambda value: _BY_ORDER[order](value, dtype))(to_dtype(x, dtype))
    return None


def _digamma(stock: Callable[..., Any], x: ir.TensorBox) -> Any:
    result = _of_order("digamma", 0, x)
    return stock(x) if result is None else result


def _polygamma(stock: Callable[..., Any], order: Any, x: ir.TensorBox) -> Any:
    result = _of_order("polygamma", order, x)
    return stock(order, x) if result is None else result


def over_more_warps(source: str) -> str:
    """The source of the kernel that stock is generating, with several warps to a row if it has our code.

    Stock gives a row of up to 1,024 values to one warp, unrolled. Code as long as ours then spills, and
    outgrows the instruction cache.
    """
    kernel = V.graph.scheduler.current_node
    if not kernel or "@triton_heuristics.persistent_reduction(" not in source or "RSPLIT_SIZE" in source:
        return source
    loops = [node.node for node in kernel.get_nodes() if isinstance(node.node, ir.ComputedBuffer)]
    ours = any(origin.target in LOWERINGS for loop in loops for origin in loop.origins)
    if ours and _target.may_approximate(kernel.get_device()):
        return source.replace("reduction_hint=ReductionHint.INNER", "reduction_hint=ReductionHint.DEFAULT")
    return source


LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten.digamma.default: _digamma,
    aten.polygamma.default: _polygamma,
}
