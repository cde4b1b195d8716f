"""A warp loads each operand, and groups of warps take turns on the tensor cores. Written in Gluon.

A short epilogue is unrolled over the accumulator. A long one would then outgrow the instruction cache, so
the tile is parked in shared memory and the epilogue loops over it. With a very short epilogue two groups
can instead work together on one larger tile, which reads less.
"""

import dataclasses
from collections.abc import Sequence

from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Min

from ..epilogue import Epilogue
from ..strategy import Config, Refusal
from ..tensor import is_multiple
from . import cost
from .cost import Tile
from .problem import Problem
from .product import Product

NAME = "pingpong"

_SETUP = 4400  # cycles to build the descriptors and hand out the registers
_BARRIERS = 2048  # bytes of shared memory, with the room in which descriptors are built
_LONGEST_UNROLLED = 2560  # instructions for each thread. A longer epilogue spills, and is slow to build.
_REGISTERS = {2: 240, 3: 160}  # for each thread, by the number of groups

#: (tile, groups, form, share of the peak rate)
Tiles = Sequence[tuple[Tile, int, str, float]]

_TILES = (
    (Tile(192, 128, 64), 2, "unrolled", 0.97),
    (Tile(128, 128, 64), 2, "unrolled", 0.94),
    (Tile(128, 64, 64), 2, "unrolled", 0.75),
    (Tile(64, 128, 64), 2, "unrolled", 0.75),
    (Tile(128, 128, 64), 3, "looped", 0.92),
    (Tile(128, 128, 64), 2, "looped", 0.92),
    (Tile(64, 128, 64), 2, "looped", 0.75),
    (Tile(128, 256, 64), 2, "together", 1.0),
    (Tile(256, 128, 64), 2, "together", 0.98),
)


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    if reason := why_no_warp_groups(problem):
        raise Refusal(reason)
    problem.require_tma()
    stored = epilogue.tma_stores.values()
    # With nothing to read or write by pointer, the result leaves by TMA.
    direct = not epilogue.tile_loads and [m.dtype for m in stored] == [problem.dtype] * len(epilogue.stores)
    tiles = [
        (dataclasses.replace(tile, stacked=_stacks(problem, tile)), groups, form, share)
        for tile, groups, form, share in _TILES
    ]
    return configs_for(problem, epilogue, tiles, direct)


def why_no_warp_groups(problem: Product) -> str | None:
    if problem.device.interpreted:
        return "Triton's interpreter does not run Gluon"
    if problem.device.capability != (9, 0):
        return "needs the warp-group MMAs of sm_90"
    return None if problem.dtype.itemsize == 2 else "needs 16-bit operands"


def configs_for(problem: Product, epilogue: Epilogue, tiles: Tiles, direct: bool) -> list[Config]:
    device, found = problem.device, []
    for tile, groups, form, share in tiles:
        together, looped = form == "together", form == "looped"
        slabs = tile.m // 64 // (groups if together else 1)
        unrolled = 0 if looped else slabs * tile.n // 2 * epilogue.instructions
        if unrolled > _LONGEST_UNROLLED or (looped and not epilogue.steps):
            continue
        # A wide tile leaves in two pieces, which makes room for one more stage.
        piece = 64 if looped else min(tile.n, 128) if direct else tile.n
        staging = 2 * groups * (tile.m * tile.n if looped else 64 * piece)
        stages = min(8, (device.shared_per_program - _BARRIERS - staging) // tile.stage_bytes(problem))
        counts = {"PIECE_N": piece, "GROUPS": groups, "SLABS": slabs, "STAGES": stages}
        found.append(
            Config(
                name=f"{NAME} {tile} {groups} {form}",
                template="matmul/pingpong.py.jinja",
                constants=tile.constants | counts,
                warps=4,
                stages=1,
                programs=Min(tile.count(problem), device.sms),
                cycles=cost.estimate(
                    problem,
                    epilogue,
                    tile,
                    rate=share * cost.peak_rate(problem),
                    stages=stages,
                    resident=1,
                    overlapped=not together,
                    code=groups * unrolled,
                    setup=_SETUP,
                ),
                options={
                    "direct": direct,
                    "together": together,
                    "looped": looped,
                    # Where registers allow, per-column operands are fetched under the main loop.
                    "early_columns": not (direct or looped) and slabs * tile.n <= 256,
                    "stacked": tile.stacked,
                    "registers": _REGISTERS[groups],
                },
                gluon=True,
            )
        )
    return found


def _stacks(problem: Problem, tile: Tile) -> bool:
    """Short batches that share their second operand can fill a tile between them."""
    if problem.b.batched or not problem.a.batched or tile.m == 64 or is_multiple(problem.m, tile.m):
        return False
    return bool(V.graph.sizevars.guard_or_false(problem.size[0] * (problem.m + 64) < 2**31 - 1024))
