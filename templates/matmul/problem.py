"""output = alpha * a @ b + beta * bias, for a batch of matrices."""

import dataclasses

import sympy

from ..matrix import Matrix
from ..strategy import Refusal
from .product import Product


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem(Product):
    reader = "matmul/reader.py.jinja"

    a: Matrix
    b: Matrix

    @property
    def inputs(self) -> dict[str, Matrix]:
        return {**({"Bias": self.bias} if self.bias else {}), "A": self.a, "B": self.b}

    @property
    def weights(self) -> Matrix:
        return self.b

    @property
    def k(self) -> sympy.Expr:
        return self.a.size[2]

    @property
    def aligned(self) -> bool:
        return not (self.a.why_not_tma() or self.b.why_not_tma())

    def require_tma(self) -> None:
        for name, matrix in (("first", self.a), ("second", self.b)):
            if reason := matrix.why_not_tma():
                raise Refusal(f"TMA cannot read the {name} operand: {reason}")
