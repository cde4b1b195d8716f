"""A producer warp loads each operand, and consumer warpgroups take turns on the tensor cores.

It is written in Gluon. A short epilogue is unrolled over the accumulator. A long one would then outgrow the
instruction cache, so the tile goes to shared memory and the epilogue loops over it. With a very short
epilogue two consumers can instead cooperate on one larger tile, which reads less.

A tensor's sides are powers of two in Gluon. So a tile of another width, such as 160, has two parts, each with
its own MMAs. In the form `split` the consumers cooperate, and some tiles divide their K (`last_wave`).
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch

from inductor_ext._failure import Unsupported
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.matrix import Matrix, along_k
from inductor_ext.problem.tensor import at_most, has_32_bit_coordinates, is_multiple

from ..base import Config
from ..heuristics import arch, cost
from ..heuristics.tile import Tile
from ..parts import team
from . import last_wave, tensor_core
from .gemm import GemmProblem
from .problem import Problem

NAME = "pingpong"

_BARRIERS = 2048  # bytes of shared memory, with the room in which descriptors are built
_LONGEST_UNROLLED = 2560  # instructions for each thread. A longer epilogue spills, and is slow to build.
_REGISTERS = {2: 240, 3: 160}  # for each thread, by the number of consumer warpgroups
_GATHERING_WARPS = 2  # with the weights' warp, they must fit into one warpgroup

#: (tile, consumer warpgroups, form, share of the peak rate)
Tiles = Sequence[tuple[Tile, int, str, float]]


class Part(NamedTuple):
    """Those columns of a tile that one MMA computes."""

    start: int = 0
    width: int | str = "BLOCK_N"
    suffix: str = ""
    """Is added to the names of its variables in the kernel."""

    def at(self, left: str) -> str:
        return f"{left} + {self.start}" if self.start else left


#: The options for the simplest form of the template's macros.
PLAIN = {"stacked": False, "direct": False, "looped": False, "parts": [Part()]}


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    if reason := why_no_warp_groups(problem):
        raise Unsupported(reason)
    if epilogue.indirect:
        raise Unsupported("the check of an index would make every MMA wait for the one before")
    problem.require_tensor_cores((9, 0))
    problem.require_tma()
    require_along_k(problem.a, problem.b)
    dtypes = [matrix.dtype for matrix in epilogue.tma_stores.values()]
    # With nothing to read or write by pointer, the result leaves by TMA.
    direct = len(dtypes) == len(epilogue.tile_stores) and len(set(dtypes)) == 1 and dtypes[0].itemsize == 2
    direct &= not (epilogue.tile_loads or epilogue.reduces or epilogue.sums or problem.offsets)
    fitted, tiles = problem.arch.pingpong, []
    for shape, consumers, form, share in (*fitted.tiles, *(() if problem.fast_accum else fitted.exact_tiles)):
        tile = Tile(*shape).scaled_to(problem)
        if tile.n >= 64:
            tiles.append((dataclasses.replace(tile, stacked=_stacks(problem, tile)), consumers, form, share))
    if not (found := configs_for(problem, epilogue, tiles, direct)) and epilogue.reduces:
        raise Unsupported("no tile holds a whole row, or divides one evenly among CTAs")
    return found


def why_no_warp_groups(problem: GemmProblem) -> str | None:
    if problem.device.interpreted:
        return "Triton's interpreter does not run Gluon"
    return None if problem.device.capability == (9, 0) else "needs the warp-group MMAs of sm_90"


def require_along_k(a: Any, b: Matrix) -> None:
    """Raises `Unsupported` for float32 that is not contiguous along K. These MMAs cannot transpose TF32."""
    if b.dtype == torch.float32 and not along_k(a, b):
        raise Unsupported("float32 operands must be contiguous along K")


def configs_for(problem: GemmProblem, epilogue: Epilogue, tiles: Tiles, direct: bool) -> list[Config]:
    return list(filter(None, (_config(problem, epilogue, *tile, direct) for tile in tiles)))


def _config(
    problem: GemmProblem,
    epilogue: Epilogue,
    tile: Tile,
    consumers: int,
    form: str,
    share: float,
    direct: bool,
) -> Config | None:
    device, fitted, parts = problem.device, problem.arch.pingpong, _parts(tile.n)
    cooperative, looped = form in ("cooperative", "split"), form == "looped"
    wide_pieces = looped and epilogue.reach > 64
    direct &= len(parts) == 1 and not wide_pieces
    m64_tiles = tile.m // 64 // (consumers if cooperative else 1)
    unrolled = 0 if looped else m64_tiles * tile.n // 2 * epilogue.instructions
    ctas = _ctas_per_row(problem, epilogue, tile)
    if (
        unrolled > _LONGEST_UNROLLED
        or not ctas
        or (len(parts) > 1 and not _may_be_cut(problem, epilogue, tile))
    ):
        return None
    if problem.sum_dtype != torch.float32 and tile.n * problem.factors > 128:  # Triton has no such MMA
        return None
    if (looped and not _may_loop(problem, epilogue, direct)) or (consumers > 2 and problem.offsets):
        return None
    if not problem.fast_accum:  # a block's sums are added up outside the tensor cores
        share *= fitted.exact_cooperative if cooperative else fitted.exact_in_turns
        if (m64_tiles + 1) * tile.n * problem.factors // 2 > _REGISTERS[consumers] - 32:
            return None
    # A wide tile leaves in two pieces, which makes room for one more stage.
    piece = 64 if looped and not wide_pieces else min(tile.n, 128) if direct else parts[-1].start or tile.n
    size = 2 if direct else problem.output.dtype.itemsize
    staging = size * consumers * (tile.m * tile.n if looped else 64 * piece)
    stages = min(8, (device.shared_per_program - _BARRIERS - staging) // tile.stage_bytes(problem))
    if stages < 3 or (epilogue.sums and (problem.offsets or problem.tiles_across(tile.n) > device.sms)):
        return None
    counts = {"PIECE_N": piece, "CONSUMERS": consumers, "M64_TILES": m64_tiles, "STAGES": stages}
    counts |= {"TAPS": tile.taps, "A_BLOCKS": tile.m // 64 + tile.taps - 1} if tile.taps > 1 else {}
    counts |= {"GATHERING_WARPS": _GATHERING_WARPS} if problem.gather else {}
    # Finding a tile's group takes the loading warps more registers, and so does holding gathered rows.
    more_to_load = 32 if problem.gather else 16 if problem.offsets else 0
    sms = device.sms // ctas * ctas
    if epilogue.sums:
        sms, slots = _slots(problem, tile, consumers, cooperative)
        counts |= slots
    spills = (epilogue.reduces and m64_tiles > 2) or (epilogue.sums and (m64_tiles > 2 or tile.n > 128))
    scattering = tile.m * tile.n * epilogue.scattered_per_element
    scattering *= fitted.scattered_looped if looped else fitted.scattered_unrolled
    cycles = cost.estimate(
        problem
        if sms == device.sms
        else dataclasses.replace(problem, device=dataclasses.replace(device, sms=sms)),
        epilogue,
        tile,
        rate=share * cost.peak_rate(problem),
        stages=stages,
        resident=1,
        overlapped=not cooperative,
        code=consumers * unrolled,
        setup=fitted.setup + fitted.first_fetch * consumers * unrolled,
        waits=scattering + (m64_tiles * fitted.row_exchange if ctas > 1 else 0),
    )
    # Where registers allow, per-column operands are fetched under the main loop.
    early_columns = not (direct or looped or len(parts) > 1) and m64_tiles * tile.n * problem.factors <= 256
    config = Config(
        name=f"{NAME} {tile} {consumers} {form}",
        template="matmul/pingpong.py.jinja",
        constants=tile.constants | counts | ({"CTAS_PER_ROW": ctas} if ctas > 1 else {}),
        warps=4,
        stages=1,
        programs=sympy.Integer(sms) if epilogue.sums else at_most(tile.count(problem), sms),
        cycles=(fitted.spilling if spills else 1) * _row_reduction_penalty(ctas, epilogue, fitted) * cycles,
        options={
            "direct": direct,
            "cooperative": cooperative,
            "looped": looped,
            "early_columns": early_columns,
            "stacked": tile.stacked,
            "parts": parts,
            "registers": _REGISTERS[consumers] - more_to_load // 2,
            "loader_registers": 24 + more_to_load,
        },
        gluon=True,
        masks={"rows": "row_exists"} if problem.offsets else {},
        workspace=sms * consumers * 2 * ctas * 64 * 4 if ctas > 1 else 0,
        slots=counts.get("SLOTS", 0),
    )
    if form == "split":
        return last_wave.split(config, problem, epilogue, tile, share * cost.peak_rate(problem))
    return config


def _parts(width: int) -> list[Part]:
    first = 1 << (width.bit_length() - 1)
    return [Part()] if first == width else [Part(0, first), Part(first, width - first, "_1")]


def _may_be_cut(problem: GemmProblem, epilogue: Epilogue, tile: Tile) -> bool:
    """Whether a tile may have two parts, which each run the epilogue. It gains only if it divides a row."""
    is_plain = len(problem.all_weights) == 1 and not (problem.second or problem.offsets)
    return (
        epilogue.elementwise and is_plain and problem.dtype.itemsize == 2 and is_multiple(problem.n, tile.n)
    )


def _slots(problem: GemmProblem, tile: Tile, consumers: int, cooperative: bool) -> tuple[int, dict[str, int]]:
    """For column sums: a count of programs with which each keeps to its columns, and the slots' constants."""
    across, count = problem.tiles_across(tile.n), tile.count(problem)
    # A dynamic count may fill the GPU. A consumer that gets no tile clears its slots.
    tiles = int(count) if count.is_number else consumers * problem.device.sms
    down = min(tiles, problem.device.sms) // across
    slots = consumers * down if cooperative else min(consumers * down, tiles // across)
    return down * across, {"ACROSS": across, "SLOTS": slots}


def _may_loop(problem: GemmProblem, epilogue: Epilogue, direct: bool) -> bool:
    """Whether the epilogue can loop over the tile in shared memory, in 16 bits and in pieces."""
    dtype = problem.output.dtype
    same = not direct or all(matrix.dtype == dtype for matrix in epilogue.tma_stores.values())
    narrow = not (epilogue.reduces or epilogue.block or (epilogue.reach > 64 and epilogue.sums))
    # Each half of the tile keeps sums of its own, and there are registers for no more than one each.
    narrow &= epilogue.running_sums <= 1
    return bool(epilogue.nodes) and dtype.itemsize == 2 and same and narrow and not problem.second


def _ctas_per_row(problem: GemmProblem, epilogue: Epilogue, tile: Tile) -> int | None:
    """How many programs pool their sums over a row, or None if they cannot."""
    if not epilogue.reduces or tensor_core.holds_rows(problem, tile.n):
        return 1
    ctas = problem.n / tile.n
    return int(ctas) if ctas.is_Integer and ctas <= min(team.MOST_MEMBERS, problem.device.sms) else None


def _row_reduction_penalty(ctas: int, epilogue: Epilogue, fitted: arch.Pingpong) -> float:
    """A factor on the estimate. A cross-CTA reduction waits for the slowest CTA, and all store at once."""
    if ctas == 1:
        return 1
    return (1 + fitted.row_cta * max(ctas - 4, 0)) * (
        1 + fitted.row_byte * max(epilogue.bytes_per_element - 6, 0)
    )


def _stacks(problem: Problem, tile: Tile) -> bool:
    """Whether short batches that share their second operand can fill a tile between them."""
    if problem.b.batched or not problem.a.batched or tile.m == 64 or is_multiple(problem.m, tile.m):
        return False
    return has_32_bit_coordinates(problem.size[0] * (problem.m + 64))
