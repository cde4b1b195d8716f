"""Activations for results that are stored in 16 bits.

In an epilogue the instruction count decides the speed. Each of these is within 3e-5 of the exact value,
relatively, or 2e-7 absolutely: an eighth of what a float16 can resolve, or less.
"""

import math
from typing import Any

import torch
from torch._inductor.virtualized import ops

from .primitives import approximate, polynomial

_LOG2_E = math.log2(math.e)

# log2 of the normal distribution's tail beyond t: a minimax fit on [0, 6]. It falls steadily from there on.
_LOG2_TAIL = (-1.0, -1.150623213, -0.4609202356, -0.05074090776, 0.006623461233, -0.0004085393628)


def _constant(value: float) -> Any:
    return ops.constant(value, torch.float32)


def _logistic(exponent: Any) -> Any:
    """1 / (1 + 2^exponent)"""
    return approximate("rcp", approximate("ex2", exponent) + _constant(1))


def sigmoid(x: Any) -> Any:
    return _logistic(x * _constant(-_LOG2_E))


def silu(x: Any) -> Any:
    return x * sigmoid(x)


def tanh(x: Any) -> Any:
    # Near 0 the formula cancels, and x itself is closer.
    far = ops.fma(_logistic(x * _constant(2 * _LOG2_E)), _constant(-2), _constant(1))
    return ops.where(ops.lt(ops.abs(x), _constant(2**-7)), x, far)


def _normal_cdf(x: Any) -> Any:
    tail = approximate("ex2", polynomial(ops.abs(x), _LOG2_TAIL))
    return ops.where(ops.gt(x, _constant(0)), _constant(1) - tail, tail)


def gelu(x: Any) -> Any:
    return x * _normal_cdf(x)


def gelu_slope(x: Any) -> Any:
    """The derivative of GELU. Its two terms cancel near -0.75, so there it is only within 1e-5 absolutely."""
    density = approximate("ex2", polynomial(x * x, (-math.log2(2 * math.pi) / 2, -_LOG2_E / 2)))
    return ops.fma(x, density, _normal_cdf(x))


def gelu_tanh(x: Any) -> Any:
    """x * (1 + tanh(u)) / 2, which is x * sigmoid(2u)."""
    scale = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    return x * _logistic(x * polynomial(x * x, (scale, scale * 0.044715)))
