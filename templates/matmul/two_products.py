"""Two products of the same rows and columns, which each tile computes one after the other.

They do not share an accumulator, since each is rounded to its own dtype before the epilogue sees it.
"""

import dataclasses

import sympy

from inductor_ext._failure import Unsupported
from inductor_ext._sizes import hint
from inductor_ext.problem.device import Device
from inductor_ext.problem.dtypes import HALVES
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.matrix import Matrix
from inductor_ext.problem.tensor import Tensor

from ..base import Config, Strategy
from ..heuristics import cost
from ..heuristics.tile import Tile
from . import pingpong
from .gemm import GemmProblem
from .problem import Problem

# Registers spill beyond this many sums of each product in a thread, or beyond half as many if the epilogue
# loads and stores more than `_FEW_TILES`.
_MOST_SUMS, _FEW_TILES = 64, 3
_MOST_WARPS = 8  # more would leave each thread fewer registers
_MOST_THIN_K = 64
_LONGEST_SIDE = 128  # of a tile of `pingpong`. A larger one leaves no registers for the second product.
_FLOAT32_STEP = 16  # of K. Multiply-adds outside the tensor cores are unrolled, and hold their operands.


@dataclasses.dataclass(frozen=True)
class TwoProducts:
    first: GemmProblem
    """A product of 16 bits, with any operand loader. The tiles are chosen for it."""
    second: Problem
    """A plain matmul with a static K. In float32 it is exact, even if TF32 is allowed."""

    prologue = offsets = operand_sum = gather = computable = None
    tf32 = False

    @property
    def device(self) -> Device:
        return self.first.device

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {**self.first.inputs, **{f"{name}2": operand for name, operand in self.second.inputs.items()}}

    @property
    def output(self) -> Matrix:
        return self.first.output

    @property
    def sum_length(self) -> sympy.Expr:
        return max(self.first.k, self.second.k)

    @property
    def products(self) -> sympy.Expr:
        return self.first.products + self.second.products

    @property
    def weights(self) -> Tensor:
        return self.first.weights

    @property
    def all_weights(self) -> list[Tensor]:
        return [*self.first.all_weights, *self.second.all_weights]

    @property
    def share_of_weights_read(self) -> float:
        return 1

    @property
    def scales(self) -> tuple[Matrix, ...]:
        return *self.first.scales, *self.second.scales

    def without_tf32(self) -> "TwoProducts":
        return self

    def stock_cycles(self, epilogue: Epilogue) -> float:
        return self.first.stock_cycles(epilogue) + cost.vendor(self.second)

    def why_no_win(self, epilogue: Epilogue) -> str | None:
        return None


class WithSecond:
    """Offers a strategy's configs of the `tensor_core` template, each with a loop for the second product."""

    def __init__(self, strategy: Strategy) -> None:
        self.NAME, self._strategy = strategy.NAME, strategy

    def configs(self, problem: TwoProducts, epilogue: Epilogue) -> list[Config]:
        problem.first.require_tensor_cores(since=(8, 0))
        most = _MOST_SUMS // (2 if len(epilogue.tile_loads) + len(epilogue.stores) > _FEW_TILES else 1)
        found = []
        for config in self._strategy.configs(problem.first, epilogue):
            warps = max(
                config.warps, config.constants["BLOCK_M"] * config.constants["BLOCK_N"] // (32 * most)
            )
            if warps <= _MOST_WARPS and "SPLITS" not in config.constants:
                found.append(_with_second(dataclasses.replace(config, warps=warps), problem))
        return found


class WithThinSecond:
    """Offers configs of `pingpong` that compute the second product in their unrolled epilogue.

    It runs under the other consumer's main loop, and reads its operands by pointers. So it must be as thin as
    an adapter.
    """

    NAME = pingpong.NAME

    def configs(self, problem: TwoProducts, epilogue: Epilogue) -> list[Config]:
        first, second = problem.first, problem.second
        assert isinstance(first, Problem)
        if second.dtype not in HALVES or second.k > _MOST_THIN_K or second.bias or second.size[0] != 1:
            raise Unsupported(
                f"the second product must be one of 16 bits, with no bias and a K up to {_MOST_THIN_K}"
            )
        return [
            dataclasses.replace(
                config,
                template="matmul/two_products_pingpong.py.jinja",
                cycles=config.cycles + second.arch.load_latency + cost.traffic(second, 0),
                problem=problem,
            )
            for config in pingpong.configs(first, epilogue)
            if not (config.options["looped"] or config.options["cooperative"])
            and len(config.options["parts"]) == 1
            and config.constants["CONSUMERS"] == 2
            and max(config.constants["BLOCK_M"], config.constants["BLOCK_N"]) <= _LONGEST_SIDE
        ]


def _with_second(config: Config, problem: TwoProducts) -> Config:
    second, (rows, cols, step) = problem.second, (config.constants[f"BLOCK_{axis}"] for axis in "MNK")
    # No deeper than the first product's blocks, whose shared memory it takes over.
    step = _FLOAT32_STEP if second.exact_fp32 else Tile(rows, cols, step).cut_to(second).k
    alone = second.arch.pointers.two_products_alone if config.warps == _MOST_WARPS else 1
    return dataclasses.replace(
        config,
        template="matmul/two_products.py.jinja",
        constants={**config.constants, "SECOND_K": step},
        cycles=alone * (config.cycles + _cycles(second, Tile(rows, cols, step), config)),
        problem=dataclasses.replace(problem, first=config.problem or problem.first),
    )


def _cycles(second: Problem, tile: Tile, config: Config) -> float:
    """What the second loop adds to the estimate. It starts with a wait for its first blocks."""
    gpu, waves = second.arch, -(-hint(config.programs) // second.device.sms)
    step = max(tile.m * tile.n * tile.k / cost.peak_rate(second), tile.stage_bytes(second) / gpu.l2_bytes)
    return gpu.load_latency + cost.smooth_max(waves * tile.steps(second) * step, cost.traffic(second, 0))
