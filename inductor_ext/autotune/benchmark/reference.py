"""Stock's kernels for a fusion group, with each product computed in float64 and rounded once."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._inductor.select_algorithm import extern_kernels

from .inputs import Buffers
from .request import BenchmarkRequest, LibraryCall
from .timer import Launch


def _scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *bias: Tensor, **_: Any) -> Tensor:
    return a @ b * scale_a * scale_b + sum(bias)


def _grouped_mm(a: Tensor, b: Tensor, *offsets: Tensor, **_: Any) -> Tensor:
    if not offsets:
        return a @ b
    groups = itertools.pairwise([0, *offsets[0].int().tolist()])
    return torch.cat([a[start:end] @ weights for (start, end), weights in zip(groups, b, strict=True)])


#: For the library calls that do not take float64.
_IN_FLOAT64: dict[str, Callable[..., Tensor]] = {
    "_scaled_mm": _scaled_mm,
    "_grouped_mm": _grouped_mm,
    "_int_mm": torch.mm,
    "_weight_int8pack_mm": lambda x, weight, scale: x @ weight.T * scale,
}


class _InFloat64(LibraryCall):
    def bind(self, built: Mapping[str, Any], buffers: Buffers) -> Launch:
        function = _IN_FLOAT64.get(self.function) or getattr(extern_kernels, self.function)
        return lambda: buffers.view(self.result).copy_(
            function(*(buffers.view(operand).double() for operand in self.operands), **self.options)
        )


def of(stock: BenchmarkRequest) -> BenchmarkRequest:
    steps = (_InFloat64(**vars(step)) if isinstance(step, LibraryCall) else step for step in stock.steps)
    return dataclasses.replace(stock, steps=tuple(steps))
