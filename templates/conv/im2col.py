"""Reads a convolution's input, by pointers, as the matrix that unfolding it would give."""

import dataclasses
import functools

import sympy

from inductor_ext.problem.tensor import TMA_ALIGNMENT, Tensor, is_multiple

from ..matmul.gemm import GemmProblem
from .geometry import Axis
from .problem import Problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class Im2col(GemmProblem):
    """K counts through the taps, and within each through a `run` of values that lie evenly spaced.

    A run is normally the channels of one pixel. Where those are too few for a vector load, it is a whole row
    of the filter: the last axis is `folded` into the channels.
    """

    loader = "conv/im2col.py.jinja"

    conv: Problem
    bundle: int
    """Narrow groups that are taken as one, with zeros for the weights between them."""
    grain: int = 1
    """A folded run is filled up to a multiple of this."""
    width_unit: int = 1
    """K is laid out for the loads that are possible if a dynamic width is a multiple of this.

    Any other width gives the same result, with narrower loads.
    """

    @staticmethod
    def of(conv: Problem, bundle: int = 1) -> "Im2col":
        return Im2col(conv=conv, bundle=bundle, groups=conv.groups // bundle, **conv.common)

    @staticmethod
    def folding_patch_rows(conv: Problem) -> "Im2col":
        """As `of`, but also folds the last axis of a channels-first patch embedding, for wider loads.

        There a pixel's channels lie far apart, while each row of a patch is contiguous. With the channels
        as a further axis, one such row is a run.
        """
        last = conv.axes[-1]
        if conv.groups == 1 and last.step == 1 and 1 < conv.channels < last.taps == last.stride:
            by_rows = Im2col.of(conv.with_channels_as_an_axis())
            if by_rows.vector > 1:
                return by_rows
        return Im2col.of(conv)

    @property
    def inputs(self) -> dict[str, Tensor]:
        return self.conv.inputs

    @functools.cached_property
    def folded(self) -> Axis | None:
        conv, last = self.conv, self.conv.axes[-1]
        dense = conv.groups == 1 and conv.x.is_dense_along(1) and last.step == conv.channels
        narrow = conv.channels * self.dtype.itemsize % TMA_ALIGNMENT
        return last if dense and narrow and last.taps > 1 and last.dilation == 1 else None

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The axes whose taps K counts through."""
        return self.conv.axes[:-1] if self.folded else self.conv.axes

    @functools.cached_property
    def vector(self) -> int:
        """The count of elements that one load can take."""
        x, folded = self.conv.x, self.folded
        if folded:
            steps = [folded.stride * folded.step, folded.size * folded.step]
        else:
            steps = [self.bundle * self.conv.channels if x.stride[1] == 1 else 1]
        steps += [x.stride[0], *(axis.step for axis in self.axes)]
        if folded and self.width_unit > 1:
            steps = [sympy.sympify(step).subs(folded.size, self.width_unit * folded.size) for step in steps]
        width = TMA_ALIGNMENT // self.dtype.itemsize
        while width > 1 and not (x.starts_aligned(width) and all(is_multiple(s, width) for s in steps)):
            width //= 2
        return width

    def with_widest_loads(self) -> "Im2col":
        """The same with the least `width_unit` that allows the widest loads."""
        if not (self.folded and self.folded.size.is_Symbol):
            return self
        options = (dataclasses.replace(self, width_unit=unit) for unit in (1, 2, 4, 8))
        return max(options, key=lambda option: option.vector)

    @property
    def lead(self) -> int:
        """The count of values before a folded run's first, which are read only to keep the loads aligned."""
        return -self.folded.padding * self.conv.channels % self.vector if self.folded else 0

    @property
    def used(self) -> int:
        """The count of values in a run that are not padding."""
        return self.conv.channels * (self.folded.taps if self.folded else self.bundle)

    @property
    def run(self) -> int:
        unit = max(self.vector, self.grain if self.folded else 1)
        return -(-(self.lead + self.used) // unit) * unit

    @property
    def k(self) -> sympy.Expr:
        return sympy.prod(sympy.Integer(axis.taps) for axis in self.axes) * sympy.Integer(self.run)

    @property
    def weights_in_order(self) -> bool:
        """Whether each filter lies in memory just as K counts through it."""
        weights = self.conv.weights
        return weights.is_dense_along(*range(2, len(weights.size)), 1) and self.k == self.conv.k

    @property
    def aligned(self) -> bool:
        return self.vector * self.dtype.itemsize == TMA_ALIGNMENT
