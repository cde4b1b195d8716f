"""output = alpha * a @ b + beta * bias, for a batch of matrices."""

import dataclasses

import sympy
import torch

from inductor_ext._compat import hint

from ..device import Device
from ..epilogue import Epilogue
from ..matrix import Matrix
from ..strategy import Refusal
from . import cost


@dataclasses.dataclass(frozen=True)
class Problem:
    a: Matrix
    b: Matrix
    bias: Matrix | None
    output: Matrix
    alpha: float
    beta: float
    tf32: bool
    device: Device

    @property
    def inputs(self) -> dict[str, Matrix]:
        return {**({"Bias": self.bias} if self.bias else {}), "A": self.a, "B": self.b}

    @property
    def weights(self) -> Matrix:
        return self.b

    @property
    def dtype(self) -> torch.dtype:
        return self.output.dtype

    @property
    def m(self) -> sympy.Expr:
        return self.output.size[1]

    @property
    def n(self) -> sympy.Expr:
        return self.output.size[2]

    @property
    def k(self) -> sympy.Expr:
        return self.a.size[2]

    @property
    def depth(self) -> sympy.Expr:
        return self.k

    @property
    def size(self) -> tuple[sympy.Expr, ...]:
        """(batches, m, n, k)"""
        return (*self.output.size, self.k)

    @property
    def hints(self) -> tuple[int, ...]:
        """`size` in the call being compiled."""
        return tuple(map(hint, self.size))

    @property
    def exact_fp32(self) -> bool:
        return self.dtype == torch.float32 and not self.tf32

    def stock_cycles(self, epilogue: Epilogue) -> float:
        return cost.stock(self, epilogue)

    def require_tensor_cores(self, since: tuple[int, int]) -> None:
        if self.device.capability < since:
            raise Refusal(f"needs sm_{since[0]}{since[1]} or later")
        if self.exact_fp32:
            raise Refusal("tensor cores would round float32 to TF32, which is not allowed")

    def require_tma(self) -> None:
        for name, matrix in (("first", self.a), ("second", self.b)):
            if reason := matrix.why_not_tma():
                raise Refusal(f"TMA cannot read the {name} operand: {reason}")
