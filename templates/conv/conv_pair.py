"""A convolution and the 1x1 after it. Each block of the channels between them is used as it is made."""

import dataclasses
import math

import sympy
from torch._inductor.runtime.runtime_utils import next_power_of_2

from inductor_ext.problem.device import REGISTERS
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.prologue import Prologue
from inductor_ext.problem.tensor import Tensor, is_multiple

from .. import matmul
from ..base import Config
from ..heuristics import cost
from ..heuristics.tile import Tile
from .problem import Problem

NAME = "conv_pair"

# Channels of the result. A tile holds all of them, and with more of them two kernels are faster.
WIDEST = 64
VECTOR = 8  # channels in the widest load

# (rows, width of a block of the channels between, warps)
_AFTER_DEPTHWISE = (
    (128, 32, 4),
    (256, 32, 4),
    (64, 32, 4),
    (64, 64, 4),
    (128, 64, 8),
    (128, 32, 2),
    (64, 32, 2),
)
_AFTER_DENSE = ((128, 64, 4), (128, 64, 8), (64, 64, 4), (128, 128, 8))
_DEEPEST = 64  # input channels in one step of a dense convolution
_STAGES = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvPair(matmul.Problem):
    """The 1x1 as a matmul. The prologue makes `a` from the result of `conv`."""

    conv: Problem

    @staticmethod
    def of(first: Problem, between: Prologue, last: matmul.Problem) -> "ConvPair":
        fields = {field.name: getattr(last, field.name) for field in dataclasses.fields(last)}
        fields["prologue"] = between
        return ConvPair(conv=first, **fields)

    @property
    def inputs(self) -> dict[str, Tensor]:
        return self.conv.inputs | super().inputs

    @property
    def sum_length(self) -> sympy.Expr:
        return max(self.conv.k, self.k)

    @property
    def products(self) -> sympy.Expr:
        return self.conv.products + super().products


def configs(problem: ConvPair, epilogue: Epilogue) -> list[Config]:
    problem.require_tensor_cores(since=(8, 0))
    assert problem.prologue
    gpu, first, found = problem.arch, problem.conv, []
    depth = min(_DEEPEST, max(16, next_power_of_2(first.channels)))
    stages = 1 if first.depthwise else _STAGES
    for rows, between, warps in _AFTER_DEPTHWISE if first.depthwise else _AFTER_DENSE:
        tile = Tile(rows, WIDEST, between).cut_to(problem)
        first_bytes = 0 if first.depthwise else 2 * depth * (tile.m + tile.k)
        shared = stages * first_bytes + tile.stage_bytes(problem)
        registers = tile.m * (tile.n + 2 * tile.k) // (32 * warps) + 48
        resident = min(problem.device.programs_per_sm(shared), REGISTERS // (32 * warps * registers))
        if not resident or registers > 240:
            continue
        # A block of the channels between, in cycles.
        strip = _strip(first, tile.m * tile.k // (32 * warps)) if first.depthwise else 1
        instructions = problem.prologue.work.instructions + gpu.prologue_overhead
        if first.depthwise:
            block = tile.m * tile.k * (instructions + _instructions(first, strip)) / gpu.lanes
        else:
            multiplying = tile.m * tile.k * depth / (gpu.conv_pair.share * cost.peak_rate(problem))
            block = (
                first.taps * math.ceil(first.channels / depth) * max(multiplying, first_bytes / gpu.l2_bytes)
            )
            block += tile.m * tile.k * instructions / gpu.lanes
        area = tile.m * tile.n * tile.k
        block += area / cost.peak_rate(problem) + gpu.load_latency / resident
        found.append(
            Config(
                name=f"{NAME} {tile} {warps} warps",
                template="conv/conv_pair.py.jinja",
                constants=tile.constants | {"STRIP": strip} | ({} if first.depthwise else {"DEPTH": depth}),
                warps=warps,
                stages=stages,
                programs=tile.count(problem),
                cycles=(gpu.conv_pair.depthwise if first.depthwise else gpu.conv_pair.dense)
                * cost.estimate(problem, epilogue, tile, rate=area / block, stages=1, resident=resident),
            )
        )
    return found


def _strip(first: Problem, held: int) -> int:
    """How many neighbouring pixels a thread computes. It has `held` elements, and loads whole vectors."""
    fitting = (strip for strip in (8, 4, 2) if strip * VECTOR <= held)
    return next((strip for strip in fitting if is_multiple(first.axes[-1].outputs, strip)), 1)


def _instructions(first: Problem, strip: int) -> float:
    """For one element of a depthwise convolution."""
    across = first.axes[-1]
    span = (strip - 1) * across.stride + (across.taps - 1) * across.dilation + 1
    return first.taps + first.arch.conv_pair.load * first.taps / across.taps * span / strip
