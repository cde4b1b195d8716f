"""Depthwise in 2-D with channels last. Each thread slides a window down a strip of the image.

A thread keeps the filters of a few channels in registers. It loads each row of its strip once, and adds it
to every output row that it belongs to.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable

from inductor_ext._failure import Unsupported
from inductor_ext._sizes import hint
from inductor_ext.problem.device import REGISTERS
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.partial_sums import fewest_slots
from inductor_ext.problem.tensor import ceil_div

from ..base import Config
from ..heuristics import cost
from ..matmul.gemm import GemmProblem
from .geometry import Axis
from .problem import Problem

NAME = "depthwise_nhwc"

WARPS = 4
THREADS = 32 * WARPS
_MOST_REGISTERS = 232


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    down, *others = problem.axes
    phases = down.dilation if down.stride == 1 and down.padding % down.dilation == 0 else 1
    fitting = shapes(dataclasses.replace(problem, axes=(_every(phases, down), *others)), _held(epilogue))
    return [config for shape in fitting for config in _configs(problem, epilogue, phases, *shape)]


def _every(phases: int, down: Axis) -> Axis:
    """The axis of every `phases`-th row. Rows that are a dilation apart make an image with no dilation."""
    return dataclasses.replace(
        down,
        size=ceil_div(down.size, phases),
        outputs=ceil_div(down.outputs, phases),
        padding=down.padding // phases,
        dilation=down.dilation // phases,
        step=down.step * phases,
    )


def _held(epilogue: Epilogue) -> int:
    return len(epilogue.loads) + epilogue.running_sums


def shapes(problem: Problem, extra: int) -> list[tuple[int, int]]:
    """The (channels, output columns) that fit a thread's registers, with `extra` values for each channel."""
    if not (problem.depthwise and problem.n == 1 and problem.channels_last and len(problem.axes) == 2):
        raise Unsupported("needs two dimensions, channels last, and one channel in and out of each group")
    if problem.axes[0].dilation > 1:
        raise Unsupported("its rows are dilated")
    width = hint(problem.axes[1].outputs)
    longest = min((7, 8), key=lambda strip: -width % strip)
    for strips in ((longest, 4), (2,), (1,)):
        fitting = [
            (vector, strip)
            for vector, strip in itertools.product((2, 1), strips)
            if problem.groups % vector == 0 and registers(problem, vector, strip, extra) <= _MOST_REGISTERS
        ]
        if fitting:
            return fitting
    raise Unsupported("its window does not fit in registers")


def _span(problem: Problem, strip: int) -> int:
    """The count of input columns under a strip."""
    across = problem.axes[1]
    return (strip - 1) * across.stride + (across.taps - 1) * across.dilation + 1


def open_rows(problem: Problem) -> int:
    """The count of output rows that one step adds to."""
    return math.ceil(problem.axes[0].taps / problem.axes[0].stride)


def _loaded(problem: Problem, strip: int) -> int:
    """The count of input pixels that one step loads."""
    return min(problem.axes[0].stride, problem.axes[0].taps) * _span(problem, strip)


def registers(problem: Problem, vector: int, strip: int, extra: int) -> int:
    per_channel = problem.taps + open_rows(problem) * strip + extra
    return (
        vector * per_channel
        + 2 * _loaded(problem, strip) * math.ceil(vector * problem.dtype.itemsize / 4)
        + 32
    )


def block_of_channels(problem: Problem, vector: int) -> int:
    widths = (width for width in (64, 32, 16) if width <= 32 * vector)
    return min(widths, key=lambda width: -(-problem.groups // width) * (width + 4))


def step_cycles(problem: Problem, vector: int, strip: int, instructions: float) -> float:
    loaded = _loaded(problem, strip)
    return (
        vector * (strip * (problem.taps + instructions + 3) + loaded)
        + 2 * loaded
        + problem.arch.depthwise.step
    )


def memory_cycles(problem: GemmProblem, epilogue: Epilogue, vector: int, per_sm: int) -> float:
    """Estimates the cycles of the traffic. It takes many programs, and wide loads, to keep memory busy."""
    factor = 1 + 1 / per_sm + problem.arch.depthwise.scalar_loads * (vector == 1)
    return factor * cost.traffic(problem, epilogue.bytes_per_element)


def best_bands(rows: int, cycles: Callable[[int], float]) -> list[int]:
    return sorted({math.ceil(rows / count) for count in range(1, rows + 1)}, key=cycles)[:3]


def constants(problem: Problem, strip: int, band: int) -> dict[str, int]:
    return {"STRIP": strip, "BAND": band, "SPAN": _span(problem, strip), "OPEN": open_rows(problem)}


def _configs(problem: Problem, epilogue: Epilogue, phases: int, vector: int, strip: int) -> list[Config]:
    device, (whole, across), width = problem.device, problem.axes, block_of_channels(problem, vector)
    down, gpu = _every(phases, whole), problem.arch
    height = THREADS * vector // width
    strips = phases * ceil_div(across.outputs, strip)  # in one image
    blocks = ceil_div(problem.x.size[0] * strips, height)
    tiles = blocks * math.ceil(problem.groups / width)
    resident = REGISTERS // (THREADS * registers(problem, vector, strip, _held(epilogue)))
    warm_up, rows = open_rows(problem) - 1, hint(down.outputs)
    step = step_cycles(problem, vector, strip, epilogue.instructions)

    # Each band fills a slot for each of these, so with a dynamic count of them the slots could run out.
    summing = strips if epilogue.sums_each_image else blocks
    has_slots = epilogue.sums_each_image or problem.m.is_number

    def cycles(band: int) -> float:
        bands = math.ceil(rows / band)
        if epilogue.sums and hint(summing) * bands > fewest_slots(epilogue.sums):
            return math.inf
        per_sm = math.ceil(hint(tiles) * bands / device.sms)
        steps = band + warm_up * (1 if bands > 1 else 0.3)
        waves = math.ceil(per_sm / resident)
        busy = max(per_sm * (steps * step + gpu.depthwise.start), waves * (steps + 2) * gpu.load_latency)
        memory = memory_cycles(problem, epilogue, vector, per_sm)
        memory *= 1 + warm_up / band * (bands > 1)  # neighbouring bands read the same rows
        return gpu.launch + cost.smooth_max(gpu.depthwise.issue * busy, memory)

    return [
        Config(
            name=f"{NAME} {band}x{strip}x{vector}",
            template="conv/depthwise_nhwc.py.jinja",
            constants={"BLOCK_M": height, "BLOCK_N": width, **constants(problem, strip, band)},
            warps=WARPS,
            stages=1,
            programs=tiles * ceil_div(down.outputs, band),
            cycles=cycles(band),
            options={"down": down, "phases": phases},
            masks={"rows": "row_exists"},
            slots=hint(summing) * math.ceil(rows / band) * has_slots,
        )
        for band in best_bands(rows, cycles)
    ]
