"""What the lowerings of ops with templates share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.select_algorithm import NoValidChoicesError

from inductor_ext import _target
from inductor_ext._failure import Unsupported
from inductor_ext.autotune import selector
from inductor_ext.problem.device import Device

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def lower_with_stock(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls stock's lowering of an op that our templates may replace. Its kernel is the baseline."""
    # Under force, stock's own templates would be tuned only to be thrown away.
    with inductor_config.patch(
        {"max_autotune": False, "max_autotune_gemm": False} if _target.forced() else {}
    ):
        try:
            return stock(*args, **kwargs)
        except NoValidChoicesError:  # a user's filter may keep none but our choices
            with selector.without_preprocessing():
                return stock(*args, **kwargs)


def summary(a: ir.IRNode, b: ir.IRNode) -> str:
    """The sizes and the dtype of a product, for the report."""
    sizes = [*a.get_size()[:-1], b.get_size()[-1], a.get_size()[-1]]
    return f"{'x'.join(map(str, sizes))} {str(a.get_dtype()).removeprefix('torch.')}"


def device_for(inputs: Sequence[ir.IRNode], output: ir.Buffer) -> Device:
    """Raises `Unsupported` unless the templates take these dtypes on it."""
    dtype = output.get_dtype()
    if any(x.get_dtype() != dtype or x.get_device() != output.get_device() for x in inputs):
        raise Unsupported("the operands and the result differ in dtype or device")
    if dtype not in _DTYPES:
        raise Unsupported(f"no template takes {dtype}")
    device = Device.of(output.get_device())
    if dtype == torch.bfloat16 and device.capability < (8, 0):
        raise Unsupported("bfloat16 needs sm_80 or later")
    return device


def takes_tf32(output: ir.Buffer, device: Device, precision: str) -> bool:
    if output.get_dtype() == torch.float32 and precision not in ("none", "ieee", "tf32"):
        raise Unsupported(f"no template computes float32 as {precision!r}")
    able = output.get_device().type == "cuda" and device.capability >= (8, 0)
    return able and precision == "tf32" and output.get_dtype() == torch.float32
