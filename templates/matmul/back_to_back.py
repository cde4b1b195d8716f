"""Two products and the code between them. Each block of the hidden layer is used as it is made."""

import dataclasses

import sympy

from inductor_ext.problem.device import REGISTERS
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.prologue import Prologue
from inductor_ext.problem.tensor import Tensor

from ..base import Config
from ..heuristics import cost
from ..heuristics.tile import Tile
from .problem import Problem

NAME = "back_to_back"

WIDEST = 256  # of the input and of the output: a program holds whole rows of both

# (rows, width of a block of the hidden layer, warps, stages)
_TILES = ((128, 64, 8, 3), (64, 64, 4, 2), (64, 32, 4, 3))


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackToBack(Problem):
    """Two products in a row. The prologue makes `a` from the result of `first`.

    If the prologue has an `earlier` one, that makes the first operand of `first`.
    """

    first: Problem

    @staticmethod
    def of(first: Problem, between: Prologue, last: Problem) -> "BackToBack":
        fields = {field.name: getattr(last, field.name) for field in dataclasses.fields(last)}
        fields["prologue"] = between
        return BackToBack(first=first, **fields)

    @property
    def inputs(self) -> dict[str, Tensor]:
        own = {f"{name}2": operand for name, operand in super().inputs.items() if name != "A"}
        computed = "A" if self.prologue and self.prologue.earlier else None
        return {name: operand for name, operand in self.first.inputs.items() if name != computed} | own

    @property
    def products(self) -> sympy.Expr:
        return self.first.products + super().products


def configs(problem: BackToBack, epilogue: Epilogue) -> list[Config]:
    problem.require_tensor_cores(since=(8, 0))
    assert problem.prologue
    gpu, fitted = problem.arch, problem.arch.back_to_back
    device, found, runs = problem.device, [], _runs(int(problem.first.k))
    depth, width = sum(length for _, length in runs), Tile(16, WIDEST, 16).cut_to(problem).n
    for rows, hidden, warps, stages in _TILES:
        tile = Tile(rows, width, hidden)
        shared = 2 * (rows * depth + stages * hidden * (depth + width))
        registers = rows * (width + 2 * hidden) // (32 * warps) + 40
        resident = min(device.programs_per_sm(shared), REGISTERS // (32 * warps * registers))
        if not resident or registers > 240:
            continue
        # A block of the hidden layer, in cycles.
        multiplying = rows * hidden * (depth + width) / (fitted.share * cost.peak_rate(problem))
        activating = rows * hidden * (problem.prologue.work.instructions + 4) / gpu.lanes
        block = (multiplying + activating + fitted.wait) * (fitted.shared_sm if resident > 1 else 1)
        block = max(block, 2 * hidden * (depth + width) / gpu.l2_bytes)
        rate = rows * width * hidden / block
        norm = problem.prologue.earlier
        waits = rows * depth * (norm.work.instructions + gpu.prologue_overhead) / gpu.lanes if norm else 0
        found.append(
            Config(
                name=f"{NAME} {tile} {warps} warps",
                template="matmul/back_to_back.py.jinja",
                constants=tile.constants,
                warps=warps,
                stages=stages,
                programs=tile.count(problem),
                cycles=cost.estimate(
                    problem, epilogue, tile, rate=rate, stages=stages, resident=resident, waits=waits
                ),
                options={"runs": runs},
            )
        )
    return found


def _runs(depth: int) -> list[tuple[int, int]]:
    """Covers `depth` with powers of two, with little to spare. Returns the (start, length) of each."""
    runs, start, padded = [], 0, -(-depth // 32) * 32
    while start < padded:
        runs.append((start, 1 << (padded - start).bit_length() - 1))
        start += runs[-1][1]
    return runs
