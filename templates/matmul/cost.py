"""How long a matmul takes, in cycles of an SM's clock.

The estimates only order the candidates, and stand in for the race when nothing is timed. The constants, here
and in the strategies, are fitted to the times of all candidates for a few hundred problems on Hopper GPUs.
"""

import dataclasses
import math
from typing import TYPE_CHECKING

import sympy
from torch._inductor.runtime.runtime_utils import next_power_of_2

from inductor_ext._sizes import hint

from ..device import LAUNCH, MEMORY_BYTES
from ..epilogue import Epilogue
from ..parts.split_k import MOST_SPLITS
from ..tensor import ceil_div

if TYPE_CHECKING:
    from .product import Product

LANES = 128  # float32 instructions that an SM issues in a cycle
L2_BYTES = 52  # per SM and cycle
_EPILOGUE_BYTES = 200
LOAD_LATENCY = 750
_HANDING_IN = 2200  # a store, an atomic and a load, one after the other
_VENDORS_OVERHEAD = 1.08  # over the ideal. That makes a large plain product a tie with ours, as measured.
_VENDORS_START = 2500  # cycles, on top of a launch
_SECTOR = 32  # bytes
_SHORT_ROW = 256  # elements
_CACHED_CODE = 1500  # instructions of an epilogue that stay in the instruction cache


