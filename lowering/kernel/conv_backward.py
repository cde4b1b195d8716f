"""The gradients of a convolution.

Stock lowers the op to one library call for both. We take that call's operands and layouts, and make a call
for each, so that each is tuned by itself and can take an epilogue. Stock has made the bias's gradient a sum.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext import _compat, _patches, _record, _target
from inductor_ext.fusion import pending
from inductor_ext.problem.tensor import Tensor
from inductor_ext.templates import conv
from inductor_ext.templates.conv import Geometry
from inductor_ext.templates.matmul.gemm import GemmProblem

from .conv import arithmetic, geometry_of, summary

aten = torch.ops.aten

_HALVES = "convolution_data_gradient", "convolution_weight_gradient"


def _call_for_one(which: int, *operands: torch.Tensor, **geometry: Any) -> torch.Tensor:
    wanted = [which == 0, which == 1, False]
    return aten.convolution_backward.default(*operands, None, **geometry, output_mask=wanted)[which]


for _which, _name in enumerate(_HALVES):
    setattr(_patches.EXTERN_KERNELS.stock, _name, functools.partial(_call_for_one, _which))


class _Half(ir.ExternKernelAlloc):
    def codegen(self, wrapper: Any) -> None:
        wrapper.add_import_once("import inductor_ext")  # so that the code runs by itself too
        super().codegen(wrapper)


def _lower(stock: Callable[..., Any], grad: Any, x: Any, weight: Any, bias_sizes: Any, *options: Any) -> Any:
    if not (_target.enabled("split_gradients") and _target.serves(x.get_device())):
        return stock(grad, x, weight, bias_sizes, *options)
    results = _compat.one_call_for_both_gradients(stock)(grad, x, weight, bias_sizes, *options)
    geometry, results = geometry_of(weight, *options[:-1]), list(results)
    words = summary(x, weight, geometry)
    outputs = {which: result.data.data for which, result in enumerate(results[:2]) if result is not None}
    if reason := _why_left_whole(list(outputs.values())):
        pending.leave_to_stock("convolution_backward", words, reason)
        return results
    _record.rule("split_gradients")
    for which, output in outputs.items():
        half = _Half(
            output.get_layout(),
            output.inputs[0].inputs,
            kwargs=dataclasses.asdict(geometry),
            python_kernel_name=f"extern_kernels.{_HALVES[which]}",
        )
        problem = functools.partial(_weight_gradient if which else _data_gradient, geometry)
        strategies = conv.WEIGHT_GRADIENT if which else conv.strategies_for(geometry.backwards)
        pending.defer(half, pending.PendingOp(_HALVES[which], words, "cuDNN", problem, strategies))
        results[which] = ir.TensorBox.create(half)
    return results


def _why_left_whole(outputs: Sequence[ir.IRNode]) -> str | None:
    if V.graph.cpp_wrapper or V.graph.fx_wrapper:
        return "only the Python wrapper can call for one gradient at a time"
    if not all(isinstance(output, ir.MultiOutput) for output in outputs):
        return "stock rewrites it into other ops"
    if len(outputs) > 1:
        layouts = [node.get_layout() for node in (*outputs, *outputs[0].inputs[0].inputs[:2])]
        if not (all(map(_channels_last, layouts)) or all(layout.is_contiguous() for layout in layouts)):
            return "the library would copy its operands into another layout, once for each gradient"
    return None


def _channels_last(layout: ir.Layout) -> bool:
    size, stride = ([values[0], *values[2:], values[1]] for values in (layout.size, layout.stride))
    return ir.is_contiguous_strides_for_shape(stride, size)


def _data_gradient(geometry: Geometry, inputs: Sequence[ir.IRNode], output: ir.Buffer) -> GemmProblem:
    settings = arithmetic(inputs, output)
    grad, _, weight = map(Tensor.of, inputs)
    return conv.problem_of(grad, weight, Tensor.of(output), geometry.backwards, **settings)


def _weight_gradient(geometry: Geometry, inputs: Sequence[ir.IRNode], output: ir.Buffer) -> GemmProblem:
    settings = arithmetic(inputs, output)
    grad, x, _ = map(Tensor.of, inputs)
    image, result = (grad, x) if geometry.transposed else (x, grad)
    return conv.WeightGradient.of(conv.Problem.of(image, Tensor.of(output), result, geometry, **settings))


LOWERINGS = {aten.convolution_backward.default: _lower}
