"""output = alpha * scales * a @ b + beta * bias, for a batch of matrices."""

import dataclasses

import sympy
import torch

from inductor_ext import _switches, _target
from inductor_ext._failure import Unsupported
from inductor_ext.problem.dtypes import HALVES
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.matrix import Matrix, along_k
from inductor_ext.problem.tensor import Tensor

from ..heuristics import cost
from .gemm import GemmProblem

_FILLS_AN_SM = 128 * 256  # elements of the result


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem(GemmProblem):
    loader = "matmul/loader.py.jinja"

    a: Matrix
    b: Matrix
    """The second operand. It may have 8 bits where `a` has 16."""

    @property
    def inputs(self) -> dict[str, Tensor]:
        products = [self, self.second] if self.second else [self]
        kinds: dict[str, list[Tensor]] = {
            "Bias": [piece for p in products if p.bias for _, piece in p.bias.pieces],
            "A": [] if self.prologue or self.gather else [self.a],
            "B": [piece for p in products for _, piece in p.b.pieces],
            "Scale": [piece for p in products for scale in p.scales for _, piece in scale.pieces],
            "Offsets": [self.offsets] if self.offsets else [],
        }
        named = {f"{kind}{i or ''}": operand for kind in kinds for i, operand in enumerate(kinds[kind])}
        return {**named, **self.gather.inputs} if self.gather else named

    @property
    def dtype(self) -> torch.dtype:
        return self.a.dtype

    @property
    def weights(self) -> Matrix:
        return self.b

    @property
    def k(self) -> sympy.Expr:
        return self.a.size[2]

    @property
    def aligned(self) -> bool:
        return not (self.a.why_not_tma() or self.b.why_not_tma() or (self.second and not self.second.aligned))

    @property
    def summable(self) -> Matrix | None:
        plain = self.a.size[0] == 1 and self.dtype in HALVES and not self.offsets
        return self.a.transposed if plain and self.a.column_major else None

    def stock_cycles(self, epilogue: Epilogue) -> float:
        aligned = self.aligned and not self.output.why_not_tma()
        if aligned or self.exact_fp32:
            return cost.stock(self, epilogue)
        vendor = self.arch.vendor
        slow = max(cost.vendor(self, vendor.unaligned_share), vendor.unaligned_traffic * cost.vendor(self))
        return cost.stock(self, epilogue) + slow - cost.vendor(self)

    def why_no_win(self, epilogue: Epilogue) -> str | None:
        """Why tuning cannot win. On a large, aligned problem cuBLAS is at the peak, so only fusion gains."""
        batches, m, n, k = self.hints
        if not self.aligned or min(m, n, k) < 256 or batches * m * n < _FILLS_AN_SM * self.device.sms:
            return None
        if _target.enabled("bf16x6") and not self.why_no_bf16x6():
            return None
        if self.exact_fp32 and cost.stock(self, epilogue) < self.arch.vendor.fp32_lead * cost.vendor(self):
            return "in exact float32 cuBLAS gains more in the product than fusion saves"
        if not (epilogue.nodes or self.bias or self.offsets) and k >= self.arch.vendor.long_k:
            return "cuBLAS is at the GPU's peak here, and there is nothing to fuse"
        return None

    def require_split_k(self) -> None:
        if not _switches.allows_split_k(self.dtype):
            raise Unsupported("PyTorch's allow_*_reduced_precision_reduction forbids split-K")

    def require_tma(self) -> None:
        for name, matrix in (("first", self.a), ("second", self.b)):
            if reason := matrix.why_not_tma():
                raise Unsupported(f"TMA cannot read the {name} operand: {reason}")
        if self.b.dtype != self.dtype:
            raise Unsupported("its operands differ in dtype")
        if self.dtype.itemsize == 1 and not along_k(self.a, self.b):
            raise Unsupported("8-bit operands must be contiguous along K")
        if self.second:
            self.second.require_tma()
