"""Forward convolution.

As with matmul, stock lowers it and we enter the result for a race. Stock adds the bias in a pointwise op of
its own, to the rounded result, as eager does. So the bias reaches our kernels as part of the epilogue.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings
from torch._inductor.utils import pad_listlike
from torch._inductor.virtualized import V

from inductor_ext import _target, select
from inductor_ext.templates import conv
from inductor_ext.templates.strategy import Refusal
from inductor_ext.templates.tensor import Tensor

from . import templated

aten = torch.ops.aten


def _lower(stock: Callable[..., Any], x: Any, weight: Any, bias: Any, *options: Any, **named: Any) -> Any:
    if not _target.serves(x.get_device()):
        return stock(x, weight, bias, *options, **named)
    if bias is not None and x.get_device().type == "cpu":  # where stock would leave it inside the call
        channels = lowerings[aten.view](bias, [-1] + [1] * (len(weight.get_size()) - 2))
        return lowerings[aten.add](_lower(stock, x, weight, None, *options, **named), channels)
    before = len(V.graph.operations)
    with templated.untuned_if_forced():
        result = stock(x, weight, bias, *options, **named)
    kernels = [
        op for op in V.graph.operations[before:] if isinstance(op, ir.InputsKernel | ir.TemplateBuffer)
    ]
    select.enter(kernels[-1] if kernels else None, _entry(x, weight, *options, **named))
    return result


def _entry(
    x: ir.IRNode,
    weight: ir.IRNode,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> select.Entry:
    sizevars, rank = V.graph.sizevars, len(weight.get_size()) - 2
    steps = {
        name: tuple(sizevars.guard_int_seq(pad_listlike(values, rank)))
        for name, values in (("stride", stride), ("padding", padding), ("dilation", dilation))
    }
    groups = sizevars.guard_int(groups)
    words = [f"{_crossed(x.get_size())} * {_crossed(weight.get_size())}"]
    words += [f"{name} {_crossed(steps[name])}" for name in ("stride", "dilation") if max(steps[name]) > 1]
    words += [f"groups {groups}"] * (groups > 1) + [str(x.get_dtype()).removeprefix("torch.")]

    problem = functools.partial(_problem, transposed=transposed, groups=groups, **steps)
    return select.Entry("convolution", " ".join(words), "cuDNN", problem, conv.STRATEGIES)


def _crossed(sizes: Sequence[Any]) -> str:
    return "x".join(map(str, sizes))


def _problem(
    inputs: Sequence[ir.IRNode], output: ir.Buffer, *, transposed: bool, groups: int, **steps: Sequence[int]
) -> conv.Problem:
    if transposed:
        raise Refusal("no template takes a transposed convolution")
    device = templated.device_for(inputs, output)
    # Without cuDNN, PyTorch's convolution is a matmul, and follows that setting.
    library = torch.backends.cudnn.conv if torch.backends.cudnn.enabled else torch.backends.cuda.matmul
    tf32 = templated.takes_tf32(output, device, library.fp32_precision)
    x, weight = map(Tensor.of, inputs)
    return conv.Problem.of(x, weight, Tensor.of(output), groups=groups, tf32=tf32, device=device, **steps)


LOWERINGS = {aten.convolution.default: _lower}
