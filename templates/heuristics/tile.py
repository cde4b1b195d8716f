"""A tile of a matmul, and the ways to split its K among programs."""

import dataclasses
import math
from typing import TYPE_CHECKING

import sympy
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch.utils._sympy.functions import FloorDiv, Max, Min

from inductor_ext._sizes import hint
from inductor_ext.problem.tensor import ceil_div

from ..parts.split_k import MOST_SPLITS
from .arch import Arch

if TYPE_CHECKING:
    from ..matmul.gemm import GemmProblem

_MOST_FILL = 2  # programs for each SM, up to which they share tiles


@dataclasses.dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    stacked: bool = False
    """Whether its m64 MMA tiles may come from different batches."""
    splits: int = 1
    """The count of split-K slices, each of which has a program."""
    slice_groups: int = 1
    """The count of equal first-level groups of slices, each of which adds up its own sums first."""
    taps: int = 1
    """The count of a filter's rows that one stage serves. Each adds an m64 tile, and a block of weights."""

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + f" split {self.splits}" * (self.splits > 1)

    @property
    def constants(self) -> dict[str, int]:
        return {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k}

    def scaled_to(self, problem: "GemmProblem") -> "Tile":
        """The tile that has, for this problem, the bytes and sums of this one for one 16-bit product."""
        return Tile(self.m, self.n // problem.factors, self.k * 2 // problem.dtype.itemsize)

    def cut_to(self, problem: "GemmProblem") -> "Tile":
        """The tile cut down to the problem's static sizes, but no further than a dot product allows."""
        sides = zip((self.m, self.n, self.k), problem.size[1:], strict=True)
        m, n, k = (
            min(side, max(16, next_power_of_2(int(size)))) if size.is_number else side for side, size in sides
        )
        return Tile(m, n, max(k, 32 // problem.dtype.itemsize))

    def count(self, problem: "GemmProblem") -> sympy.Expr:
        batches, m, n, _ = problem.size
        down = (
            ceil_div(batches * ceil_div(m, 64), self.m // 64)
            if self.stacked
            else batches * ceil_div(m, self.m)
        )
        if problem.offsets:  # at most
            down = m if problem.has_fewer_rows_than_groups else down + problem.offsets.size[0]
        return down * problem.groups * ceil_div(n, self.n)

    def steps(self, problem: "GemmProblem") -> int:
        """The count of blocks of K for one program."""
        return math.ceil(hint(problem.k) / (self.k * self.splits))

    def stage_bytes(self, problem: "GemmProblem") -> int:
        """The bytes of one block of each operand."""
        rows, columns = self.m + 64 * (self.taps - 1), self.n * problem.factors * self.taps
        return (rows + columns) * self.k * problem.dtype.itemsize

    def filled_slices(self, problem: "GemmProblem", count: int) -> int:
        """How many of `count` equal slices of K get a block."""
        steps = self.steps(problem)
        return math.ceil(steps / math.ceil(steps / count))

    def k_splits(self, problem: "GemmProblem", slice_groups: bool = False) -> list["Tile"]:
        """The splits of K that come nearest to one program for each SM, and to half and twice that."""
        steps, fill = self.steps(problem), problem.device.sms / hint(self.count(problem))
        slice_groups = slice_groups and self.count(problem).is_number  # they need a fixed count of slices
        most = MOST_SPLITS**2 if slice_groups else MOST_SPLITS
        wanted = {min(int(fill * factor), steps // 2, most) for factor in (0.5, 1, _MOST_FILL)}
        counts = sorted({self.filled_slices(problem, count) for count in wanted if count > 1})
        return [
            self.split_among(n, problem.arch) if slice_groups else dataclasses.replace(self, splits=n)
            for n in counts
        ]

    def split_among(self, count: int, gpu: Arch) -> "Tile":
        """The tile split into `count` slices or a few less, in the first-level groups that add up soonest."""
        root = min(math.isqrt(count), MOST_SPLITS)
        forms = [
            (min(count // slice_groups, MOST_SPLITS), slice_groups)
            for slice_groups in (1, *range(max(root - 2, 1), root + 1))
        ]
        most = max(size * slice_groups for size, slice_groups in forms)
        tiles = [
            dataclasses.replace(self, splits=size * slice_groups, slice_groups=slice_groups)
            for size, slice_groups in forms
        ]
        return min(
            (tile for tile in tiles if tile.splits >= 0.95 * most),
            key=lambda tile: tile.reduction_cycles(gpu),
        )

    def reduction_cycles(self, gpu: Arch) -> float:
        """The cycles from the end of the last slice to the tile's total."""
        rounds = [count for count in (self.splits // self.slice_groups, self.slice_groups) if count > 1]
        return sum(gpu.split_k_exchange + count * self.m * self.n * 4 / gpu.l2_bytes for count in rounds)

    @property
    def slice_constants(self) -> dict[str, int]:
        return {
            name: count
            for name, count in (("SPLITS", self.splits), ("SLICE_GROUPS", self.slice_groups))
            if count > 1
        }

    def split_constants(self, problem: "GemmProblem") -> dict[str, int]:
        """With a dynamic K there is no `SPAN`, and the kernel computes it."""
        static = self.splits > 1 and problem.k.is_number
        return self.slice_constants | ({"SPAN": self.steps(problem) * self.k} if static else {})

    def split_options(self, problem: "GemmProblem") -> dict[str, sympy.Expr]:
        """For a dynamic count of tiles, from which the kernel finds how many programs each has."""
        count = self.count(problem)
        return {"tile_count": count} if self.splits > 1 and not count.is_number else {}

    def programs(self, problem: "GemmProblem") -> sympy.Expr:
        """If a call has more tiles than were expected, fewer programs share each, down to one."""
        count = self.count(problem)
        if self.splits == 1 or count.is_number:
            return count * self.splits
        return count * Max(1, Min(self.splits, FloorDiv(_MOST_FILL * problem.device.sms, count)))

    def split_workspace(self, problem: "GemmProblem") -> sympy.Expr:
        """The floats for split-K: a tile for each slice and group, and a counter for each group and the
        whole.
        """
        if self.splits == 1:
            return 0
        if not (count := self.count(problem)).is_number:  # tiles that have one program need none
            return Min(count * self.splits, _MOST_FILL * problem.device.sms) * (self.m * self.n + 2)
        slice_groups = self.slice_groups * (self.slice_groups > 1)
        return count * ((self.splits + slice_groups) * self.m * self.n + 2 * (slice_groups + 1))
