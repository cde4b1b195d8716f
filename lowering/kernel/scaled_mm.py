"""`_scaled_mm`, `_int_mm` and `_weight_int8pack_mm`.

As with matmul, stock lowers each and the result is tuned in the scheduler. Stock makes the last of them out
of a cast, a matmul and a scale, as torchao leaves those.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir

from inductor_ext import _target
from inductor_ext._failure import Unsupported
from inductor_ext.fusion import pending
from inductor_ext.problem.device import Device
from inductor_ext.problem.matrix import Matrix
from inductor_ext.problem.tensor import equal
from inductor_ext.templates import matmul

from . import common

aten = torch.ops.aten

_OPERANDS = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
_RESULTS = (torch.int32, torch.float32, torch.float16, torch.bfloat16)


def _lower(op: str, stock: Callable[..., Any], a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    if not _target.serves(a.get_device()):
        return stock(a, b, *args, **kwargs)
    result = common.lower_with_stock(stock, a, b, *args, **kwargs)
    names = "scale_a", "scale_b", "bias", "scale_result", "out_dtype", "use_fast_accum"
    fast = op == "_int_mm" or bool((dict(zip(names, args, strict=False)) | kwargs).get("use_fast_accum"))
    problem = functools.partial(_problem, fast_accum=fast)
    pending.defer(result, pending.PendingOp(op, common.summary(a, b), "cuBLAS", problem, matmul.EIGHT_BIT))
    return result


def _problem(inputs: Sequence[ir.IRNode], output: ir.Buffer, *, fast_accum: bool) -> matmul.Problem:
    (a, b), scales, biases = inputs[:2], inputs[2:4], inputs[4:]
    if a.get_dtype() not in _OPERANDS or b.get_dtype() not in _OPERANDS or output.get_dtype() not in _RESULTS:
        raise Unsupported(f"no template makes {output.get_dtype()} of {a.get_dtype()} and {b.get_dtype()}")
    if any(x.get_device() != output.get_device() for x in inputs):
        raise Unsupported("the operands and the result differ in device")
    m, n = output.get_size()
    for scale, shape in zip(scales, ([m, 1], [1, n]), strict=False):
        size = scale.get_size()
        per_line = len(size) == 2 and all(map(equal, size, shape))
        if scale.get_dtype() != torch.float32 or not (per_line or equal(scale.get_numel(), 1)):
            raise Unsupported("its scales are neither for the whole tensor nor for each row")
    return matmul.Problem(
        a=Matrix.of(a),
        b=Matrix.of(b),
        scales=tuple(Matrix.of(scale, broadcast_to=(m, n)) for scale in scales),
        bias=_bias(biases[0], output) if biases else None,
        output=Matrix.of(output),
        fast_accum=fast_accum,
        tf32=False,
        device=Device.of(output.get_device()),
    )


def _bias(bias: ir.IRNode, output: ir.Buffer) -> Matrix:
    if not equal(bias.get_size()[-1], output.get_size()[1]):
        raise Unsupported("its bias is not one row")
    return Matrix.of(bias, broadcast_to=output.get_size())


def _lower_weight_only(stock: Callable[..., Any], x: Any, weight: Any, scale: Any) -> Any:
    result = stock(x, weight, scale)
    if _target.serves(x.get_device()):
        summary = f"{common.summary(x, ir.PermuteView.create(weight, [1, 0]))} by int8"
        pending.defer(
            result, pending.PendingOp("_weight_int8pack_mm", summary, "ATen", _weight_only, matmul.WIDENED)
        )
    return result


def _weight_only(inputs: Sequence[ir.IRNode], output: ir.Buffer) -> matmul.Problem:
    x, weight, scale = inputs
    if x.get_dtype().itemsize != 2:
        raise Unsupported("no template takes 8-bit weights with float32")
    return matmul.Problem(
        a=Matrix.of(x),
        b=Matrix.of(weight).transposed,
        scales=(Matrix.of(scale, broadcast_to=output.get_size()),),
        output=Matrix.of(output),
        tf32=False,
        device=common.device_for([x], output),
    )


LOWERINGS: dict[Any, Callable[..., Any]] = {
    aten._scaled_mm.default: functools.partial(_lower, "_scaled_mm"),
    aten._int_mm.default: functools.partial(_lower, "_int_mm"),
    aten._weight_int8pack_mm.default: _lower_weight_only,
}
