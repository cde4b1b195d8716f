"""Convolution, plain and transposed.

As with matmul, stock lowers it and the result is tuned in the scheduler. Stock adds the bias in a pointwise
op of its own, to the rounded result, as eager does. So the bias reaches our kernels as part of the epilogue.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings
from torch._inductor.utils import pad_listlike
from torch._inductor.virtualized import V

from inductor_ext import _switches, _target
from inductor_ext.fusion import pending
from inductor_ext.problem.tensor import Tensor
from inductor_ext.templates import conv
from inductor_ext.templates.conv import Geometry
from inductor_ext.templates.matmul.gemm import GemmProblem

from ..layout import conv3d, conv_input
from . import common

aten = torch.ops.aten


def _lower(stock: Callable[..., Any], x: Any, weight: Any, bias: Any, *options: Any, **named: Any) -> Any:
    if not _target.serves(x.get_device()):
        return stock(x, weight, bias, *options, **named)
    if bias is not None and x.get_device().type == "cpu":  # where stock would leave it inside the call
        channels = lowerings[aten.view](bias, [-1] + [1] * (len(weight.get_size()) - 2))
        return lowerings[aten.add](_lower(stock, x, weight, None, *options, **named), channels)
    geometry = geometry_of(weight, *options, **named)
    x, weight = conv3d.operands(x, weight, geometry)
    before = len(V.graph.operations)
    result = common.lower_with_stock(stock, x, weight, bias, *options, **named)
    kernels = [
        op for op in V.graph.operations[before:] if isinstance(op, ir.InputsKernel | ir.TemplateBuffer)
    ]
    problem = functools.partial(_problem, geometry)
    pending_op = pending.PendingOp(
        "convolution", summary(x, weight, geometry), "cuDNN", problem, conv.strategies_for(geometry)
    )
    pending.defer(kernels[-1] if kernels else None, pending_op)
    if kernels and len(x.get_size()) == 4:
        conv_input.transpose_apart(kernels[-1].inputs[0])
    return result


def geometry_of(
    weight: ir.IRNode,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Geometry:
    sizevars, rank = V.graph.sizevars, len(weight.get_size()) - 2

    def static(values: Sequence[int]) -> tuple[int, ...]:
        return tuple(sizevars.guard_int_seq(pad_listlike(values, rank)))

    steps = static(stride), static(padding), static(dilation)
    return Geometry(*steps, transposed, static(output_padding), sizevars.guard_int(groups))


def summary(x: ir.IRNode, weight: ir.IRNode, geometry: Geometry) -> str:
    def crossed(sizes: Sequence[Any]) -> str:
        return "x".join(map(str, sizes))

    steps = {"stride": geometry.stride, "dilation": geometry.dilation}
    words = [f"{crossed(x.get_size())} * {crossed(weight.get_size())}"] + ["transposed"] * geometry.transposed
    words += [f"{name} {crossed(values)}" for name, values in steps.items() if max(values) > 1]
    words += [f"groups {geometry.groups}"] * (geometry.groups > 1)
    return " ".join([*words, str(x.get_dtype()).removeprefix("torch.")])


def arithmetic(inputs: Sequence[ir.IRNode], output: ir.Buffer) -> dict[str, Any]:
    """Returns a convolution problem's `device` and `tf32`, as keyword arguments."""
    device = common.device_for(inputs, output)
    return {"device": device, "tf32": common.takes_tf32(output, device, _switches.convolution_precision())}


def _problem(geometry: Geometry, inputs: Sequence[ir.IRNode], output: ir.Buffer) -> GemmProblem:
    settings = arithmetic(inputs, output)
    x, weight = map(Tensor.of, inputs)
    return conv.problem_of(x, weight, Tensor.of(output), geometry, **settings)


LOWERINGS = {aten.convolution.default: _lower}
