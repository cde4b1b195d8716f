"""mm, addmm, bmm and baddbmm.

Stock lowers each one, so its checks and layout choices all stand. We then enter the resulting buffer
for a race, which takes place in the scheduler, when its strides and its epilogue are known.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir

from inductor_ext import _target, select
from inductor_ext.templates import matmul
from inductor_ext.templates.device import Device
from inductor_ext.templates.matrix import Matrix
from inductor_ext.templates.strategy import Refusal

aten = torch.ops.aten

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def _lower(op: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not _target.serves(args[0].get_device()):
        return stock(*args, **kwargs)
    # Under force, stock's own templates would be tuned only to be thrown away.
    with inductor_config.patch(
        {"max_autotune": False, "max_autotune_gemm": False} if _target.forced() else {}
    ):
        result = stock(*args, **kwargs)
    a, b = [arg for arg in args if isinstance(arg, ir.IRNode)][-2:]
    sizes = [*a.get_size()[:-1], b.get_size()[-1], a.get_size()[-1]]
    summary = f"{'x'.join(map(str, sizes))} {str(a.get_dtype()).removeprefix('torch.')}"
    problem = functools.partial(_problem, alpha=kwargs.get("alpha", 1), beta=kwargs.get("beta", 1))
    select.enter(result, op, summary, problem, matmul.STRATEGIES)
    return result


def _problem(inputs: Sequence[ir.IRNode], output: ir.Buffer, *, alpha: Any, beta: Any) -> matmul.Problem:
    *addends, a, b = inputs
    dtype = output.get_dtype()
    if any(x.get_dtype() != dtype or x.get_device() != output.get_device() for x in inputs):
        raise Refusal("the operands and the result differ in dtype or device")
    if dtype not in _DTYPES:
        raise Refusal(f"no template takes {dtype}")
    if not all(isinstance(scalar, int | float) for scalar in (alpha, beta)):
        raise Refusal("alpha or beta is not a real constant")
    if alpha == 0:
        raise Refusal("alpha is 0, so the product is not needed")
    device = Device.of(output.get_device())
    if dtype == torch.bfloat16 and device.capability < (8, 0):
        raise Refusal("bfloat16 needs sm_80 or later")
    # With beta 0, eager does not read the bias, so its NaNs do not reach the result.
    bias = Matrix.of(addends[0], broadcast_to=output.get_size()) if addends and beta != 0 else None
    tf32 = output.get_device().type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return matmul.Problem(
        a=Matrix.of(a),
        b=Matrix.of(b),
        bias=bias,
        output=Matrix.of(output),
        alpha=float(alpha),
        beta=float(beta),
        tf32=tf32 and dtype == torch.float32 and device.capability >= (8, 0),
        device=device,
    )


LOWERINGS = {
    getattr(aten, op).default: functools.partial(_lower, op) for op in ("mm", "addmm", "bmm", "baddbmm")
}
