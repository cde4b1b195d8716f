"""How long a matmul takes, in cycles of an SM's clock.

The estimates only order the candidates, and stand in for the race when nothing is timed. The constants, here
and in the strategies, are fitted to the times of all candidates for a few hundred problems on Hopper GPUs.
"""

import math
from typing import TYPE_CHECKING

import sympy

from inductor_ext._sizes import hint
from inductor_ext.problem.device import LAUNCH, MEMORY_BYTES
from inductor_ext.problem.epilogue import Epilogue

from .tile import L2_BYTES, Tile

if TYPE_CHECKING:
    from ..matmul.gemm import GemmProblem

LANES = 128  # float32 instructions that an SM issues in a cycle
_EPILOGUE_BYTES = 200
LOAD_LATENCY = 750
_VENDORS_OVERHEAD = 1.08  # over the ideal. That makes a large plain product a tie with ours, as measured.
_VENDORS_START = 2500  # cycles, on top of a launch
_SECTOR = 32  # bytes
_SHORT_ROW = 256  # elements
_CACHED_CODE = 1500  # instructions of an epilogue that stay in the instruction cache


def peak_rate(problem: "GemmProblem") -> float:
    """Multiply-adds per SM and cycle, as the best kernels reach them."""
    if problem.exact_fp32:
        return LANES
    return 0.9 * problem.device.mma_per_cycle * 2 / problem.dtype.itemsize


def estimate(
    problem: "GemmProblem",
    epilogue: Epilogue,
    tile: Tile,
    *,
    rate: float,
    stages: int,
    resident: int,
    load_rate: float = L2_BYTES,
    overlapped: bool = False,
    code: float = 0,
    setup: float = 0,
    waits: float = 0,
) -> float:
    """`resident` programs share an SM. An `overlapped` program runs an epilogue under its next main loop.

    `code` counts the instructions of all copies of an unrolled epilogue. An epilogue idles for `waits`.
    """
    per_sm = math.ceil(hint(tile.count(problem)) * tile.splits / problem.device.sms)
    concurrent = min(resident, per_sm)
    step = max(
        tile.m * tile.n * tile.k * problem.factors / rate,
        tile.stage_bytes(problem) / load_rate,
        LOAD_LATENCY / (max(stages - 1, 1) * concurrent),
    )
    main = tile.steps(problem) * step
    issuing = (epilogue.instructions + 6) / LANES * (1 + 0.35 * max(0, code / _CACHED_CODE - 1))
    finish = tile.m * tile.n * (issuing + epilogue.bytes_per_element / _EPILOGUE_BYTES)
    finish += LOAD_LATENCY / concurrent * (1 + len(epilogue.tile_loads)) + waits
    hidden = 0.7 if overlapped else 0.3 if concurrent > 1 else 0
    busy = per_sm * (main + finish) - (per_sm - 1) * hidden * min(main, finish)
    busy += tile.reduction_cycles
    return LAUNCH + setup + smooth_max(busy, traffic(problem, epilogue.bytes_per_element))


def straddling(problem: "GemmProblem", tile: Tile, copies_ahead: bool) -> float:
    """Times the estimate, if blocks cut short rows inside a sector, which two of them must then move."""
    _, _, n, k = problem.hints

    def cut(length: int, block: int) -> bool:
        return block < length <= _SHORT_ROW and length * problem.dtype.itemsize % _SECTOR != 0

    # A plain load finds the rest of a sector in L1. An asynchronous copy bypasses that.
    return (1.15 if cut(n, tile.n) else 1) * (1.3 if copies_ahead and cut(k, tile.k) else 1)


def vendor(problem: "GemmProblem", share: float = 1) -> float:
    """The vendor's kernel, at this share of the peak rate."""
    arithmetic = hint(problem.products) / (problem.device.sms * share * peak_rate(problem))
    ideal = smooth_max(arithmetic, traffic(problem, problem.output.dtype.itemsize))
    return LAUNCH + _VENDORS_START + _VENDORS_OVERHEAD * ideal


def stock(problem: "GemmProblem", epilogue: Epilogue) -> float:
    """The vendor's kernel, then a pointwise kernel if there is an epilogue."""
    elements = hint(sympy.prod(problem.output.size))
    sms, itemsize, cycles = problem.device.sms, problem.output.dtype.itemsize, vendor(problem)
    if epilogue.nodes:
        per_element = max(
            (itemsize + epilogue.bytes_per_element) / MEMORY_BYTES, epilogue.instructions / LANES
        )
        cycles += LAUNCH + elements * per_element / sms
    return cycles


def traffic(problem: "GemmProblem", bytes_per_element: float) -> float:
    operands = sum(matrix.bytes for matrix in problem.inputs.values())
    return (operands + hint(sympy.prod(problem.output.size)) * bytes_per_element) / (
        MEMORY_BYTES * problem.device.sms
    )


def smooth_max(arithmetic: float, memory: float) -> float:
    """Where the two are close, they do not overlap fully."""
    return (arithmetic**3 + memory**3) ** (1 / 3)
