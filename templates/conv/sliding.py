"""Depthwise in 2-D with channels last. Each thread slides a window down a strip of the image.

A thread keeps the filters of a few channels in registers. It loads each row of its strip once, and adds it
to every output row that it belongs to.
"""

import itertools
import math

from inductor_ext._sizes import hint

from ..device import REGISTERS
from ..epilogue import Epilogue
from ..matmul import cost
from ..strategy import Config, Refusal
from ..tensor import ceil_div
from .problem import Problem

NAME = "sliding"

_WARPS = 4
_THREADS = 32 * _WARPS
_MOST_REGISTERS = 232


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    if not (problem.depthwise and problem.n == 1 and problem.channels_last and len(problem.axes) == 2):
        raise Refusal("needs two dimensions, channels last, and one channel in and out of each group")
    if problem.axes[0].dilation > 1:
        raise Refusal("its rows are dilated")
    # A thread takes `vector` channels of `strip` output columns.
    width = hint(problem.axes[1].outputs)
    longest = min((7, 8), key=lambda strip: -width % strip)
    for strips in ((longest, 4), (2,), (1,)):
        shapes = [
            (vector, strip)
            for vector, strip in itertools.product((2, 1), strips)
            if problem.groups % vector == 0
            and _registers(problem, epilogue, vector, strip) <= _MOST_REGISTERS
        ]
        if shapes:
            return [config for shape in shapes for config in _configs(problem, epilogue, *shape)]
    raise Refusal("its window does not fit in registers")


def _span(problem: Problem, strip: int) -> int:
    """Input columns under a strip."""
    across = problem.axes[1]
    return (strip - 1) * across.stride + (across.taps - 1) * across.dilation + 1


def _open_rows(problem: Problem) -> int:
    """Output rows that one step adds to."""
    return math.ceil(problem.axes[0].taps / problem.axes[0].stride)


def _registers(problem: Problem, epilogue: Epilogue, vector: int, strip: int) -> int:
    loaded = min(problem.axes[0].stride, problem.axes[0].taps) * _span(problem, strip)
    per_channel = problem.taps + _open_rows(problem) * strip + len(epilogue.loads)
    return vector * per_channel + 2 * loaded * math.ceil(vector * problem.dtype.itemsize / 4) + 32


def _configs(problem: Problem, epilogue: Epilogue, vector: int, strip: int) -> list[Config]:
    device, (down, across), channels = problem.device, problem.axes, problem.groups
    width = min((w for w in (64, 32, 16) if w <= 32 * vector), key=lambda w: -(-channels // w) * (w + 4))
    height = _THREADS * vector // width
    tiles = ceil_div(problem.x.size[0] * ceil_div(across.outputs, strip), height) * math.ceil(
        channels / width
    )
    resident = REGISTERS // (_THREADS * _registers(problem, epilogue, vector, strip))
    warm_up = _open_rows(problem) - 1
    loaded = min(down.stride, down.taps) * _span(problem, strip)
    step = vector * (strip * (problem.taps + epilogue.instructions + 3) + loaded) + 2 * loaded + 20
    rows = hint(down.outputs)

    def cycles(band: int) -> float:
        bands = math.ceil(rows / band)
        per_sm = math.ceil(hint(tiles) * bands / device.sms)
        steps = band + warm_up * (1 if bands > 1 else 0.3)
        waves = math.ceil(per_sm / resident)
        busy = max(per_sm * (steps * step + 300), waves * (steps + 2) * cost.LOAD_LATENCY)
        # It takes many programs, and wide loads, to keep memory busy.
        memory = cost.traffic(problem, epilogue.bytes_per_element) * (1 + 1 / per_sm + 0.15 * (vector == 1))
        return cost.LAUNCH + cost.smooth_max(1.3 * busy, memory)

    bands = sorted({math.ceil(rows / count) for count in range(1, rows + 1)}, key=cycles)[:3]
    return [
        Config(
            name=f"{NAME} {band}x{strip}x{vector}",
            template="conv/sliding.py.jinja",
            constants={
                "BLOCK_M": height,
                "BLOCK_N": width,
                "STRIP": strip,
                "BAND": band,
                "SPAN": _span(problem, strip),
                "OPEN": _open_rows(problem),
            },
            warps=_WARPS,
            stages=1,
            programs=tiles * ceil_div(down.outputs, band),
            cycles=cycles(band),
            masks={"rows": "row_exists"},
        )
        for band in bands
    ]
