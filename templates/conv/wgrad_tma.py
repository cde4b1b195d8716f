"""A weight gradient by `pingpong`. A block of K is a box of pixels, and a tile's columns belong to one tap.

TMA reads the box from the incoming gradient, and the same box, moved by the tap, from the input.
"""

import dataclasses
import math
from collections.abc import Mapping

import sympy

from inductor_ext._failure import Unsupported
from inductor_ext.problem.dtypes import HALVES
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.tensor import Tensor

from ..base import Config
from ..heuristics.tile import Tile
from ..matmul import pingpong
from . import boxes, implicit_gemm_tma
from .problem import Problem
from .weight_gradient import WeightGradient

NAME = "wgrad_tma"


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoxedGradient(boxes.TmaGemm):
    """`a` is the incoming gradient and `b` the input. `depth` is the width of a tile."""

    loader = "conv/wgrad_tma.py.jinja"

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        return {"A": self.conv.output, "B": self.conv.x}

    @property
    def m(self) -> sympy.Expr:
        return self.output.size[1]

    @property
    def k(self) -> sympy.Expr:
        return sympy.prod(self.counts) * boxes.M64


def configs(problem: WeightGradient, epilogue: Epilogue) -> list[Config]:
    conv = problem.conv
    implicit_gemm_tma.require(conv)
    if problem.dtype not in HALVES:
        raise Unsupported("its MMAs can transpose only operands of 16 bits")
    if not problem.k.is_number or not problem.taps_first or problem.operand_sum:
        raise Unsupported("needs static sizes, filters with their channels last, and no bias's gradient")
    tiles = [
        it for it in problem.arch.pingpong.wgrad_tiles if conv.taps == 1 or conv.channels % it[0][1] == 0
    ]
    if not tiles:
        raise Unsupported("no tile's width divides the input's channels")
    found = []
    for shape, consumers, form, share in tiles:
        boxed = _in_boxes(problem, width=shape[1])
        found += [
            dataclasses.replace(config, name=config.name_under(NAME), problem=boxed, needs_timing=True)
            for config in pingpong.configs_for(
                boxed, epilogue, [(Tile(*shape), consumers, form, share)], False
            )
        ]
    return found


def _in_boxes(problem: WeightGradient, width: int) -> BoxedGradient:
    conv, sides = problem.conv, _sides(problem.conv)
    fields = boxes.fields(conv, width, sides=sides)
    if fields["a"].other_phases:
        raise Unsupported("a side is not a multiple of its stride")
    fields |= {"a": _gradient(conv, sides), "b": fields["a"], "output": problem.output}
    return BoxedGradient(**fields)


def _sides(conv: Problem) -> tuple[int, ...]:
    """The widest box that reaches past no edge of the result, only past its last image.

    Past an edge the gradient is read as 0, but a NaN in the input there would still reach the sum.
    """
    sides: list[int] = []
    for axis in reversed(conv.axes):
        sides.insert(0, math.gcd(int(axis.outputs), boxes.M64 // math.prod(sides)))
    return boxes.M64 // math.prod(sides), *sides


def _gradient(conv: Problem, sides: tuple[int, ...]) -> boxes.Image:
    _, pitch, _ = conv.output.stride
    sizes = [conv.x.size[0], *(axis.outputs for axis in conv.axes)]
    strides = [pitch * sympy.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    image = boxes.Image.over(conv.output, list(zip(sizes, strides, sides, strict=True)), conv.n)
    return dataclasses.replace(image, column_major=True)
