"""One tile per program on tensor cores, with operands read by pointers. Takes any strides and alignment."""

from ..epilogue import Epilogue
from ..strategy import Config
from . import cost
from .cost import Tile
from .problem import Problem

NAME = "tensor_core"

_UNALIGNED_BYTES = 16  # per SM and cycle

# (tile for 16-bit operands, warps, stages at most, share of the peak rate)
_TILES = (
    (Tile(128, 256, 64), 8, 3, 0.8),
    (Tile(128, 128, 64), 8, 3, 0.75),
    (Tile(128, 128, 32), 8, 4, 0.7),
    (Tile(128, 64, 64), 4, 4, 0.65),
    (Tile(64, 128, 64), 4, 4, 0.65),
    (Tile(128, 64, 32), 4, 3, 0.55),
    (Tile(64, 64, 64), 4, 5, 0.5),
    (Tile(64, 64, 32), 4, 3, 0.45),
    (Tile(64, 32, 128), 4, 5, 0.35),
    (Tile(32, 64, 128), 4, 5, 0.25),
    (Tile(32, 32, 32), 2, 3, 0.2),
    (Tile(16, 64, 128), 4, 5, 0.2),
    (Tile(32, 32, 128), 4, 5, 0.2),
    (Tile(16, 32, 256), 2, 4, 0.1),
    (Tile(16, 16, 256), 2, 5, 0.1),
)


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    problem.require_tensor_cores(since=(8, 0))
    device, found = problem.device, []
    # Loads that TMA could not make are too narrow to be copied asynchronously.
    aligned = not (problem.a.why_not_tma() or problem.b.why_not_tma())
    for tile, warps, most, share in _TILES:
        tile = Tile(tile.m, tile.n, tile.k * 2 // problem.dtype.itemsize).cut_to(problem)
        warps = min(warps, max(2, tile.m * tile.n // 256))
        # Rounding to TF32 sends each block through shared memory once more.
        spare = 1 if problem.tf32 else 0
        stages = min(most, device.shared_per_program // tile.stage_bytes(problem) - spare)
        if stages < 2 or (tile.m * tile.n > 128 * 128 and (problem.tf32 or not aligned)):
            continue
        by_registers = 65536 // (tile.m * tile.n + 64 * 32 * warps)
        resident = min(by_registers, device.programs_per_sm((stages + spare) * tile.stage_bytes(problem)))
        rate = share * cost.peak_rate(problem) / (3 if problem.tf32 else 1)
        found.append(
            Config(
                name=f"{NAME} {tile}",
                template="matmul/tensor_core.py.jinja",
                constants=tile.constants,
                warps=warps,
                stages=stages,
                programs=tile.count(problem),
                cycles=cost.estimate(
                    problem,
                    epilogue,
                    tile,
                    rate=rate,
                    stages=stages if aligned else 1,
                    resident=resident,
                    load_rate=cost.L2_BYTES if aligned else _UNALIGNED_BYTES,
                ),
            )
        )
    return found
