"""An attention call as the templates see it.

Every operand is a batch of matrices, with one for each head of each sequence. The kernels count those heads
in one row, so they need not know how the batch is split into dimensions.
"""

import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence

import sympy
import torch
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from inductor_ext.problem.device import Device
from inductor_ext.problem.tensor import Tensor
from inductor_ext.templates.base import Config

#: Queries and keys along one side of a block of a mask's summary.
SUMMARY_BLOCK = 64
#: A block's entry in the summary packs two counts: `shown + TESTED * tested`. A score is shown if the mask
#: does not hide it, and tested if the mask changes it. `TESTED` exceeds the most that a block can show.
TESTED = 2 * SUMMARY_BLOCK**2
#: A key is skipped if its additive mask is at most `HIDES`, and that of another key is above `SHOWS`.
#: The first is the lowest float16, which PyTorch itself gives to cuDNN in place of False.
HIDES, SHOWS = -65504.0, -16384.0

#: The sizes of the dimensions that a batch is split into, each with whether the operand repeats along it.
Broadcast = tuple[tuple[sympy.Expr, bool], ...]


def heads_in_common(broadcasts: Sequence[Broadcast]) -> sympy.Expr:
    """How many heads in a row are known to have the same matrix."""
    count = sympy.S.One
    for size, repeats in reversed(broadcasts[0] if broadcasts else ()):
        if not repeats and size != 1:
            break
        count *= size
    return count


class Storage(enum.Enum):
    """How the floats of a bias or a mask are stored."""

    PLAIN = enum.auto()
    INTERLEAVED = enum.auto()
    """With the columns that one thread holds in an MMA's result side by side."""
    BASE_2 = enum.auto()
    """Times log2(e), so that a score needs no multiplication after it is added."""


@dataclasses.dataclass(frozen=True)
class Matrices:
    tensor: Tensor
    """Its last two dimensions are the rows and the columns."""
    broadcasts: tuple[Broadcast, ...] = ()
    """Applied in turn, they take the number of a head to that of a matrix of `tensor`."""
    factor: float = 1.0
    """For a bias, what it is multiplied by."""
    replaces: bool = False
    """Whether it stands for a boolean mask. Where it is not 0 it then replaces the score, even a NaN."""
    storage: Storage = Storage.PLAIN

    @property
    def is_one_row(self) -> bool:
        return bool(self.tensor.stride[-2] == 0)

    @property
    def heads_in_common(self) -> sympy.Expr:
        return heads_in_common(self.broadcasts)

    @property
    def batch(self) -> list[tuple[sympy.Expr, sympy.Expr]]:
        """The sizes and strides of the tensor's other dimensions, merged where they can be."""
        return _merged(self.tensor.size[:-2], self.tensor.stride[:-2])

    def start(self, head: sympy.Expr) -> sympy.Expr:
        """The offset of this head's matrix in the buffer."""
        return self.tensor.offset + _offset(
            self._number(head), self.tensor.size[:-2], self.tensor.stride[:-2]
        )

    def coordinates(self, head: sympy.Expr) -> list[sympy.Expr]:
        """Of this head's matrix, along the dimensions of `batch`."""
        return _coordinates(self._number(head), [size for size, _ in self.batch])

    def _number(self, head: sympy.Expr) -> sympy.Expr:
        for broadcast in self.broadcasts:
            kept = [sympy.S.One if repeats else size for size, repeats in broadcast]
            steps = [0 if repeats else sympy.prod(kept[d + 1 :]) for d, (_, repeats) in enumerate(broadcast)]
            head = _offset(head, [size for size, _ in broadcast], steps)
        return head


def _merged(
    sizes: Sequence[sympy.Expr], strides: Sequence[sympy.Expr]
) -> list[tuple[sympy.Expr, sympy.Expr]]:
    merged: list[tuple[sympy.Expr, sympy.Expr]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size != 1:
            merged.append((size, stride))
    return merged


def _coordinates(index: sympy.Expr, sizes: Sequence[sympy.Expr]) -> list[sympy.Expr]:
    """Of the element that comes at `index` when the last dimension runs fastest."""
    inner = [sympy.sympify(sympy.prod(sizes[d + 1 :])) for d in range(len(sizes))]
    return [
        ModularIndexing(index, inner[d], size) if d else FloorDiv(index, inner[d])
        for d, size in enumerate(sizes)
    ]


def _offset(index: sympy.Expr, sizes: Sequence[sympy.Expr], strides: Sequence[sympy.Expr]) -> sympy.Expr:
    merged = _merged(sizes, strides)
    places = _coordinates(index, [size for size, _ in merged])
    return sympy.Add(*(place * stride for place, (_, stride) in zip(places, merged, strict=True)))


@dataclasses.dataclass(frozen=True)
class Shape:
    """All that decides which kernels serve a call."""

    device: Device
    dtype: torch.dtype
    heads: sympy.Expr
    """Of the queries, over the whole batch."""
    group: sympy.Expr
    """How many of them in a row share their keys and values."""
    queries: sympy.Expr
    keys: sympy.Expr
    key_size: int
    value_size: int
    scale: float
    cap: float | None
    """With a soft cap, a scaled score s becomes `cap * tanh(s / cap)` before any bias is added."""
    causal: bool
    """Whether query i sees only the keys up to i."""
    bias_bytes: int
    """For each score, of the biases that differ from query to query."""
    rows_are_aligned: bool
    """Whether the rows of Q, K and V are contiguous, and known to start at multiples of 16 bytes."""
    needs_logsumexp: bool
    without_keys: float
    """The result for a query that sees no key: 0 in SDPA, and NaN after a plain softmax."""
    hints: Mapping[sympy.Symbol, int]
    """The values of the symbols in the call being compiled."""

    def hint(self, size: sympy.Expr) -> int:
        return int(sympy.sympify(size).xreplace(self.hints))

    @property
    def has_wgmma(self) -> bool:
        return self.device.capability >= (9, 0) and self.device.capability < (12, 0)


class MaskForm(enum.Enum):
    """How a kernel takes the mask."""

    ADDED = enum.auto()
    """As one more bias."""
    SUMMARISED = enum.auto()
    """As `mask`, in bits if it is boolean, and `blocks`, which says which blocks are hidden or open."""
    SCANNED = enum.auto()
    """As `mask`, just as it is."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """One way to compute a call, by kernels that run one after the other."""

    name: str
    kernels: tuple[Config, ...]
    mask_form: MaskForm
    needs_tma: bool = False
    """Whether TMA reads Q, K and V."""
    interleaves_biases: bool = False
    """Whether it reads a bias that several heads share from an interleaved copy."""


def pieces(size: int, most: int = 2) -> list[tuple[int, int]]:
    """Covers `size` columns with at most so many blocks, as (start, width), for `tl.dot` to take.

    Each width is a power of two, and at least 16.
    """
    whole = max(next_power_of_2(size), 16)
    if most > 1 and whole > max(size, 16):
        rest = [(whole // 2 + start, width) for start, width in pieces(size - whole // 2, most - 1)]
        if covered(rest) < whole:
            return [(0, whole // 2), *rest]
    return [(0, whole)]


def covered(blocks: Sequence[tuple[int, int]]) -> int:
    return sum(blocks[-1])


def fits(shape: Shape, shared: int, floats: float, warps: int) -> bool:
    """Whether a program fits that holds `shared` bytes, and so many floats in the registers of its warps."""
    return shared <= shape.device.shared_per_program and math.ceil(floats / (32 * warps)) <= 208
