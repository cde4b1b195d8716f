"""`weight_stationary`, with a max pool over its result.

A tile is a run of pixels in one row. A program walks down the rows, and keeps the maxima of a window's rows
in registers. Then it takes those of neighbouring pixels. Windows of 3 overlap, so tiles do too.
"""

import dataclasses

from inductor_ext._failure import Unsupported
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.pool import MOST_CHANNELS, MaxPool
from inductor_ext.problem.tensor import Tensor

from ..base import Config
from . import weight_stationary
from .problem import Problem

NAME = weight_stationary.NAME

_ROWS = 64  # of a tile
_LEAST_REGISTERS = 160  # of a thread in the Gluon form, which holds two more tiles than without the pool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pooled(Problem):
    pool: MaxPool
    maxima: Tensor
    """The pool's result."""

    @staticmethod
    def of_pool(conv: Problem, pool: MaxPool, maxima: Tensor) -> "Pooled":
        fields = {field.name: getattr(conv, field.name) for field in dataclasses.fields(conv)}
        return Pooled(pool=pool, maxima=maxima, **fields)


def suits(problem: Problem) -> bool:
    is_a_stem = len(problem.axes) == 2 and problem.groups == 1 and problem.channels <= MOST_CHANNELS
    return is_a_stem and problem.output.size[0] == 1 and problem.dtype.itemsize == 2


def configs(problem: Pooled, epilogue: Epilogue) -> list[Config]:
    if problem.maxima.buffer not in epilogue.tma_stores:
        raise Unsupported("the pool's result is not aligned")
    return [
        dataclasses.replace(
            config,
            template="conv/pooled.py.jinja",
            cycles=config.cycles * problem.arch.weight_stationary.pooled,
        )
        for config in weight_stationary.configs(problem, epilogue)
        if config.constants["BLOCK_M"] == _ROWS and _can_pool(config)
    ]


def _can_pool(config: Config) -> bool:
    """The plain form's loop over a window's rows is too short to have stages."""
    if config.gluon:
        return not config.registers or config.registers >= _LEAST_REGISTERS
    return config.constants["STAGES"] == 1
