"""Programs that keep their filters on the SM, and stream pixels past them.

For a short K: stems, narrow groups, and one tap over few channels.
"""

import math

from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import CeilDiv, Min

from ..epilogue import Epilogue
from ..matmul import cost
from ..matmul.cost import Tile
from ..strategy import Config, Refusal
from .im2col import Im2col
from .problem import Problem

NAME = "resident"

_MOST_STEPS = 12  # they are unrolled
_MOST_BYTES = 1200  # of one filter

# (rows, columns at most, warps, stages, programs per SM at most)
_TILES = (
    (64, 64, 4, 1, 4),
    (64, 64, 4, 3, 4),
    (128, 64, 4, 1, 3),
    (128, 64, 4, 2, 3),
    (128, 64, 8, 3, 2),
    (128, 32, 4, 1, 4),
    (128, 32, 4, 3, 4),
    (256, 32, 4, 2, 3),
    (128, 16, 4, 1, 4),
    (128, 16, 4, 2, 4),
    (128, 128, 8, 3, 1),
)


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    problem.require_tensor_cores(since=(8, 0))
    if problem.depthwise:
        raise Refusal("a depthwise convolution would leave its tiles almost empty")
    device, found = problem.device, []
    for rows, widest, warps, stages, most in _TILES:
        product = Im2col.of(problem, 1 if _updates_in_place(epilogue) else _bundle(problem, widest))
        tile = Tile(rows, widest, _depth(product)).cut_to(product)
        steps = tile.steps(product)
        depth_bytes = steps * tile.k * problem.dtype.itemsize
        if steps > _MOST_STEPS or depth_bytes > _MOST_BYTES:
            continue
        buffers = max(stages, 1) * tile.m * (depth_bytes + tile.n * epilogue.bytes_per_element)
        resident = min(most, device.programs_per_sm(tile.n * depth_bytes + math.ceil(buffers)))
        if not resident:
            continue
        across = product.groups * math.ceil(product.n / tile.n)
        down = product.size[0] * CeilDiv(product.m, tile.m)
        found.append(
            Config(
                name=f"{NAME} {tile} {warps} warps {stages} stages",
                template="conv/resident.py.jinja",
                constants=tile.constants | {"ACROSS": across, "STEPS": steps, "STAGES": stages},
                warps=warps,
                stages=1,
                programs=across * Min(down, max(1, resident * device.sms // across)),
                cycles=cost.estimate(
                    product,
                    epilogue,
                    tile,
                    rate=0.5 * cost.peak_rate(problem),
                    stages=1 + stages * steps,
                    resident=resident,
                    load_rate=cost.L2_BYTES * (1 + tile.n / tile.m),
                    overlapped=stages > 1,
                    setup=2000,
                ),
                problem=product,
                masks=product.masks(tile.n),
            )
        )
    if not found:
        raise Refusal("its filters are too long to stay on an SM")
    return found


def _updates_in_place(epilogue: Epilogue) -> bool:
    """Such an epilogue cannot be run a second time, as it is when a bundle meets a NaN."""
    return any(store.buffer in V.graph.scheduler.mutation_real_name for store in epilogue.stores)


def _bundle(problem: Problem, width: int) -> int:
    """The most groups that fit a tile, preferring a number that keeps loads wide."""
    fitting = [n for n in range(1, max(1, width // int(problem.n)) + 1) if problem.groups % n == 0]
    return max(fitting, key=lambda n: (n * problem.channels % 8 == 0, n))


def _depth(product: Im2col) -> int:
    """The block of K that wastes least, and of those the deepest."""
    k, deepest = int(product.k), min(128 // product.dtype.itemsize, max(16, next_power_of_2(product.run)))
    blocks = [block for block in (64, 32, 16) if block <= deepest or k > _MOST_STEPS * block // 2]
    short = [block for block in blocks if k <= _MOST_STEPS * block] or blocks
    return min(short, key=lambda block: math.ceil(k / block) * (block + 4))
