"""output = alpha * a @ b + beta * bias, for a batch of matrices."""

import dataclasses

import sympy

from ..epilogue import Epilogue
from ..matrix import Matrix
from ..strategy import Refusal
from . import cost
from .product import Product

_FILLS_AN_SM = 128 * 256  # elements of the result
_LONG_K = 2048  # below it, hiding the stores under the next tile's MMAs can win
_FP32_DEFICIT = 1.5  # our exact float32 kernel takes at least this many times as long as cuBLAS
_UNALIGNED_SHARE = 0.2  # of its rate, that cuBLAS keeps on tensor cores if a matrix is not aligned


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

    def stock_cycles(self, epilogue: Epilogue) -> float:
        aligned = self.aligned and not self.output.why_not_tma()
        slow = cost.vendor(self, 1 if aligned or self.exact_fp32 else _UNALIGNED_SHARE)
        return cost.stock(self, epilogue) + slow - cost.vendor(self)

    def why_no_win(self, epilogue: Epilogue) -> str | None:
        """On a large, aligned problem cuBLAS runs at the GPU's peak, so only fusion can gain."""
        batches, m, n, k = self.hints
        if not self.aligned or min(m, n, k) < 256 or batches * m * n < _FILLS_AN_SM * self.device.sms:
            return None
        if self.exact_fp32 and cost.stock(self, epilogue) < _FP32_DEFICIT * cost.vendor(self):
            return "in exact float32 cuBLAS gains more in the product than fusion saves"
        if not (epilogue.steps or self.bias) and k >= _LONG_K:
            return "cuBLAS is at the GPU's peak here, and there is nothing to fuse"
        return None

    def require_tma(self) -> None:
        for name, matrix in (("first", self.a), ("second", self.b)):
            if reason := matrix.why_not_tma():
                raise Refusal(f"TMA cannot read the {name} operand: {reason}")
