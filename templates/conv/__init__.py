"""Convolution: the problem, its readers, and its strategies."""

from ..strategy import Strategy
from . import as_matmul, boxes, direct, gather, resident, sliding
from .problem import Problem

__all__ = ["STRATEGIES", "Problem"]

STRATEGIES: tuple[Strategy, ...] = (gather, resident, as_matmul, boxes, sliding, direct)
