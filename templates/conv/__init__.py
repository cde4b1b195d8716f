"""Convolution and its gradients: the problems, their operand loaders, and their strategies."""

from ..base import Strategy
from . import (
    bf16x6,
    conv1x1,
    depthwise,
    depthwise_nhwc,
    dgrad_strided,
    dgrad_strided_tma,
    implicit_gemm,
    implicit_gemm_halo,
    implicit_gemm_tma,
    weight_stationary,
    wgrad,
    wgrad_depthwise,
    wgrad_tma,
)
from .geometry import Geometry
from .problem import Problem
from .transposed import problem_of
from .weight_gradient import WeightGradient

__all__ = [
    "STRATEGIES",
    "WEIGHT_GRADIENT",
    "Geometry",
    "Problem",
    "WeightGradient",
    "problem_of",
    "strategies_for",
]

STRATEGIES: tuple[Strategy, ...] = (
    implicit_gemm,
    weight_stationary,
    conv1x1,
    implicit_gemm_tma,
    implicit_gemm_halo,
    depthwise_nhwc,
    depthwise,
    bf16x6,
)
STRIDED_DGRAD: tuple[Strategy, ...] = (dgrad_strided, dgrad_strided_tma, bf16x6)
WEIGHT_GRADIENT: tuple[Strategy, ...] = (wgrad, wgrad_tma, wgrad_depthwise, bf16x6)


def strategies_for(geometry: Geometry) -> tuple[Strategy, ...]:
    has_phases = geometry.transposed and max(geometry.stride) > 1
    return STRIDED_DGRAD if has_phases else STRATEGIES
