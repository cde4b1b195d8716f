"""One tile per program on tensor cores, with operands read by pointers. Takes any strides and alignment."""

from collections.abc import Sequence

from inductor_ext._failure import Unsupported
from inductor_ext.problem.device import REGISTERS
from inductor_ext.problem.epilogue import Epilogue

from ..base import Config
from ..heuristics import cost
from ..heuristics.column_reduction import with_more_tiles
from ..heuristics.tile import Tile
from .gemm import GemmProblem

NAME = "tensor_core"

_UNALIGNED_BYTES = 16  # per SM and cycle
_ONES = 16  # columns that the template multiplies the first operand by, to sum it
_SCATTERING = 5  # cycles for an element that is loaded or stored alone
_EIGHT_WARPS = 1.08  # times the estimate: few such programs share an SM, so little hides their waits

#: (tile for 16-bit operands, warps, stages at most, share of the peak rate)
Tiles = Sequence[tuple[Tile, int, int, float]]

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
    (Tile(32, 32, 32), 2, 3, 0.2),
)


def configs(
    problem: GemmProblem, epilogue: Epilogue, tiles: Tiles = _TILES, split: bool = False
) -> list[Config]:
    """With `split`, each tile's K is shared by as many programs as it takes to fill the GPU."""
    problem.require_tensor_cores(since=(8, 0))
    device, found = problem.device, []
    aligned = problem.aligned  # narrower loads cannot be copied asynchronously
    # A sum ties the tile to one layout. Otherwise Triton gives each load and store its own.
    scattered = epilogue.scattered_per_element if epilogue.reduces or epilogue.sums else 0
    for whole, warps, most, share in tiles:
        whole = whole.scaled_to(problem).cut_to(problem)
        if whole.n < 16 or (epilogue.reduces and not holds_rows(problem, whole.n)):
            continue
        area = whole.m * whole.n * problem.factors
        warps = min(warps, max(2, area // 256))
        # Rounding to TF32 sends each block through shared memory once more.
        spare = 1 if problem.tf32 else 0
        stages = min(most, device.shared_per_program // whole.stage_bytes(problem) - spare)
        if stages < 2 or (area > 128 * 128 and (problem.tf32 or not aligned or not problem.fast_accum)):
            continue
        by_registers = REGISTERS // (area + 64 * 32 * warps)
        resident = min(by_registers, device.programs_per_sm((stages + spare) * whole.stage_bytes(problem)))
        rate = share * cost.peak_rate(problem) / (3 if problem.tf32 else 1)
        rate /= 1 + _ONES / whole.n * bool(problem.operand_sum)
        for tile in whole.k_splits(problem, slice_groups=True) if split else [whole]:
            found.append(
                Config(
                    name=f"{NAME} {tile}",
                    template="matmul/tensor_core.py.jinja",
                    constants=tile.constants | tile.split_constants(problem),
                    warps=warps,
                    stages=stages,
                    programs=tile.count(problem) * tile.splits,
                    cycles=(_EIGHT_WARPS if warps == 8 else 1)
                    * cost.straddling(problem, tile, copies_ahead=aligned)
                    * cost.estimate(
                        problem,
                        epilogue,
                        tile,
                        rate=rate,
                        stages=stages if aligned else 1,
                        resident=resident,
                        load_rate=cost.L2_BYTES if aligned else _UNALIGNED_BYTES,
                        waits=area * scattered * _SCATTERING,
                    ),
                    workspace=tile.split_workspace(problem),
                    slots=tile.splits * bool(problem.operand_sum),
                    masks={"rows": "row_exists"} if problem.offsets else {},
                )
            )
    if epilogue.reduces and not found:
        raise Unsupported("no tile holds a whole row")
    if split or problem.offsets or not epilogue.sums:
        return found
    return [
        with_more_tiles(c, epilogue, problem.tiles_across(c.constants["BLOCK_N"]), after_mma=True)
        for c in found
    ]


def holds_rows(problem: GemmProblem, width: int) -> bool:
    return bool(problem.n.is_number and problem.n <= width)
