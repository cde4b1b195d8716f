"""Leaves an op to stock when our lowering of it fails."""

from collections.abc import Callable
from typing import Any

from torch._inductor import ir

from inductor_ext import _failure
from inductor_ext.fusion import pending


def guarded(op: str, lower: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `lower`, and `stock` if that fails. Stock's own errors pass through.

    Whatever a failed attempt made has no reader, so Inductor drops it.
    """
    stock_errors: list[Exception] = []

    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except Exception as error:
            stock_errors.append(error)
            raise

    try:
        result = lower(watched, *args, **kwargs)
        _try_out(result)
        return result
    except Exception as error:
        if error in stock_errors:
            raise
        tensors = [arg for arg in args if isinstance(arg, ir.TensorBox)]
        sizes = ", ".join("x".join(map(str, tensor.get_size())) for tensor in tensors)
        pending.leave_to_stock(op, sizes, _failure.fallback_reason(error, "lowering"))
        return stock(*args, **kwargs)


def _try_out(result: Any) -> None:
    """Runs the result's pointwise code once now. Inductor would do so when it is too late to fall back."""
    if isinstance(code := pending.unboxed(result), ir.Pointwise):
        code.inner_fn_opcount()
