"""Depthwise, one tap at a time. Takes any rank, layout, dilation and channel multiplier."""

from inductor_ext._sizes import hint

from ..epilogue import Epilogue
from ..matmul import cost
from ..matmul.cost import Tile
from ..strategy import Config, Refusal
from ..tensor import ceil_div
from .problem import Problem

NAME = "direct"

_UNROLLED = 16  # taps
_TAPS_PER_CYCLE = 12  # on one SM. Each is a load.
_ACROSS_CHANNELS = ((32, 64), (64, 32), (128, 16))
_ALONG_PIXELS = ((1024, 1), (512, 1), (256, 2), (128, 4), (64, 16), (32, 16))


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    if not problem.depthwise:
        raise Refusal("needs one input channel in each of several groups")
    batches, pixels, channels = problem.output.size
    found = []
    for rows, cols in _ACROSS_CHANNELS if problem.channels_last else _ALONG_PIXELS:
        tile = Tile(rows, cols, 1)
        programs = batches * ceil_div(pixels, rows) * ceil_div(channels, cols)
        per_element = problem.taps / _TAPS_PER_CYCLE + epilogue.instructions / cost.LANES
        busy = -(-hint(programs) // problem.device.sms) * rows * cols * per_element
        found.append(
            Config(
                name=f"{NAME} {rows}x{cols}",
                template="conv/direct.py.jinja",
                constants=tile.constants,
                warps=4,
                stages=1,
                programs=programs,
                cycles=cost.LAUNCH + cost.smooth_max(busy, cost.traffic(problem, epilogue.bytes_per_element)),
                options={"unrolled": problem.taps <= _UNROLLED},
            )
        )
    return found
