"""What the matmul templates compute: a batch of (m by k) @ (k by n), however the operands are read."""

import abc
import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import sympy
import torch

from inductor_ext._failure import Unsupported
from inductor_ext._sizes import hint
from inductor_ext.problem.device import Device
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.gather import Gather
from inductor_ext.problem.matrix import Matrix
from inductor_ext.problem.partial_sums import ColumnSum
from inductor_ext.problem.tensor import Tensor

from ..heuristics import arch, cost
from ..heuristics.arch import Arch

if TYPE_CHECKING:
    from typing_extensions import Self

    from inductor_ext.problem.prologue import Prologue


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmProblem(abc.ABC):
    loader: ClassVar[str]
    """The template whose macros read the operands."""
    batches_share_input: ClassVar[bool] = False
    """Whether the same tile of each batch reads the same rows, so that those should run together."""

    output: Matrix
    tf32: bool
    device: Device
    bias: Matrix | None = None
    alpha: float = 1
    beta: float = 1
    groups: int = 1
    """The count of products that lie side by side in the output, each n wide."""
    scales: tuple[Matrix, ...] = ()
    fast_accum: bool = True
    """Whether tensor cores may sum all of K. They keep few bits of a sum of float8 products."""
    second: "Self | None" = None
    prologue: "Prologue | None" = None
    offsets: Tensor | None = None
    operand_sum: ColumnSum | None = None
    gather: Gather | None = None

    @property
    @abc.abstractmethod
    def inputs(self) -> Mapping[str, Tensor]: ...

    @property
    @abc.abstractmethod
    def k(self) -> sympy.Expr: ...

    if TYPE_CHECKING:  # a subclass may have it as a field

        @property
        def weights(self) -> Tensor: ...

    @property
    def arch(self) -> Arch:
        """The cost model's constants for its GPU."""
        return arch.of(self.device)

    @property
    def m(self) -> sympy.Expr:
        return self.output.size[1]

    @property
    def n(self) -> sympy.Expr:
        return self.output.size[2] / self.groups

    @functools.cached_property
    def size(self) -> tuple[sympy.Expr, ...]:
        """(batches, m, n, k)"""
        return self.output.size[0], self.m, self.n, self.k

    @property
    def hints(self) -> tuple[int, ...]:
        """The values of `size` in the call being compiled."""
        return tuple(map(hint, self.size))

    @property
    def sum_length(self) -> sympy.Expr:
        return self.k

    @property
    def products(self) -> sympy.Expr:
        return sympy.prod(self.output.size) * self.k * self.factors

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which the operands are multiplied."""
        return self.output.dtype

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.float32 if self.dtype.is_floating_point else torch.int32

    @property
    def factors(self) -> int:
        """The count of blocks of weights that a tile multiplies with each block of the first operand."""
        return 2 if self.second else 1

    @property
    def all_weights(self) -> list[Tensor]:
        return [operand for name, operand in self.inputs.items() if re.fullmatch(r"[BW]\d*", name)]

    @property
    def has_fewer_rows_than_groups(self) -> bool:
        """Whether that is so in every call. Then the rows limit the count of tiles, and not the groups."""
        return bool(self.offsets and self.m.is_number and self.m < self.offsets.size[0])

    @property
    def share_of_weights_read(self) -> float:
        return min(1, hint(self.m) / hint(self.offsets.size[0])) if self.offsets else 1

    @property
    def exact_fp32(self) -> bool:
        return self.dtype == torch.float32 and not self.tf32

    @property
    def on_tensor_cores(self) -> bool:
        return not self.exact_fp32 and self.device.capability >= (8, 0)

    @property
    def aligned(self) -> bool:
        """Whether the operands can be loaded 16 bytes at a time."""
        return False

    @property
    def computable(self) -> Matrix | None:
        return None

    @property
    def summable(self) -> Matrix | None:
        """The first operand with a row for each step of K, if it is stored so, as in a weight's gradient."""
        return None

    def tiles_across(self, width: int) -> int:
        """The count of tiles of this width in a row. Needs a static n."""
        return self.groups * -(-int(self.n) // width)

    def masks(self, width: int) -> dict[str, str]:
        """The store masks that keep tiles of this width from writing into the next group."""
        return {"cols": "(cols < right)"} if self.groups > 1 and self.n % width else {}

    def without_tf32(self) -> Any:
        return dataclasses.replace(self, tf32=False)

    def stock_cycles(self, epilogue: Epilogue) -> float:
        return cost.stock(self, epilogue)

    def why_no_win(self, epilogue: Epilogue) -> str | None:
        return None

    def why_no_bf16x6(self) -> str | None:
        """Why its operands cannot be split into bfloat16 parts with a gain, as `bf16x6` does."""
        if not self.exact_fp32:
            return "it is for float32 that may not be rounded to TF32"
        if self.device.capability < (8, 0) or cost.bf16x6_rate(self) <= self.arch.lanes:
            return "this GPU's tensor cores are not six times as fast as its float32 units"
        return None

    def require_tensor_cores(self, since: tuple[int, int]) -> None:
        if self.dtype.is_floating_point and self.dtype.itemsize == 1:
            since = max(since, (8, 9))
        if self.device.capability < since:
            raise Unsupported(f"needs sm_{since[0]}{since[1]} or later")
        if self.exact_fp32:
            raise Unsupported("tensor cores would round float32 to TF32, which is not allowed")
