"""mm, addmm, bmm and baddbmm.

Stock lowers each one, so its checks and layout choices all stand. The resulting buffer is tuned later, in the
scheduler, when its strides and its epilogue are known.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir

from inductor_ext import _switches, _target
from inductor_ext._failure import Unsupported
from inductor_ext.fusion import pending
from inductor_ext.problem.matrix import Matrix
from inductor_ext.templates import matmul

from . import common

aten = torch.ops.aten


def _lower(op: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not _target.serves(args[0].get_device()):
        return stock(*args, **kwargs)
    result = common.lower_with_stock(stock, *args, **kwargs)
    a, b = [arg for arg in args if isinstance(arg, ir.IRNode)][-2:]
    problem = functools.partial(_problem, alpha=kwargs.get("alpha", 1), beta=kwargs.get("beta", 1))
    pending.defer(result, pending.PendingOp(op, common.summary(a, b), "cuBLAS", problem, matmul.STRATEGIES))
    return result


def _problem(inputs: Sequence[ir.IRNode], output: ir.Buffer, *, alpha: Any, beta: Any) -> matmul.Problem:
    *addends, a, b = inputs
    device = common.device_for(inputs, output)
    if not all(isinstance(scalar, int | float) for scalar in (alpha, beta)):
        raise Unsupported("alpha or beta is not a real constant")
    if alpha == 0:
        raise Unsupported("alpha is 0, so the product is not needed")
    # With beta 0, eager does not read the bias, so its NaNs do not reach the result.
    bias = Matrix.of(addends[0], broadcast_to=output.get_size()) if addends and beta != 0 else None
    return matmul.Problem(
        a=Matrix.of(a),
        b=Matrix.of(b),
        bias=bias,
        output=Matrix.of(output),
        alpha=float(alpha),
        beta=float(beta),
        tf32=common.takes_tf32(output, device, _switches.matmul_precision()),
        device=device,
    )


LOWERINGS = {
    getattr(aten, op).default: functools.partial(_lower, op) for op in ("mm", "addmm", "bmm", "baddbmm")
}
