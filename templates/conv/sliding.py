"""Depthwise in 2-D with channels last. Each thread slides a window down a strip of the image.

A thread keeps the filters of a few channels in registers. It loads each row of its strip once, and adds it
to every output row that it belongs to.
"""

import itertools
import math

import torch
from torch.utils._sympy.functions import CeilDiv

from inductor_ext._compat import hint

from ..epilogue import Epilogue
from ..matmul import cost
from ..strategy import Config, Refusal
from .problem import Problem

NAME = "sliding"

_WARPS = 4
_THREADS = 32 * _WARPS
_MOST_REGISTERS = 232
_VECTORS = (1, 2, 4)  # channels for one thread
_STRIPS = (2, 4, 7)  # output columns for one thread


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    if not (problem.depthwise and problem.n == 1 and problem.channels_last and len(problem.axes) == 2):
        raise Refusal("needs two dimensions, channels last, and one channel in and out of each group")
    if problem.axes[0].dilation > 1:
        raise Refusal("its rows are dilated")
    found = []
    for vector, strip in itertools.product(_VECTORS, _STRIPS):
        if (
            vector * strip >= 4
            and problem.groups % vector == 0
            and _registers(problem, epilogue, vector, strip) <= _MOST_REGISTERS
        ):
            found += _configs(problem, epilogue, vector, strip)
    if not found:
        raise Refusal("its window does not fit in registers")
    return found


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
    tiles = CeilDiv(problem.x.size[0] * CeilDiv(across.outputs, strip), height) * math.ceil(channels / width)
    resident = 65536 // (_THREADS * _registers(problem, epilogue, vector, strip))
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
        return cost.LAUNCH + cost.smooth_max(busy, cost.traffic(problem, epilogue.bytes_per_element))

    bands = sorted({math.ceil(rows / count) for count in range(1, rows + 1)}, key=cycles)[:2]
    return [
        Config(
            name=f"{NAME} {band}x{strip}x{vector}" + " staged" * staged,
            template="conv/sliding.py.jinja",
            constants={
                "BLOCK_M": height,
                "BLOCK_N": width,
                "VECTOR": vector,
                "STRIP": strip,
                "BAND": band,
                "SPAN": _span(problem, strip),
                "OPEN": _open_rows(problem),
            },
            warps=_WARPS,
            stages=1,
            programs=tiles * CeilDiv(down.outputs, band),
            cycles=cycles(band),
            options={"staged": staged, "paired": staged and vector > 1 and problem.dtype == torch.bfloat16},
            gluon=staged,
            masks={"rows": "row_exists"},
        )
        for band in bands
        for staged in ([False] if device.interpreted else [False, True])
    ]
