"""Multiplies and adds element by element. For problems too thin to fill a tensor core's tile."""

from torch._inductor.runtime.runtime_utils import next_power_of_2

from inductor_ext._failure import Unsupported
from inductor_ext.problem.epilogue import Epilogue

from ..base import Config
from ..heuristics import cost
from ..heuristics.tile import Tile
from .problem import Problem

NAME = "simple"

_THIN = 32
_PRODUCTS = 4096  # in registers at once


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    _, m, n, k = problem.hints
    if min(m, n, k) > _THIN:
        raise Unsupported(f"no side is {_THIN} or shorter")
    tiles = [(_fit(m, n, k, depth), 4, False) for depth in (16, 128, 1024)]
    # One row against a long matrix: memory is fastest when each program streams whole runs of weights.
    if m == 1 and k >= 1024:
        tiles[-1] = _fit(m, n, k, _PRODUCTS), 8, True
    return [
        Config(
            name=f"{NAME} {tile}{' streamed' * streamed}",
            template="matmul/simple.py.jinja",
            constants=tile.constants,
            warps=warps,
            stages=1,
            programs=tile.count(problem),
            cycles=cost.estimate(
                problem,
                epilogue,
                tile,
                rate=problem.arch.pointers.simple_share * problem.arch.lanes,
                stages=1,
                resident=8,
                # A first operand that every program shares comes from L1.
                load_rate=problem.arch.l2_bytes * (1 + tile.m / tile.n if m <= tile.m else 1),
            ),
            options={"streamed": streamed},
        )
        for tile, warps, streamed in tiles
    ]


def _fit(m: int, n: int, k: int, depth: int) -> Tile:
    """The squarest tile that is at most `depth` deep and fits the registers."""
    m, n, k = next_power_of_2(m), next_power_of_2(n), min(next_power_of_2(k), depth)
    while m * n * max(k, 2) > _PRODUCTS:
        m, n = (m // 2, n) if m >= n else (m, n // 2)
    return Tile(m, n, k)
