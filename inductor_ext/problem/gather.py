"""A first operand whose rows are picked from another matrix."""

import dataclasses

from .matrix import Matrix


@dataclasses.dataclass(frozen=True)
class Gather:
    """Row `i` is `source[picks[i] // divisor]`, with Python's meaning for negative numbers."""

    source: Matrix
    picks: Matrix
    """One column of integers."""
    divisor: int = 1
    tested: Matrix | None = None
    """One column of integers or booleans. A row is all zeros if its element passes `test`."""
    test: str = ""
    """A comparison with a constant, such as ">= 64"."""

    @property
    def inputs(self) -> dict[str, Matrix]:
        return {"A": self.source, "Picks": self.picks} | ({"Tested": self.tested} if self.tested else {})
