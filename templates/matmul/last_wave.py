"""Splits K for the tiles of `pingpong` that would leave most SMs idle in the last wave.

The tiles of the full waves are computed whole. Each other tile has several programs, which take a slice of K
each, and the last of them to finish adds up the sums in a fixed order. With fewer tiles than SMs, as in a
weight's gradient, that is plain split-K.
"""

import dataclasses

import sympy
import torch

from inductor_ext import _switches
from inductor_ext.problem.epilogue import Epilogue

from ..base import Config
from ..heuristics.tile import Tile
from ..parts.split_k import MOST_SPLITS
from .gemm import GemmProblem


def split(config: Config, problem: GemmProblem, epilogue: Epilogue, tile: Tile, rate: float) -> Config | None:
    """The config with its last wave split, if that is estimated to gain.

    `rate` is its multiply-adds a cycle. Its tile must be a power of two wide, and its consumers must
    cooperate: those that take turns need the same length of K for every tile.
    """
    count, sms = tile.count(problem), problem.device.sms
    is_plain = not (problem.offsets or problem.second or epilogue.reduces or epilogue.sums or tile.taps > 1)
    if not (is_plain and count.is_number and problem.k.is_number and problem.sum_dtype == torch.float32):
        return None
    if not (rest := int(count) % sms) or not _switches.allows_split_k(problem.dtype):
        return None
    steps, step = tile.steps(problem), tile.m * tile.n * tile.k / rate

    def saving(sliced: Tile) -> float:
        storing = tile.m * tile.n * 4 / problem.arch.l2_bytes
        return (steps - sliced.steps(problem)) * step - storing - sliced.reduction_cycles(problem.arch)

    counts = {tile.filled_slices(problem, n) for n in range(1, min(sms // rest, MOST_SPLITS) + 1)}
    best = max((dataclasses.replace(tile, splits=n) for n in sorted(counts)), key=saving)
    if saving(best) <= 0:
        return None
    whole, slices = int(count) - rest, rest * best.splits
    return dataclasses.replace(
        config,
        name=f"{config.name} {best.splits}",
        constants={**config.constants, **best.split_constants(problem), "WHOLE": whole, "REST": rest},
        programs=sympy.Integer(min(whole + slices, sms)),
        cycles=config.cycles - saving(best),
        workspace=slices * tile.m * tile.n + 2 * rest * config.constants["CONSUMERS"],
    )
