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


def configs(problem: GemmProblem, epilogue: Epilogue) -> list[Config]:
    if problem.on_tensor_cores:
        raise Unsupported("tensor cores are faster for this dtype")
    run = 0 if V.graph.sizevars.statically_known_leq(problem.k, 2 * _RUN) else _RUN
    tiles = [
        (Tile(*shape).cut_to(problem), warps, share) for shape, warps, share in problem.arch.pointers.tiled
    ]
    return [
        Config(
            name=f"{NAME} {tile}",
            template="matmul/tiled.py.jinja",
            constants=tile.constants,
            warps=warps,
            stages=_STAGES,
            programs=tile.count(problem),
            cycles=cost.estimate(
                problem, epilogue, tile, rate=share * problem.arch.lanes, stages=_STAGES, resident=16 // warps
            ),
            options={"run": run},
        )
        for tile, warps, share in tiles
        # A run needs a second accumulator, for which the largest tile has no registers.
        if not run or tile.m * tile.n < 128 * 128
    ]
