"""How long a matmul takes, in cycles of an SM's clock.

The estimates order the candidates, and decide when nothing may be timed. Their constants are in `arch`.
"""

import math
from typing import TYPE_CHECKING

import sympy

from inductor_ext._sizes import hint
from inductor_ext.problem.device import Device
from inductor_ext.problem.epilogue import Epilogue

from . import arch
from .tile import Tile

if TYPE_CHECKING:
    from ..matmul.gemm import GemmProblem

_SECTOR = 32  # bytes
_SHORT_ROW = 256  # elements


def peak_rate(problem: "GemmProblem") -> float:
    """Multiply-adds per SM and cycle, as the best kernels reach them."""
    gpu = problem.arch
    return gpu.lanes if problem.exact_fp32 else gpu.mma_share * gpu.mma_rate * 2 / problem.dtype.itemsize


def bf16x6_rate(problem: "GemmProblem") -> float:
    """The same for float32 in three parts, where each multiply-add takes six on the tensor cores."""
    return problem.arch.mma_share * problem.arch.mma_rate / 6


def of_moving(size: float, device: Device) -> float:
    """Cycles for a kernel that does nothing but read and write `size` bytes."""
    gpu = arch.of(device)
    return gpu.launch + size / (gpu.memory_bytes * device.sms)


def estimate(
    problem: "GemmProblem",
    epilogue: Epilogue,
    tile: Tile,
    *,
    rate: float,
    stages: int,
    resident: int,
    load_rate: float | None = None,
    overlapped: bool = False,
    code: float = 0,
    setup: float = 0,
    waits: float = 0,
) -> float:
    """Cycles for a kernel with this tile, whose main loop does `rate` multiply-adds a cycle.

    `resident` programs share an SM. Operands arrive at `load_rate` bytes a cycle, by default that of L2. An
    `overlapped` program runs an epilogue under its next main loop. `code` counts the instructions of all
    copies of an unrolled epilogue. A program starts after `setup` cycles. An epilogue idles for `waits`.
    """
    gpu = problem.arch
    per_sm = math.ceil(hint(tile.count(problem)) * tile.splits / problem.device.sms)
    concurrent = min(resident, per_sm)
    step = max(
        tile.m * tile.n * tile.k * tile.taps * problem.factors / rate,
        tile.stage_bytes(problem) / (load_rate or gpu.l2_bytes),
        gpu.load_latency / (max(stages - 1, 1) * concurrent),
    )
    main = tile.steps(problem) * step
    issuing = (epilogue.instructions + gpu.epilogue_overhead) / gpu.lanes
    issuing *= 1 + gpu.uncached_code * max(0, code / gpu.cached_code - 1)
    finish = tile.m * tile.n * (issuing + epilogue.bytes_per_element / gpu.epilogue_bytes)
    finish += gpu.load_latency / concurrent * (1 + len(epilogue.tile_loads)) + waits
    hidden = gpu.hidden_by_overlap if overlapped else gpu.hidden_by_others if concurrent > 1 else 0
    busy = per_sm * (main + finish) - (per_sm - 1) * hidden * min(main, finish)
    busy += tile.reduction_cycles(gpu)
    return gpu.launch + setup + smooth_max(busy, traffic(problem, epilogue.bytes_per_element))


def straddling(problem: "GemmProblem", tile: Tile, copies_ahead: bool) -> float:
    """A factor on the estimate, if blocks cut short rows inside a sector, which two must then move."""
    (_, _, n, k), gpu = problem.hints, problem.arch

    def cut(length: int, block: int) -> bool:
        return block < length <= _SHORT_ROW and length * problem.dtype.itemsize % _SECTOR != 0

    # A plain load finds the rest of a sector in L1. An asynchronous copy bypasses that.
    on_input = gpu.cut_input_sector if copies_ahead and cut(k, tile.k) else 1
    return on_input * (gpu.cut_output_sector if cut(n, tile.n) else 1)


def vendor(problem: "GemmProblem", share: float = 1) -> float:
    """Cycles for the vendor's kernel, at this share of the peak rate."""
    arithmetic = hint(problem.products) / (problem.device.sms * share * peak_rate(problem))
    ideal = smooth_max(arithmetic, traffic(problem, problem.output.dtype.itemsize))
    gpu = problem.arch
    return gpu.launch + gpu.vendor.start + gpu.vendor.overhead * ideal


def stock(problem: "GemmProblem", epilogue: Epilogue) -> float:
    """Cycles for the vendor's kernel, then a pointwise kernel if there is an epilogue."""
    elements, gpu = hint(sympy.prod(problem.output.size)), problem.arch
    sms, itemsize, cycles = problem.device.sms, problem.output.dtype.itemsize, vendor(problem)
    if epilogue.nodes:
        per_element = max(
            (itemsize + epilogue.bytes_per_element) / gpu.memory_bytes, epilogue.instructions / gpu.lanes
        )
        cycles += gpu.launch + elements * per_element / sms
    return cycles


def traffic(problem: "GemmProblem", bytes_per_element: float) -> float:
    """Cycles to read the operands once, and to move so many bytes for each element of the result."""
    operands: float = sum(matrix.bytes for matrix in problem.inputs.values())
    if unread := 1 - problem.share_of_weights_read:
        operands -= unread * sum(matrix.bytes for matrix in problem.all_weights)
    return (operands + hint(sympy.prod(problem.output.size)) * bytes_per_element) / (
        problem.arch.memory_bytes * problem.device.sms
    )


def smooth_max(arithmetic: float, memory: float) -> float:
    """The longer of the two times, and a little more where they are close, as they do not overlap fully."""
    return (arithmetic**3 + memory**3) ** (1 / 3)
