"""linspace, as a pointwise op that rounds where eager rounds.

Eager casts both ends to the result's dtype, then counts up from the start in the first half and down
from the end in the second. Floats are computed in that dtype, but from torch 2.15 on in float32 at least.
Integers are computed in float32 on a GPU and in float64 on a CPU, and truncated.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import fallback_handler, to_device
from torch._inductor.utils import decode_device
from torch._inductor.virtualized import V, ops
from torch._subclasses.fake_tensor import unset_fake_temporarily

from inductor_ext import _compat, _record, _target
from inductor_ext.fusion import pending
from inductor_ext.problem.dtypes import FLOATS, HALVES

from .math import primitives
from .scalars import as_element

aten = torch.ops.aten

_OVERLOADS = [
    getattr(aten.linspace, name) for name in ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
]
_DTYPES = (*FLOATS, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _keep(start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> bool:
    def real(x: Any) -> bool:
        return (
            not x.is_complex() if isinstance(x, torch.Tensor) else isinstance(x, int | float | torch.SymInt)
        )

    return (
        _target.enabled("linspace")
        and _target.serves(torch.device(device or "cpu"))
        and (dtype is None or dtype in _DTYPES)
        and real(start)
        and real(end)
    )


def _reader(end: Any, dtype: torch.dtype, device: torch.device) -> Callable[[], Any] | None:
    """Returns a function that emits one end as an element of `dtype`. None if the end does not fit."""
    if isinstance(end, ir.TensorBox):
        load = to_device(end, device).make_loader()
        return lambda: primitives.round_to(
            ops.to_dtype(primitives.round_to(load([]), end.get_dtype()), dtype), dtype
        )
    if isinstance(end, sympy.Expr):
        return lambda: ops.to_dtype(_integer(end), dtype)
    value = as_element(end, dtype)
    return None if value is None else lambda: ops.constant(value, dtype)


def _integer(x: sympy.Expr) -> Any:
    return ops.index_expr(x, torch.int64)


def _rounded(x: Any, dtype: torch.dtype) -> Any:
    # The fma hides constants and indices from Inductor, which would fold them without rounding.
    wide = primitives.compute_type(dtype)
    return primitives.round_to(
        ops.fma(ops.to_dtype(x, wide), ops.constant(1, wide), ops.constant(0, wide)), dtype
    )


def _line_in_kernel(start: Any, end: Any, steps: sympy.Expr, dtype: torch.dtype) -> list[Any]:
    """Emits the start, the end and the step in the float type `dtype`."""
    start, end = _rounded(start, dtype), _rounded(end, dtype)
    # Triton's float32 division is approximate. Through float64 it is correctly rounded.
    span, gaps = (ops.to_dtype(_rounded(x, dtype), torch.float64) for x in (end - start, _integer(steps - 1)))
    return [start, end, _rounded(span / gaps, dtype)]


def _line_of_constants(start: Any, end: Any, steps: sympy.Expr, dtype: torch.dtype) -> list[float]:
    """Computes the start, the end and the step now, which leaves code short enough for Inductor to inline."""
    with unset_fake_temporarily():
        first, last, gaps = (torch.tensor(x, dtype=dtype, device="cpu") for x in (start, end, int(steps) - 1))
        return [first.item(), last.item(), ((last - first) / gaps).item()]


def _element(index: sympy.Expr, steps: sympy.Expr, line: Sequence[Any], dtype: torch.dtype) -> Any:
    """Emits element `index` of two or more."""
    start, end, step = line
    first_half = ops.lt(_integer(2 * index + 1), _integer(steps))
    origin = ops.where(first_half, start, end)
    distance = _rounded(ops.where(first_half, _integer(index), _integer(index + 1 - steps)), dtype)
    if dtype in HALVES:
        # Eager rounds the product. As an fma, the compiler cannot contract it with the sum.
        product = ops.fma(step, distance, ops.constant(0, torch.float32))
        return primitives.round_to(primitives.round_to(product, dtype) + origin, dtype)
    return ops.fma(step, distance, origin)


def _working_type(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if not dtype.is_floating_point:
        return torch.float64 if device.type == "cpu" else torch.float32
    return primitives.compute_type(dtype) if _compat.LINSPACE_WIDENS else dtype


def _linspace(op: Any, stock: Callable[..., Any], start: Any, end: Any, steps: Any, **options: Any) -> Any:
    device = decode_device(options.get("device") or "cpu")
    dtype = options.get("dtype") or torch.get_default_dtype()
    first, last = _reader(start, dtype, device), _reader(end, dtype, device)
    if first is None or last is None:
        pending.leave_to_stock("linspace", f"{start} to {end} {dtype}", "an end does not fit the dtype")
        return fallback_handler(op, add_to_fallback_set=False)(start, end, steps, **options)
    steps = sympy.sympify(steps)
    working = _working_type(dtype, device)
    ends = as_element(start, dtype), as_element(end, dtype)
    constants = _line_of_constants(*ends, steps, working) if steps.is_number and None not in ends else []

    def element(index: Sequence[sympy.Expr]) -> Any:
        if steps == 1:
            return first()
        line = [ops.constant(value, primitives.compute_type(working)) for value in constants]
        value = _element(index[0], steps, line or _line_in_kernel(first(), last(), steps, working), working)
        value = ops.to_dtype(value, dtype)
        if V.graph.sizevars.statically_known_geq(steps, 2):
            return value
        return ops.where(ops.eq(_integer(steps), ops.constant(1, torch.int64)), first(), value)

    _record.rule("linspace")
    return ir.Pointwise.create(device=device, dtype=dtype, inner_fn=element, ranges=[steps])


LOWERINGS = {op: functools.partial(_linspace, op) for op in _OVERLOADS}
KEPT_WHOLE = dict.fromkeys(_OVERLOADS, _keep)
