"""Convolution and its gradients: the problems, their readers, and their strategies."""

from ..base import Strategy
from . import as_matmul, boxes, direct, gather, phases, resident, sliding, sliding_sums, windows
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

STRATEGIES: tuple[Strategy, ...] = (gather, resident, as_matmul, boxes, sliding, direct)
WEIGHT_GRADIENT: tuple[Strategy, ...] = (windows, sliding_sums)


def strategies_for(geometry: Geometry) -> tuple[Strategy, ...]:
    return (phases,) if geometry.transposed and max(geometry.stride) > 1 else STRATEGIES
