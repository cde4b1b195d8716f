"""Building blocks for device maths.

Device maths is written in Inductor's `ops`, so it needs no import in the kernel text and runs in any
kernel: stock's pointwise kernels and reductions, our templates, and Gluon.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.virtualized import ops

from inductor_ext.problem.dtypes import HALVES


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def round_to(x: Any, dtype: torch.dtype) -> Any:
    """The value that `x` would have if it were stored. Inductor keeps 16-bit values in float32."""
    if dtype not in HALVES:
        return x
    return ops.to_dtype(ops.to_dtype(x, dtype, use_compute_types=False), torch.float32)


def polynomial(x: Any, coefficients: Sequence[float], dtype: torch.dtype = torch.float32) -> Any:
    """Horner's rule. The coefficients start with the constant term."""
    total = ops.constant(coefficients[-1], dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = ops.fma(total, x, ops.constant(coefficient, dtype))
    return total


def approximate(function: str, x: Any) -> Any:
    """One special-function instruction: "rcp", "ex2" or "lg2". Good to 2^-22; denormals count as 0."""
    return ops.inline_asm_elementwise(
        ops.to_dtype(x, torch.float32), asm=f"{function}.approx.ftz.f32 $0, $1;", constraints="=f,f"
    )
