"""Register tiles on the ordinary float32 units. For exact float32, and for GPUs before sm_80."""

from torch._inductor.virtualized import V

from inductor_ext._failure import Unsupported
from inductor_ext.problem.epilogue import Epilogue

from ..base import Config
from ..heuristics import cost
from ..heuristics.tile import Tile
from .gemm import GemmProblem

NAME = "tiled"

_RUN = 256  # products that are summed before they join the total
_STAGES = 3

# (tile, warps, share of the peak rate)
_TILES = (
    (Tile(128, 128, 16), 8, 0.33),
    (Tile(128, 64, 16), 8, 0.22),
    (Tile(64, 128, 16), 8, 0.22),
    (Tile(64, 64, 16), 4, 0.22),
    (Tile(32, 64, 32), 4, 0.12),
    (Tile(32, 32, 32), 4, 0.115),
    (Tile(16, 32, 32), 2, 0.115),
)


def configs(problem: GemmProblem, epilogue: Epilogue) -> list[Config]:
    if problem.on_tensor_cores:
        raise Unsupported("tensor cores are faster for this dtype")
    run = 0 if V.graph.sizevars.statically_known_leq(problem.k, 2 * _RUN) else _RUN
    tiles = [(tile.cut_to(problem), warps, share) for tile, warps, share in _TILES]
    return [
        Config(
            name=f"{NAME} {tile}",
            template="matmul/tiled.py.jinja",
            constants=tile.constants,
            warps=warps,
            stages=_STAGES,
            programs=tile.count(problem),
            cycles=cost.estimate(
                problem, epilogue, tile, rate=share * cost.LANES, stages=_STAGES, resident=16 // warps
            ),
            options={"run": run},
        )
        for tile, warps, share in tiles
        # A run needs a second accumulator, for which the largest tile has no registers.
        if not run or tile.m * tile.n < 128 * 128
    ]
