"""Programs that keep their filters on the SM, and stream pixels past them.

For a short K: stems, narrow groups, and one tap over few channels. In the Gluon form the pixels go from L1
straight to the registers that the MMA reads, and windows that overlap share their cache lines.
"""

import dataclasses
import math

from torch._inductor.runtime.runtime_utils import next_power_of_2

from inductor_ext._failure import Unsupported
from inductor_ext._sizes import hint
from inductor_ext.problem.device import register_limit
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.partial_sums import fewest_slots
from inductor_ext.problem.tensor import at_most, ceil_div

from ..base import Config
from ..heuristics import cost
from ..heuristics.column_reduction import rows_kept
from ..heuristics.tile import Tile
from ..matmul import pingpong
from .im2col import Im2col
from .problem import Problem

NAME = "weight_stationary"

_MOST_STEPS = 12  # they are unrolled
_MOST_BYTES = 1200  # of one filter
_MOST_HELD = 48 << 10  # bytes of pixels in a program's registers
_SHORT_FILTER = 32  # values. With so few, the Gluon form has too few loads in flight.
_WARPS = 4
_OTHER_REGISTERS = 48  # of a thread in the Gluon form, besides pixels and sums

# (rows, columns at most, stages or 0 for the Gluon form, programs per SM at most)
_TILES = (
    (64, 64, 1, 4),
    (64, 64, 3, 4),
    (128, 32, 3, 4),
    (128, 16, 2, 4),
    (64, 64, 0, 3),
    (64, 64, 0, 4),
    (64, 32, 0, 3),
    (64, 32, 0, 4),
    (128, 32, 0, 3),
)


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    problem.require_tensor_cores(since=(8, 0))
    if problem.depthwise:
        raise Unsupported("a depthwise convolution would leave its tiles almost empty")
    device, fitted, found = problem.device, problem.arch.weight_stationary, []
    in_registers = problem.dtype.itemsize == 2 and not pingpong.why_no_warp_groups(problem)
    for rows, widest, stages, most in _TILES:
        product = Im2col.of(problem, _bundle(problem, widest)).with_widest_loads()
        if gluon := stages == 0:
            product = dataclasses.replace(product, grain=4 * max(2, product.vector))
        tile = Tile(rows, widest, _depth(product)).cut_to(product)
        steps = tile.steps(product)
        depth_bytes = steps * tile.k * problem.dtype.itemsize
        if steps > _MOST_STEPS or depth_bytes > _MOST_BYTES:
            continue
        if gluon and (tile.m < 64 or tile.m * depth_bytes > _MOST_HELD or not in_registers):
            continue
        buffers = tile.m * (stages * depth_bytes + max(stages, 1) * tile.n * epilogue.bytes_per_element)
        resident = min(most, device.programs_per_sm(tile.n * depth_bytes + math.ceil(buffers)))
        if not resident:
            continue
        # The grid counts on `resident` programs to an SM. Any that did not fit would run as a second wave.
        registers = register_limit(_WARPS, resident)
        needed = tile.m * (depth_bytes // 4 + tile.n) // (32 * _WARPS) + _OTHER_REGISTERS
        needed += 8 * epilogue.running_sums
        if gluon and registers and needed > registers:
            continue
        across, down = product.tiles_across(tile.n), product.size[0] * ceil_div(product.m, tile.m)
        down = at_most(down, max(1, resident * device.sms // across))
        down = at_most(down, fewest_slots(epilogue.sums)) if epilogue.sums else down
        form = {"WIDE": max(2, min(product.vector, tile.k // 4))} if gluon else {"STAGES": stages}
        if epilogue.sums:
            form["KEPT"] = rows_kept(epilogue, tile.m, tile.n, _WARPS, after_mma=not gluon)
        found.append(
            Config(
                name=f"{NAME} {tile} " + (f"in registers {resident}" if gluon else f"{stages} stages"),
                template="conv/weight_stationary.py.jinja",
                constants=tile.constants | {"ACROSS": across, "STEPS": steps} | form,
                warps=_WARPS,
                stages=1,
                programs=across * down,
                cycles=_correction(product, stages, resident)
                * (problem.arch.sums_across_warps if form.get("KEPT") == 1 else 1)
                * (fitted.narrow if stages > 1 and tile.n < min(64, product.n) else 1)
                * cost.straddling(product, tile, copies_ahead=stages > 1)
                * cost.estimate(
                    product,
                    epilogue,
                    tile,
                    rate=fitted.share * cost.peak_rate(problem),
                    stages=1 + max(stages, 1) * steps,
                    resident=resident,
                    load_rate=problem.arch.l2_bytes * (1 + tile.n / tile.m),
                    overlapped=stages > 1,
                    setup=fitted.setup,
                ),
                gluon=gluon,
                problem=product,
                registers=registers,
                masks=product.masks(tile.n),
                slots=hint(down),
            )
        )
    if not found:
        raise Unsupported("its filters are too long to stay on an SM")
    return found


def _correction(product: Im2col, stages: int, resident: int) -> float:
    """Measured time over estimated time. Only wide loads gain from being copied ahead."""
    fitted, conv = product.arch.weight_stationary, product.conv
    if stages == 0:
        return 1 if conv.taps == 1 else fitted.short_filter if conv.k <= _SHORT_FILTER else fitted.long_filter
    wide = product.vector * product.dtype.itemsize >= 8 and conv.groups == 1
    form = fitted.no_copies if stages == 1 else fitted.wide_copies if wide else fitted.narrow_copies
    return form * (fitted.alone if resident == 1 else 1)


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
