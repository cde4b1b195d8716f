"""A convolution's weight gradient, as a product whose K counts through the output's pixels.

Each group is a batch, with a row for each output channel and a column for each value of a filter.
"""

import dataclasses

import sympy

from inductor_ext._failure import Unsupported
from inductor_ext.problem.dtypes import HALVES
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.matrix import Matrix
from inductor_ext.problem.tensor import TMA_ALIGNMENT, Tensor, is_multiple

from ..heuristics import cost, cudnn
from ..matmul.gemm import GemmProblem
from .problem import Problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightGradient(GemmProblem):
    loader = "conv/wgrad.py.jinja"

    conv: Problem
    """The forward convolution. Its output stands for the incoming gradient, its weights for our result."""
    taps_first: bool
    """Whether the columns count through the taps, and within each through the channels."""

    @staticmethod
    def of(conv: Problem) -> "WeightGradient":
        result, taps = conv.weights, list(range(2, len(conv.weights.size)))
        step = result.merged_stride([*taps, 1])
        if not (taps_first := step is not None) and (step := result.merged_stride([1, *taps])) is None:
            raise Unsupported("the values of a filter are not evenly spaced")
        # Depthwise, all channels make one matrix.
        batches, rows = (1, result.size[0]) if conv.depthwise else (conv.groups, conv.n)
        size = tuple(map(sympy.sympify, (batches, rows, conv.k)))
        stride = rows * result.stride[0] * int(batches > 1), result.stride[0] * int(rows != 1), step
        output = Matrix(result.buffer, result.dtype, result.offset, size, stride)
        return WeightGradient(
            conv=conv, taps_first=taps_first, output=output, tf32=conv.tf32, device=conv.device
        )

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {"A": self.conv.output, "B": self.conv.x}

    @property
    def weights(self) -> Tensor:
        """The operand that is not in L2: the convolution's input, which was saved long before."""
        return self.conv.x

    @property
    def k(self) -> sympy.Expr:
        return sympy.prod(self.conv.output.size[:2])

    @property
    def run(self) -> int:
        """How many columns lie side by side in the input. In a patch with no padding, a whole row."""
        conv, last = self.conv, self.conv.axes[-1]
        dense = conv.groups == 1 and conv.x.stride[1] == 1 and last.step == conv.channels
        whole = self.taps_first and dense and last.dilation == 1 and last.padding == 0
        return conv.channels * (last.taps if whole else 1)

    @property
    def aligned(self) -> bool:
        conv, vector = self.conv, TMA_ALIGNMENT // self.dtype.itemsize
        step = conv.channels * (conv.axes[-1].stride if self.run > conv.channels else 1)
        return conv.channels_last and all(is_multiple(count, vector) for count in (self.run, step, conv.n))

    @property
    def summable(self) -> Matrix | None:
        return self.conv.output if self.conv.output.size[0] == 1 and self.dtype in HALVES else None

    def without_tf32(self) -> "WeightGradient":
        return dataclasses.replace(self, tf32=False, conv=self.conv.without_tf32())

    def stock_cycles(self, epilogue: Epilogue) -> float:
        return cudnn.weight_gradient(self.conv) + cost.stock(self, epilogue) - cost.vendor(self)
