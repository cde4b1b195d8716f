"""Random tensors that stand in for a graph's buffers. The user's tensors and random state are not touched."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Collection, Mapping

import sympy
import torch

from inductor_ext._sizes import hint
from inductor_ext.problem.dtypes import FLOATS

Fill = Callable[[torch.Tensor, torch.Generator], object]


@dataclasses.dataclass(frozen=True)
class Block:
    """The length, dtype and device of a buffer's flat memory."""

    length: sympy.Expr
    dtype: torch.dtype
    device: str
    rises_to: sympy.Expr | None = None
    """If it holds the row offsets of a grouped matmul, the value of the last."""
    below: sympy.Expr | None = None
    """If it holds the indices of a gather, their limit."""
    start: int = 0
    """How many elements of the buffer lie before the block. Nothing touches them."""


@dataclasses.dataclass(frozen=True)
class View:
    buffer: str
    size: tuple[sympy.Expr, ...]
    stride: tuple[sympy.Expr, ...]
    offset: sympy.Expr


class Buffers(dict[str, torch.Tensor]):
    """Flat memory by buffer name, made on first use. The same name gets the same values every time."""

    def __init__(
        self,
        blocks: Mapping[str, Block],
        fill: Fill,
        positive: Collection[str],
        outputs: Collection[str] = (),
    ) -> None:
        """`outputs` start as NaN. Buffers such as a variance must be `positive`, or all results are NaN."""
        super().__init__()
        self._blocks, self._fill, self._positive, self._outputs = blocks, fill, positive, outputs

    def __missing__(self, name: str) -> torch.Tensor:
        block = self._blocks[name]
        length = hint(block.length)
        generator = torch.Generator(block.device).manual_seed(zlib.crc32(name.encode()))
        if block.rises_to is not None:
            ends = torch.rand(length, generator=generator, device=block.device).double().add_(0.5).cumsum(0)
            memory = (ends / ends[-1] * hint(block.rises_to)).round()
        elif block.below is not None:
            memory = torch.randint(hint(block.below), (length,), generator=generator, device=block.device)
        elif block.dtype.is_floating_point or block.dtype == torch.int8:
            dtype = block.dtype if block.dtype in FLOATS else torch.float16
            memory = torch.full((length,), math.nan, dtype=dtype, device=block.device)
            if name not in self._outputs:
                self._fill(memory, generator)
            if name in self._positive:
                memory.abs_().add_(0.25)
            if block.dtype == torch.int8:
                memory.mul_(4).round_().nan_to_num_(127)
        else:
            memory = torch.empty(length, dtype=torch.uint8, device=block.device).random_(
                2, generator=generator
            )
        return self.setdefault(name, memory.to(block.dtype))

    def view(self, view: View) -> torch.Tensor:
        return self.viewer(view)()

    def viewer(self, view: View) -> Callable[[], torch.Tensor]:
        """Gives the view of the memory that the buffer has at that time."""
        size, stride = ([hint(value) for value in values] for values in (view.size, view.stride))
        offset = hint(view.offset) - self._blocks[view.buffer].start
        return functools.partial(self[view.buffer].as_strided, size, stride, offset)

    def argument(self, name: str) -> torch.Tensor | int:
        """What a kernel is passed for a buffer.

        A kernel adds an operand's offset itself, so it gets the address where the whole buffer would start.
        The launchers take a number as it is, but reject a tensor that points outside the GPU's memory.
        """
        memory, start = self[name], self._blocks[name].start
        return memory.data_ptr() - start * memory.itemsize if start else memory

    def with_copies_of(self, names: Collection[str]) -> "Buffers":
        """Returns buffers that share this memory, apart from new copies of those named."""
        other = Buffers(self._blocks, self._fill, self._positive, self._outputs)
        other.update(self | {name: self[name].clone() for name in names})
        return other

    def with_groups_shifted(self, offsets: str, shift: int) -> "Buffers":
        """The same, with new `offsets` that give each group's rows to the group `shift` places later."""
        other = self.with_copies_of([offsets])
        ends = other[offsets]
        ends.copy_(ends.diff(prepend=ends.new_zeros(1)).roll(shift).cumsum(0))
        return other


def random_normal(sum_length: int) -> Fill:
    """Fills with normal values whose sums of `sum_length` products have a spread of 1.

    Realistic values matter for timing too, since the GPU's clock depends on the data.
    """
    return lambda memory, generator: memory.normal_(0, sum_length**-0.25, generator=generator)


def exact_inputs(sum_length: int) -> Fill:
    """Fills with quarters, so few nonzero that sums of products are exact in bfloat16 in any order."""
    share = min(0.6, 20 / math.sqrt(sum_length))
    reach = 0.5 / (1 - share)
    return lambda memory, generator: memory.uniform_(-reach, reach, generator=generator).round_().mul_(0.25)
