"""Float32 on tensor cores, with float32's accuracy and range.

Each operand is the exact sum of three bfloat16 parts. Of their nine products, the six largest are computed;
the rest come to less than one rounding of float32. Two parts, of any 16-bit or TF32 type, would not hold all
24 bits, so that a product with an identity matrix would not be exact.

- Tensor cores truncate their sums. So they sum one block of K only, and ordinary adds join the blocks.
- The operands are scaled up by a power of two first, so that the parts of the least subnormal still exist.
- Infinities, NaNs, and values so large that the scaling overflows all leave a sum that is not finite. Those
  sums alone are computed again, with plain float32 multiply-adds.

The operands are split inside the kernel, so it needs no second launch and no copy of them.
"""

import contextlib
import dataclasses
import math

from torch._inductor.virtualized import V

from inductor_ext._failure import Unsupported
from inductor_ext._sizes import hint
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.tensor import at_most

from ..base import Config
from ..heuristics import cost
from ..heuristics.tile import Tile
from ..parts.split_k import MOST_SPLITS
from . import pingpong
from .gemm import GemmProblem
from .problem import Problem

NAME = "bf16x6"

_SCALE_BITS = 24  # makes 2^-149 a normal bfloat16
_SHORTEST_K = 64  # from here on, a block's truncations stay within the K roundings of a float32 sum
_NOISE = 2**-20  # below what the loss of an operand's third part would add to the mean error
BLOCK_K = 32
_STAGES = 4
_CONSTANTS = {"SCALE_BITS": _SCALE_BITS, "shortest_k": _SHORTEST_K}


def configs(problem: Problem, epilogue: Epilogue) -> list[Config]:
    found = by_pointers(problem, epilogue)
    with contextlib.suppress(Unsupported):  # it asks more of the GPU and of the layouts
        problem.require_tma()
        found += by_tma(problem, epilogue)
    return found


def by_pointers(problem: GemmProblem, epilogue: Epilogue, split_k: bool = True) -> list[Config]:
    """Plain Triton, for any operand loader and any GPU with bfloat16 tensor cores."""
    require(problem, epilogue)
    fitted, found = problem.arch.bf16x6, []
    for (m, n), warps, resident, share in fitted.pointer_tiles:
        whole = Tile(m, n, BLOCK_K).cut_to(problem)
        if not problem.aligned and whole.m * whole.n > 32 * 32 * warps:
            continue  # an address for each element leaves no registers for more than 32 sums a thread
        for tile in [whole, *(_k_splits(problem, whole) if split_k else ())]:
            cycles = cost.estimate(
                problem,
                epilogue,
                tile,
                rate=share * cost.bf16x6_rate(problem),
                stages=3 if problem.aligned else 1,
                resident=resident,
                load_rate=None if problem.aligned else problem.arch.pointers.unaligned_bytes,
            )
            found.append(
                Config(
                    name=f"{NAME} {tile}",
                    template="matmul/bf16x6.py.jinja",
                    constants=tile.constants | tile.slice_constants,
                    warps=min(warps, max(2, tile.m * tile.n // 256)),
                    stages=3,
                    programs=tile.count(problem) * tile.splits,
                    cycles=cycles,
                    options=_CONSTANTS,
                    workspace=tile.split_workspace(problem),
                    noise=_NOISE,
                )
            )
    return found


def by_tma(problem: GemmProblem, epilogue: Epilogue) -> list[Config]:
    """Gluon with warps in roles, for Hopper. The problem's loader must be one for TMA."""
    require(problem, epilogue)
    if reason := pingpong.why_no_warp_groups(problem):
        raise Unsupported(reason)
    fitted, found = problem.arch.bf16x6, []
    for width, share in fitted.tma_widths:
        whole = Tile(128, width, BLOCK_K)
        for tile in [whole, *_k_splits(problem, whole)]:
            halves = 2 * tile.count(problem)
            found.append(
                Config(
                    name=f"{NAME} tma {tile}",
                    template="matmul/bf16x6_tma.py.jinja",
                    constants=tile.constants | tile.slice_constants | {"STAGES": _STAGES},
                    warps=4,
                    stages=1,
                    programs=at_most(tile.count(problem) * tile.splits, problem.device.sms),
                    cycles=cost.estimate(
                        problem,
                        epilogue,
                        tile,
                        rate=share * cost.bf16x6_rate(problem),
                        stages=_STAGES,
                        resident=1,
                        setup=problem.arch.pingpong.setup,
                    ),
                    # These pick the form of the macros that it shares with `pingpong`.
                    options=_CONSTANTS | pingpong.PLAIN | {"M64_TILES": 1},
                    gluon=True,
                    workspace=halves * (tile.splits * 64 * width + 2) if tile.splits > 1 else 0,
                    noise=_NOISE,
                )
            )
    return found


def require(problem: GemmProblem, epilogue: Epilogue) -> None:
    if reason := problem.why_no_bf16x6():
        raise Unsupported(reason)
    if V.graph.sizevars.statically_known_lt(problem.sum_length, _SHORTEST_K):
        raise Unsupported(f"needs a K of {_SHORTEST_K} or more")
    if epilogue.reduces:
        raise Unsupported("it does not reduce along rows")


def _k_splits(problem: GemmProblem, tile: Tile) -> list[Tile]:
    """The split of K, if any, that leaves the last wave of programs least empty for what it costs."""
    count = tile.count(problem)
    if not count.is_number:  # a larger call would need a larger workspace, and no split
        return []
    gpu, sms = problem.arch, problem.device.sms
    step = tile.m * tile.n * tile.k / cost.bf16x6_rate(problem)

    def cycles(split: Tile) -> float:
        waves = math.ceil(hint(count) * split.splits / sms)
        return waves * (split.steps(problem) * step + split.reduction_cycles(gpu))

    most = min(tile.steps(problem) // 4, MOST_SPLITS, 8 * sms // hint(count))
    best = min((dataclasses.replace(tile, splits=n) for n in range(1, max(most, 1) + 1)), key=cycles)
    return [best] if best.splits > 1 else []
