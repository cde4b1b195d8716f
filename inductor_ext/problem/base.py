"""What autotuning and code generation need to know of a matmul or a convolution."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import sympy

from .device import Device
from .epilogue import Epilogue
from .gather import Gather
from .matrix import Matrix
from .partial_sums import ColumnSum
from .prologue import Prologue
from .tensor import Tensor


class Problem(Protocol):
    @property
    def device(self) -> Device: ...

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        """The operands, by the names that templates know them by."""

    @property
    def output(self) -> Matrix: ...

    @property
    def second(self) -> "Problem | None":
        """Another product with the same rows and columns, which each tile computes too."""

    @property
    def prologue(self) -> Prologue | None:
        """The code that computes the first operand, if that is in no buffer."""

    @property
    def sum_length(self) -> sympy.Expr:
        """How many products are summed into one element."""

    @property
    def products(self) -> sympy.Expr:
        """The count of all its multiply-adds."""

    @property
    def weights(self) -> Tensor:
        """The operand that a model would read from memory rather than from the L2 cache."""

    @property
    def all_weights(self) -> Sequence[Tensor]:
        """The weights of every product in it."""

    @property
    def share_of_weights_read(self) -> float:
        """The most that one call reads of them. Groups without rows do not read theirs."""

    @property
    def scales(self) -> Sequence[Matrix]:
        """The factors by which the product is multiplied."""

    @property
    def offsets(self) -> Tensor | None:
        """The row at which each group ends, if groups of rows have their own weights."""

    @property
    def gather(self) -> Gather | None:
        """Where the rows of the first operand come from, if that is in no buffer."""

    @property
    def operand_sum(self) -> ColumnSum | None:
        """The sum of the first operand over K, if the kernel makes that too.

        Its columns are the result's rows.
        """

    @property
    def computable(self) -> Matrix | None:
        """The first operand, if some config can compute it in place of loading it."""

    @property
    def tf32(self) -> bool:
        """Whether float32 operands may be rounded."""

    def without_tf32(self) -> "Problem": ...

    def stock_cycles(self, epilogue: Epilogue) -> float:
        """The cost model's estimate for the vendor's kernel followed by a pointwise kernel."""

    def why_no_win(self, epilogue: Epilogue) -> str | None:
        """Why no template can beat stock here, if that is sure. Then nothing is tuned."""
