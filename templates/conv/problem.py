"""A convolution, as a product with one row for each output pixel and one column for each output channel."""

import dataclasses
import math
from typing import Any

import sympy
from torch._inductor.virtualized import V

from inductor_ext._failure import Unsupported
from inductor_ext.problem.device import Device
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.matrix import Matrix
from inductor_ext.problem.tensor import Tensor

from .. import matmul
from ..heuristics import cost, cudnn
from ..matmul.gemm import GemmProblem
from .geometry import Axis, Geometry


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem(GemmProblem):
    """A convolution. A channels-last output is one matrix, and any other is one matrix for each image."""

    x: Tensor
    weights: Tensor
    axes: tuple[Axis, ...]
    mirrored: bool = False
    """Whether the taps run backwards in memory, as a transposed convolution's do."""
    leap: sympy.Expr = sympy.S.Zero
    """How much further on than the weights' strides say each group's filters lie."""

    @staticmethod
    def of(
        x: Tensor, weights: Tensor, output: Tensor, geometry: Geometry, *, tf32: bool, device: Device
    ) -> "Problem":
        taps = list(map(V.graph.sizevars.guard_int, weights.size[2:]))
        steps = geometry.stride, geometry.padding, geometry.dilation
        shape = x.size[2:], output.size[2:], taps, *steps, x.stride[2:], weights.stride[2:]
        axes = tuple(Axis(*values) for values in zip(*shape, strict=True))
        return Problem(
            x=x,
            weights=weights,
            axes=axes,
            output=_as_matrix(output),
            groups=geometry.groups,
            tf32=tf32,
            device=device,
        )

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {"X": self.x, "W": self.weights}

    @property
    def channels(self) -> int:
        """The input channels in one group."""
        return int(self.weights.size[1])

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def k(self) -> sympy.Expr:
        return sympy.Integer(self.taps * self.channels)

    @property
    def channels_last(self) -> bool:
        return self.output.size[0] == 1 and self.output.is_dense_along(2) and self.x.is_dense_along(1)

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.channels == 1

    @property
    def common(self) -> dict[str, Any]:
        """The fields that every other view of this problem has too."""
        return {"output": self.output, "tf32": self.tf32, "device": self.device}

    @property
    def computable(self) -> Matrix | None:
        product = self.as_matmul() if all(axis.stride == 1 for axis in self.axes) else None
        return product.a if product and self.dtype.itemsize == 2 else None

    def stock_cycles(self, epilogue: Epilogue) -> float:
        """Estimates cuDNN and the pointwise kernel."""
        return cost.stock(self, epilogue) - cost.vendor(self) + cudnn.forward(self)

    def with_channels_as_an_axis(self) -> "Problem":
        """The equal convolution of one channel, whose filters span a further axis. It needs one group."""

        def unsqueezed(tensor: Tensor) -> Tensor:
            (count, *sizes), (step, *steps) = tensor.size, tensor.stride
            return dataclasses.replace(
                tensor, size=(count, sympy.S.One, *sizes), stride=(step, sympy.S.Zero, *steps)
            )

        x, weights = self.x, self.weights
        axis = Axis(x.size[1], sympy.S.One, self.channels, 1, 0, 1, x.stride[1], weights.stride[1])
        return dataclasses.replace(
            self, x=unsqueezed(x), weights=unsqueezed(weights), axes=(axis, *self.axes)
        )

    def as_matmul(self) -> matmul.Problem | None:
        """The equal matmul, if the filter has one tap and the pixels that it reads are evenly spaced."""
        if self.taps > 1 or self.groups > 1 or any(axis.padding for axis in self.axes):
            return None
        x, (batches, rows, cols) = self.x, self.output.size
        read = dataclasses.replace(
            x,
            size=(*x.size[:2], *(axis.outputs for axis in self.axes)),
            stride=(*x.stride[:2], *(axis.step * axis.stride for axis in self.axes)),
        )
        step = read.merged_stride([0] * (batches == 1) + list(range(2, len(x.size))))
        if step is None:
            return None
        between = sympy.S.Zero if batches == 1 else x.stride[0]
        a = Matrix(x.buffer, x.dtype, x.offset, (batches, rows, self.k), (between, step, x.stride[1]))
        w = self.weights
        b = Matrix(
            w.buffer, w.dtype, w.offset, (batches, self.k, cols), (sympy.S.Zero, w.stride[1], w.stride[0])
        )
        return matmul.Problem(a=a, b=b, **self.common)


def _as_matrix(output: Tensor) -> Matrix:
    (images, channels, *sides), spatial = output.size, range(2, len(output.size))
    if (step := output.merged_stride([0, *spatial])) is not None:
        size, stride = (sympy.S.One, images * sympy.prod(sides)), (sympy.S.Zero, step)
    elif (step := output.merged_stride(spatial)) is not None:
        size, stride = (images, sympy.prod(sides)), (output.stride[0], step)
    else:
        raise Unsupported("the pixels of its result are not known to be evenly spaced")
    return Matrix(output.buffer, output.dtype, output.offset, (*size, channels), (*stride, output.stride[1]))
