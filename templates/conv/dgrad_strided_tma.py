"""A transposed convolution with a stride, by `implicit_gemm_tma`. Each phase is a convolution of its own.

The consumers of `pingpong` need the same length of K for every tile, so all phases must have the same
number of taps.
"""

import dataclasses
import functools
import math

import sympy

from inductor_ext._failure import Unsupported
from inductor_ext.problem.epilogue import Epilogue

from ..base import Config
from . import boxes, implicit_gemm_tma
from .geometry import Axis
from .transposed import StridedDgrad

NAME = "dgrad_strided_tma"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Phases(boxes.TmaGemm):
    """Each phase is a batch. `conv` has the sizes of one, and `b` the taps of all."""

    loader = "conv/dgrad_strided_tma.py.jinja"
    batches_share_input = True

    axes: tuple[Axis, ...]
    """Those of the transposed convolution."""

    @functools.cached_property
    def size(self) -> tuple[sympy.Expr, ...]:
        return sympy.Integer(math.prod(axis.stride for axis in self.axes)), self.m, self.n, self.k


def configs(problem: StridedDgrad, epilogue: Epilogue) -> list[Config]:
    conv = problem.conv
    implicit_gemm_tma.require(conv)
    if any(axis.taps % axis.stride or axis.dilation > 1 for axis in conv.axes):
        raise Unsupported("needs a filter whose sides are multiples of the strides, with no dilation")
    if epilogue.sums:
        raise Unsupported("it does not sum columns")
    axes = (
        dataclasses.replace(axis, outputs=side, taps=taps, stride=1, padding=0)
        for axis, side, taps in zip(conv.axes, problem.sides, problem.most_taps, strict=True)
    )
    one = boxes.fields(dataclasses.replace(conv, axes=tuple(axes)), implicit_gemm_tma.depth_for(conv))
    return implicit_gemm_tma.configs_for(NAME, Phases(**one, b=boxes.filters(conv), axes=conv.axes), epilogue)
