"""A transposed convolution, which is also the data gradient of a plain one.

Input position `i` adds to output `i * stride - padding + tap * dilation`. With a stride of 1 that is a plain
convolution whose filters are read backwards. With a larger one, the outputs that leave the same remainders by
the strides make a phase, and each phase is a plain convolution with some of the taps.
"""

import dataclasses
import functools
import math
from typing import Any

import sympy

from inductor_ext._failure import Unsupported
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.tensor import TMA_ALIGNMENT, Tensor, ceil_div, equal, is_multiple

from ..heuristics import cost
from ..matmul.gemm import GemmProblem
from .geometry import Geometry
from .problem import Problem


def problem_of(
    x: Tensor, weights: Tensor, output: Tensor, geometry: Geometry, **settings: Any
) -> GemmProblem:
    if not geometry.transposed:
        return Problem.of(x, weights, output, geometry, **settings)
    conv = _with_channels_swapped(x, weights, output, geometry, settings)
    if max(geometry.stride) == 1:
        return _mirrored(conv)
    if any(axis.stride > 1 and axis.dilation > 1 and axis.taps > 1 for axis in conv.axes):
        raise Unsupported("it is transposed, with both a stride and a dilation")
    return StridedDgrad(conv=conv, groups=conv.groups, **conv.common)


def _with_channels_swapped(
    x: Tensor, weights: Tensor, output: Tensor, geometry: Geometry, settings: dict[str, Any]
) -> Problem:
    """The problem with its weights, which are (inputs, outputs of a group, ...), seen as a plain
    convolution's.
    """
    (inputs, width, *taps), (down, across, *steps) = weights.size, weights.stride
    depth = inputs / geometry.groups
    between = depth * down  # groups
    across = between if width == 1 else across
    swapped = dataclasses.replace(
        weights,
        size=(width * geometry.groups, depth, *taps),
        stride=(across, sympy.S.Zero if depth == 1 else down, *steps),
    )
    conv = Problem.of(x, swapped, output, geometry, **settings)
    return dataclasses.replace(conv, leap=between - width * across if geometry.groups > 1 else sympy.S.Zero)


def _mirrored(conv: Problem) -> Problem:
    axes = tuple(
        dataclasses.replace(
            axis, padding=(axis.taps - 1) * axis.dilation - axis.padding, weight_step=-axis.weight_step
        )
        for axis in conv.axes
    )
    for axis in axes:
        outputs = axis.size + 2 * axis.padding - (axis.taps - 1) * axis.dilation
        if axis.padding < 0 or not equal(outputs, axis.outputs):
            raise Unsupported("it is transposed, with output padding or with more padding than its window")
    weights = dataclasses.replace(
        conv.weights,
        offset=conv.weights.offset + sum((axis.taps - 1) * axis.weight_step for axis in conv.axes),
        stride=(*conv.weights.stride[:2], *(axis.weight_step for axis in axes)),
    )
    return dataclasses.replace(conv, weights=weights, axes=axes, mirrored=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StridedDgrad(GemmProblem):
    """A transposed convolution with a stride. Each phase is a batch, with a row for each of its pixels."""

    loader = "conv/dgrad_strided.py.jinja"

    conv: Problem
    """The convolution, whose axes hold the transposed one's own stride and padding."""

    @property
    def inputs(self) -> dict[str, Tensor]:
        return self.conv.inputs

    @property
    def weights(self) -> Tensor:
        return self.conv.weights

    @property
    def phases(self) -> int:
        return math.prod(axis.stride for axis in self.conv.axes)

    @property
    def sides(self) -> list[sympy.Expr]:
        """The sides of one phase."""
        return [ceil_div(axis.outputs, axis.stride) for axis in self.conv.axes]

    @property
    def most_taps(self) -> list[int]:
        return [-(-axis.taps // axis.stride) for axis in self.conv.axes]

    @property
    def m(self) -> sympy.Expr:
        return sympy.prod(self.sides) * (self.conv.x.size[0] if self.output.size[0] == 1 else 1)

    @property
    def k(self) -> sympy.Expr:
        """The mean K over the phases."""
        return ceil_div(self.conv.k, self.phases)

    @functools.cached_property
    def size(self) -> tuple[sympy.Expr, ...]:
        return self.output.size[0] * self.phases, self.m, self.n, self.k

    @property
    def sum_length(self) -> sympy.Expr:
        return sympy.Integer(math.prod(self.most_taps) * self.conv.channels)

    @property
    def aligned(self) -> bool:
        vector = TMA_ALIGNMENT // self.dtype.itemsize
        return self.conv.channels_last and all(is_multiple(n, vector) for n in (self.conv.channels, self.n))

    def stock_cycles(self, epilogue: Epilogue) -> float:
        cudnn = self.arch.vendor
        overhead = cudnn.strided_depthwise_dgrad if self.conv.depthwise else cudnn.strided_dgrad
        return cost.stock(self, epilogue) + (overhead - 1) * cost.vendor(self)