@dataclasses.dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    stacked: bool = False
    """Whether its slabs of 64 rows may come from different batches."""
    splits: int = 1
    """Programs that share its K."""
    crews: int = 1
    """Equal sets of them, each of which adds up its own sums first."""

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + f" split {self.splits}" * (self.splits > 1)

    @property
    def constants(self) -> dict[str, int]:
        return {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k}

    def scaled_to(self, problem: "Product") -> "Tile":
        """With the bytes and sums that this one has for a single product of 16-bit operands."""
        return Tile(self.m, self.n // problem.factors, self.k * 2 // problem.dtype.itemsize)

    def cut_to(self, problem: "Product") -> "Tile":
        """No larger than a static size needs, down to what a dot product takes."""
        sides = zip((self.m, self.n, self.k), problem.size[1:], strict=True)
        m, n, k = (
            min(side, max(16, next_power_of_2(int(size)))) if size.is_number else side for side, size in sides
        )
        return Tile(m, n, max(k, 32 // problem.dtype.itemsize))

    def count(self, problem: "Product") -> sympy.Expr:
        batches, m, n, _ = problem.size
        down = (
            ceil_div(batches * ceil_div(m, 64), self.m // 64)
            if self.stacked
            else batches * ceil_div(m, self.m)
        )
        down += problem.offsets.size[0] if problem.offsets else 0  # at most
        return down * problem.groups * ceil_div(n, self.n)

    def steps(self, problem: "Product") -> int:
        """Blocks of K for one program."""
        return math.ceil(hint(problem.k) / (self.k * self.splits))

    def stage_bytes(self, problem: "Product") -> int:
        """Of one block of each operand."""
        return (self.m + self.n * problem.factors) * self.k * problem.dtype.itemsize

    def shared_out(self, problem: "Product", crews: bool = False) -> list["Tile"]:
        """The splits of K that come nearest to one program for each SM, and to half and twice that."""
        steps, fill = self.steps(problem), problem.device.sms / hint(self.count(problem))
        most = MOST_SPLITS**2 if crews else MOST_SPLITS
        wanted = {min(int(fill * factor), steps // 2, most) for factor in (0.5, 1, 2)}
        # No program is left without a block.
        counts = sorted({math.ceil(steps / math.ceil(steps / count)) for count in wanted if count > 1})
        return [self.split_among(n) if crews else dataclasses.replace(self, splits=n) for n in counts]

    def split_among(self, count: int) -> "Tile":
        """That many programs, or a few less, in as many crews as add up soonest."""
        root = min(math.isqrt(count), MOST_SPLITS)
        forms = [
            (min(count // crews, MOST_SPLITS), crews) for crews in (1, *range(max(root - 2, 1), root + 1))
        ]
        most = max(size * crews for size, crews in forms)
        tiles = [dataclasses.replace(self, splits=size * crews, crews=crews) for size, crews in forms]
        return min((tile for tile in tiles if tile.splits >= 0.95 * most), key=lambda tile: tile.adding_up)

    @property
    def adding_up(self) -> float:
        """Cycles from the end of the last share to the tile's total."""
        rounds = [count for count in (self.splits // self.crews, self.crews) if count > 1]
        return sum(_HANDING_IN + count * self.m * self.n * 4 / L2_BYTES for count in rounds)

    @property
    def share_constants(self) -> dict[str, int]:
        return {name: count for name, count in (("SPLITS", self.splits), ("CREWS", self.crews)) if count > 1}

    def split_constants(self, problem: "Product") -> dict[str, int]:
        return self.share_constants | {"SPAN": self.steps(problem) * self.k} if self.splits > 1 else {}

    def split_workspace(self, problem: "Product") -> sympy.Expr:
        """A tile for each program and each crew, and a counter for each crew and for the whole."""
        crews = self.crews * (self.crews > 1)
        floats = (self.splits + crews) * self.m * self.n + 2 * (crews + 1)
        return self.count(problem) * floats if self.splits > 1 else 0


def peak_rate(problem: "Product") -> float:
    """Multiply-adds per SM and cycle, as the best kernels reach them."""
    if problem.exact_fp32:
        return LANES
    return 0.9 * problem.device.mma_per_cycle * 2 / problem.dtype.itemsize


def estimate(
    problem: "Product",
    epilogue: Epilogue,
    tile: Tile,
    *,
    rate: float,
    stages: int,
    resident: int,
    load_rate: float = L2_BYTES,
    overlapped: bool = False,
    code: float = 0,
    setup: float = 0,
    waits: float = 0,
) -> float:
    """`resident` programs share an SM. An `overlapped` program runs an epilogue under its next main loop.

    `code` counts the instructions of all copies of an unrolled epilogue. An epilogue idles for `waits`.
    """
    per_sm = math.ceil(hint(tile.count(problem)) * tile.splits / problem.device.sms)
    together = min(resident, per_sm)
    step = max(
        tile.m * tile.n * tile.k * problem.factors / rate,
        tile.stage_bytes(problem) / load_rate,
        LOAD_LATENCY / (max(stages - 1, 1) * together),
    )
    main = tile.steps(problem) * step
    issuing = (epilogue.instructions + 6) / LANES * (1 + 0.35 * max(0, code / _CACHED_CODE - 1))
    finish = tile.m * tile.n * (issuing + epilogue.bytes_per_element / _EPILOGUE_BYTES)
    finish += LOAD_LATENCY / together * (1 + len(epilogue.tile_loads)) + waits
    hidden = 0.7 if overlapped else 0.3 if together > 1 else 0
    busy = per_sm * (main + finish) - (per_sm - 1) * hidden * min(main, finish)
    busy += tile.adding_up
    return LAUNCH + setup + smooth_max(busy, traffic(problem, epilogue.bytes_per_element))


def straddling(problem: "Product", tile: Tile, copies_ahead: bool) -> float:
    """Times the estimate, if blocks cut short rows inside a sector, which two of them must then move."""
    _, _, n, k = problem.hints

    def cut(length: int, block: int) -> bool:
        return block < length <= _SHORT_ROW and length * problem.dtype.itemsize % _SECTOR != 0

    # A plain load finds the rest of a sector in L1. An asynchronous copy bypasses that.
    return (1.15 if cut(n, tile.n) else 1) * (1.3 if copies_ahead and cut(k, tile.k) else 1)


def vendor(problem: "Product", share: float = 1) -> float:
    """The vendor's kernel, at this share of the peak rate."""
    arithmetic = hint(problem.products) / (problem.device.sms * share * peak_rate(problem))
    ideal = smooth_max(arithmetic, traffic(problem, problem.output.dtype.itemsize))
    return LAUNCH + _VENDORS_START + _VENDORS_OVERHEAD * ideal


def stock(problem: "Product", epilogue: Epilogue) -> float:
    """The vendor's kernel, then a pointwise kernel if there is an epilogue."""
    elements = hint(sympy.prod(problem.output.size))
    sms, itemsize, cycles = problem.device.sms, problem.output.dtype.itemsize, vendor(problem)
    if epilogue.steps:
        per_element = max(
            (itemsize + epilogue.bytes_per_element) / MEMORY_BYTES, epilogue.instructions / LANES
        )
        cycles += LAUNCH + elements * per_element / sms
    return cycles


def traffic(problem: "Product", bytes_per_element: float) -> float:
    operands = sum(matrix.bytes for matrix in problem.inputs.values())
    return (operands + hint(sympy.prod(problem.output.size)) * bytes_per_element) / (
        MEMORY_BYTES * problem.device.sms
    )


def smooth_max(arithmetic: float, memory: float) -> float:
    """Where the two are close, they do not overlap fully."""
    return (arithmetic**3 + memory**3) ** (1 / 3)
