"""The interface between kernels and the selection among them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import sympy

from .device import Device

if TYPE_CHECKING:
    from .column_sums import ColumnSum
    from .epilogue import Epilogue
    from .matrix import Matrix
    from .prologue import Prologue
    from .tensor import Tensor


class Refusal(Exception):
    """Raised by a rule, with its reason, before anything is compiled or launched."""


class Problem(Protocol):
    @property
    def device(self) -> Device: ...

    @property
    def inputs(self) -> Mapping[str, "Tensor"]:
        """The operands, by the names that templates know them by."""

    @property
    def output(self) -> "Matrix": ...

    @property
    def second(self) -> "Problem | None":
        """Another product of the same first operand, which each tile computes too."""

    @property
    def prologue(self) -> "Prologue | None":
        """The code for the first operand, if that is in no buffer."""

    @property
    def depth(self) -> sympy.Expr:
        """How many products are summed into one element."""

    @property
    def products(self) -> sympy.Expr:
        """All its multiply-adds."""

    @property
    def weights(self) -> "Tensor":
        """The operand that a model would read from memory rather than from the L2 cache."""

    @property
    def all_weights(self) -> Sequence["Tensor"]:
        """Those of every product in it."""

    @property
    def scales(self) -> Sequence["Matrix"]:
        """Factors of the product."""

    @property
    def offsets(self) -> "Tensor | None":
        """The row at which each group ends, if groups of rows have their own weights."""

    @property
    def operand_sum(self) -> "ColumnSum | None":
        """Of the first operand over K, if the kernel makes it too. Its columns are the result's rows."""

    @property
    def computable(self) -> "Matrix | None":
        """The first operand, if some config can compute it in place of loading it."""

    @property
    def tf32(self) -> bool:
        """Whether float32 operands may be rounded."""

    def without_tf32(self) -> "Problem": ...

    def stock_cycles(self, epilogue: "Epilogue") -> float:
        """The cost model's estimate for the vendor's kernel followed by a pointwise kernel."""

    def why_no_win(self, epilogue: "Epilogue") -> str | None:
        """Why tuning would be time lost, if that is sure."""


@dataclasses.dataclass(frozen=True)
class Config:
    """One kernel that a strategy offers for one problem and epilogue."""

    name: str
    template: str
    constants: Mapping[str, int]
    """Become `tl.constexpr`s in the kernel."""
    warps: int
    stages: int
    programs: sympy.Expr
    cycles: float
    """The cost model's estimate."""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Further variables for the template."""
    gluon: bool = False
    problem: Any = None
    """The problem as the template sees it, if the strategy has recast it."""
    masks: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For "rows" or "cols", the code that tells which of them to store, if it is not all that exist."""
    takes_prologue: bool = False
    workspace: sympy.Expr = 0
    """float32 elements, uninitialised, at `ws_ptr`."""
    registers: int | None = None
    """The most that a thread may have."""
    overlaps: bool = False
    """Whether it is launched before the kernel ahead of it has ended."""
    slots: int = 0
    """How many partial results it leaves of a sum down a column. 0 if it cannot take such sums."""

    def name_under(self, strategy: str) -> str:
        """Its name, when another strategy offers it."""
        return f"{strategy} {self.name.partition(' ')[2]}"


class Strategy(Protocol):
    """A module beside its template."""

    NAME: str

    def configs(self, problem: Any, epilogue: "Epilogue") -> list[Config]:
        """Raises `Refusal` if there are none."""
