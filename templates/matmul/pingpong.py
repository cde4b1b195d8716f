"""One warp loads, and two groups of warps take turns on the tensor cores. Written in Gluon.

With a short epilogue the two groups can instead work together on one larger tile, which reads less.
"""

from torch.utils._sympy.functions import Min

from ..epilogue import Epilogue
from ..strategy import Config, Refusal
from . import cost
from .cost import Tile
from .problem import Problem

NAME = "pingpong"

_SETUP = 3000  # cycles to build the descriptors and hand out the registers
_BARRIERS = 2048  # bytes of shared memory, with the room in which descriptors are built

# (tile, whether both groups work on it together, share of the peak rate)
_TILES = (
    (Tile(192, 128, 64), False, 0.97),
    (Tile(128, 128, 64), False, 0.94),
    (Tile(128, 128, 32), False, 0.85),
    (Tile(256, 64, 64), False, 0.8),
    (Tile(128, 64, 64), False, 0.75),
    (Tile(64, 128, 64), False, 0.75),
    (Tile(128, 256, 64), True, 1.0),
    (Tile(256, 128, 64), True, 0.98),
)


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    device, found = problem.device, []
    if device.interpreted:
        raise Refusal("Triton's interpreter does not run Gluon")
    if device.capability != (9, 0):
        raise Refusal("needs the warp-group MMAs of sm_90")
    if problem.dtype.itemsize != 2:
        raise Refusal("needs 16-bit operands")
    problem.require_tma()
    stored = epilogue.tma_stores.values()
    # With nothing to read or write by pointer, the epilogue can stay in the accumulator's layout.
    direct = not epilogue.tile_loads and [m.dtype for m in stored] == [problem.dtype] * len(epilogue.stores)
    for tile, together, share in _TILES:
        staging = 2 * 64 * tile.n * 2
        stages = min(8, (device.shared_per_program - _BARRIERS - staging) // tile.stage_bytes(problem))
        found.append(
            Config(
                name=f"{NAME} {tile}{' together' * together}",
                template="matmul/pingpong.py.jinja",
                constants={**tile.constants, "SLABS": tile.m // (128 if together else 64), "STAGES": stages},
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
                    setup=_SETUP,
                ),
                options={"direct": direct, "together": together},
                gluon=True,
            )
        )
    return found
