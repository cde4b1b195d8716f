"""How long cuDNN takes for a convolution, in cycles. It is further from the GPU's limits than cuBLAS is."""

from typing import TYPE_CHECKING

import sympy

from inductor_ext._sizes import hint
from inductor_ext.problem.tensor import TMA_ALIGNMENT

from . import cost

if TYPE_CHECKING:
    from ..conv.problem import Problem


def forward(conv: "Problem") -> float:
    has_idle_columns = conv.taps > 1 and conv.groups == 1 and conv.on_tensor_cores
    share = min(1, hint(conv.n) / conv.arch.vendor.conv_outputs) if has_idle_columns else 1
    return _with_start(conv, max(_usual(conv, share), _generic(conv)))


def weight_gradient(conv: "Problem") -> float:
    return _with_start(conv, _usual(conv, share=1))


def _with_start(conv: "Problem", cycles: float) -> float:
    return conv.arch.launch + conv.arch.vendor.conv_start + cycles


def _usual(conv: "Problem", share: float) -> float:
    """One of its specialised kernels, at this share of the peak rate."""
    ideal, fitted = cost.vendor(conv, share) - conv.arch.launch, conv.arch.vendor
    if conv.depthwise:
        return fitted.depthwise * cost.smooth_max(ideal, _without_tensor_cores(conv))
    vector = TMA_ALIGNMENT // conv.dtype.itemsize
    if conv.channels % vector or (conv.taps == 1 and hint(conv.n) % vector):  # it pads them first
        return max(fitted.conv_padded * ideal, _on_padded_image(conv, vector))
    return ideal * (fitted.conv_taps if conv.taps > 1 else 1)


def _without_tensor_cores(conv: "Problem") -> float:
    return hint(conv.products) / (conv.arch.vendor.depthwise_rate * conv.device.sms)


def _on_padded_image(conv: "Problem", vector: int) -> float:
    """Where it pads a few channels, such as RGB, to one vector, and multiplies the zeros too."""
    if conv.exact_fp32 or conv.groups != 1 or conv.channels >= vector:
        return 0
    rate = conv.device.sms * conv.arch.vendor.conv_narrow_share * cost.peak_rate(conv)
    return hint(conv.products) * vector / conv.channels / rate


def _generic(conv: "Problem") -> float:
    """The kernel that a grouped convolution gets if no specialised one fits it, or else 0."""
    fitted = conv.arch.vendor
    if not conv.depthwise:
        odd = conv.channels < fitted.conv_group_channels and conv.channels.bit_count() != 1
        return _without_tensor_cores(conv) if conv.groups > 1 and odd else 0
    if len(conv.axes) != 2 or not conv.channels_last:
        return 0
    down, across = conv.axes
    if down.taps == across.taps and conv.n == 1 and (conv.taps > 1 or across.stride == 1):
        return 0
    outputs = hint(sympy.prod(conv.output.size))
    return outputs * (fitted.direct_output + conv.taps * fitted.direct_tap) / conv.device.sms
