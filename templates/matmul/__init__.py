"""Matmul: the problem, and one strategy per template."""

from ..strategy import Strategy
from . import persistent, pingpong, simple, tensor_core, tiled
from .problem import Problem

__all__ = ["STRATEGIES", "Problem"]

STRATEGIES: tuple[Strategy, ...] = (simple, tiled, tensor_core, persistent, pingpong)
