"""Programs that stay on their SM and take tile after tile, reading and writing through TMA."""

from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.tensor import at_most

from ..base import Config
from ..heuristics import cost
from ..heuristics.tile import Tile
from .problem import Problem

NAME = "persistent"

_BARRIERS = 1024  # bytes of shared memory, with the room in which descriptors are built


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    problem.require_tensor_cores(since=(9, 0))
    problem.require_tma()
    device, fitted, found = problem.device, problem.arch.persistent, []
    for shape, piece, warps, resident, share in fitted.tiles:
        tile = Tile(*shape).scaled_to(problem)
        room = min(device.shared_per_program, device.shared_per_sm // resident - 1024) - _BARRIERS
        room -= tile.m * piece * _staging_bytes(problem, epilogue)
        stages = min(5, room // tile.stage_bytes(problem) - (1 if problem.tf32 else 0))
        if stages < 3 or (tile.m * tile.n > 128 * 128 and not problem.fast_accum):
            continue
        rate = share * cost.peak_rate(problem) / (problem.arch.tf32_rounding if problem.tf32 else 1)
        found.append(
            Config(
                name=f"{NAME} {tile} {warps} warps",
                template="matmul/persistent.py.jinja",
                constants={**tile.constants, "PIECE_N": piece},
                warps=warps,
                stages=stages,
                programs=at_most(tile.count(problem), resident * device.sms),
                cycles=cost.estimate(
                    problem, epilogue, tile, rate=rate, stages=stages, resident=resident, setup=fitted.setup
                ),
            )
        )
    return found


def _staging_bytes(problem: Problem, epilogue: Epilogue) -> int:
    """The bytes of shared memory that one element of a piece passes through."""
    by_tma = epilogue.tma_stores
    by_pointer = [*epilogue.tile_loads, *(store for store in epilogue.stores if store.buffer not in by_tma)]
    bias = [problem.bias.dtype.itemsize] if problem.bias and all(problem.bias.stride[1:]) else []
    relaid = max([0, *bias, *(access.itemsize for access in by_pointer)])
    return relaid + sum(dtype.itemsize for dtype in {matrix.dtype for matrix in by_tma.values()})
