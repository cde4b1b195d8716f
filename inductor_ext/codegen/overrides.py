"""Code for single ops that is shorter than stock's, or that suits Gluon."""

from typing import Any

import torch
from torch._inductor.codegen.triton import TritonKernelOverrides
from torch._inductor.virtualized import V, ops

from inductor_ext import _switches


def _extreme(name: str, a: Any, b: Any) -> str:
    """Emits a minimum or a maximum as one instruction, where stock's helper takes two or three."""
    dtypes = {getattr(x, "dtype", None) for x in (a, b)}
    if torch.float32 in dtypes and dtypes <= {torch.float32, torch.int32} and not _switches.exact_pointwise():
        return f"tl.{name}({a}, {b}, tl.PropagateNan.ALL)"
    return getattr(TritonKernelOverrides, name)(a, b)


class Overrides(TritonKernelOverrides):
    @classmethod
    def constant(cls, value: Any, dtype: torch.dtype) -> str:
        # A scalar suits any shape, and in Gluon any layout.
        return cls._shaped_constant(value, dtype, shape=[])

    @staticmethod
    def maximum(a: Any, b: Any) -> str:
        return _extreme("maximum", a, b)

    @staticmethod
    def minimum(a: Any, b: Any) -> str:
        return _extreme("minimum", a, b)

    @staticmethod
    def sqrt(x: Any) -> Any:
        kernel = V.kernel
        root = kernel.cse.generate(
            kernel.compute, TritonKernelOverrides.sqrt(x), dtype=x.dtype, shape=x.shape
        )
        kernel.radicands[root] = x
        return root

    @staticmethod
    def reciprocal(x: Any) -> Any:
        """Emits batch norm's 1 / sqrt(x) as one instruction, as accurate as Triton's division alone."""
        if _switches.exact_pointwise() or x not in V.kernel.radicands or x.dtype != torch.float32:
            return TritonKernelOverrides.reciprocal(x)
        return ops.inline_asm_elementwise(
            V.kernel.radicands[x], asm="rsqrt.approx.f32 $0, $1;", constraints="=f,f"
        )
