"""Reads a convolution's input through TMA, one box of pixels for each tap.

An m64 MMA tile is a box of images by rows by columns. TMA reads zeros outside the image, which is the
padding. It cannot step over pixels, so a strided axis is described as a finer one and its phase. Where a side
may be odd its phases differ in length, and each has a descriptor of its own.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
from torch._inductor.virtualized import V

from inductor_ext._failure import Unsupported
from inductor_ext._sizes import hint
from inductor_ext.problem.matrix import Matrix
from inductor_ext.problem.tensor import Tensor, ceil_div, has_32_bit_coordinates, is_multiple

from ..matmul.gemm import GemmProblem
from .geometry import Axis
from .problem import Problem

M64 = 64
_MOST_DIMENSIONS = 5

#: Its size, its stride, and the side of a box along it.
Dimension = tuple[sympy.Expr, sympy.Expr, int]


@dataclasses.dataclass(frozen=True)
class Image(Tensor):
    """Images as their descriptor has them, with what the templates ask of a `Matrix`."""

    extents: tuple[int, ...]
    """The sides of a box, apart from the channels."""
    order: tuple[int, ...]
    """Where each of those dimensions stands among images, rows, their phases and columns."""
    other_phases: tuple["Image", ...] = ()
    """If it holds only the first phase of the strided axes, the others."""

    column_major: bool = False
    """Whether a block is used with a row for each channel, and not for each pixel."""

    batched = True

    @staticmethod
    def over(tensor: Tensor, dimensions: Sequence[Dimension], channels: sympy.Expr) -> "Image":
        """Takes only the buffer, the dtype and the offset from `tensor`."""
        # TMA is slower through a box whose inner dimensions are 1 long. Moving them out moves no pixel.
        order = tuple(sorted(range(len(dimensions)), key=lambda i: dimensions[i][2] > 1))
        size, stride, extents = zip(*(dimensions[i] for i in order), strict=True)
        if len(size) >= _MOST_DIMENSIONS:
            raise Unsupported(
                f"its strides would take a descriptor of more than {_MOST_DIMENSIONS} dimensions"
            )
        memory = tensor.buffer, tensor.dtype, tensor.offset
        image = Image(*memory, (*size, channels), (*stride, sympy.S.One), extents, order)
        if any(step == 0 and extent != 1 for extent, step in zip(size, stride, strict=True)):
            raise Unsupported("TMA cannot read the input: it is broadcast")
        if reason := image.why_not_described(stride):
            raise Unsupported(f"TMA cannot read the input: {reason}")
        return image

    @property
    def tma_size(self) -> list[sympy.Expr]:
        return list(self.size)

    @property
    def tma_stride(self) -> list[sympy.Expr]:
        return [step or sympy.Integer(16) for step in self.stride]

    def box(self, rows: str, cols: str) -> list[int | str]:
        return [*self.extents, rows if self.column_major else cols]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TmaGemm(GemmProblem):
    loader = "conv/implicit_gemm_tma.py.jinja"

    conv: Problem
    a: Image
    b: Matrix
    """The weights, as one matrix for each tap."""
    sides: tuple[int, ...]
    """The sides of an m64 tile's box, in images and along each axis."""
    phased: tuple[bool, ...]
    depth: int
    halo: int
    """If not 0, a tile is so many boxes of one row each, one below the other, and K leaves out the filter's
    rows. A stage then has the rows above and below too, and serves all those taps.
    """

    def __post_init__(self) -> None:
        if not has_32_bit_coordinates(self.size[0] * self.m):
            raise Unsupported("the count of pixels needs more than 31 bits")

    @property
    def inputs(self) -> Mapping[str, Tensor]:
        return self.conv.inputs

    @property
    def limits(self) -> list[sympy.Expr]:
        return _limits(self.conv)

    @property
    def counts(self) -> list[sympy.Expr]:
        """The count of boxes in each direction."""
        counts = [ceil_div(limit, side) for limit, side in zip(self.limits, self.sides, strict=True)]
        if self.halo:
            counts[-2] = ceil_div(counts[-2], self.halo) * self.halo
        return counts

    @property
    def order(self) -> list[int]:
        """The directions, from the one whose box changes least often."""
        *others, down, across = range(len(self.sides))
        return [*others, across, down] if self.halo else [*others, down, across]

    @property
    def taps(self) -> list[int]:
        """The count of taps along each axis that K runs through."""
        taps = [axis.taps for axis in self.conv.axes]
        return [*taps[:-2], 1, taps[-1]] if self.halo else taps

    @property
    def run(self) -> int:
        return math.ceil(self.conv.channels / self.depth) * self.depth

    @property
    def m(self) -> sympy.Expr:
        return sympy.prod(self.counts) * M64

    @property
    def k(self) -> sympy.Expr:
        return sympy.Integer(math.prod(self.taps) * self.run)


def in_boxes(problem: Problem, depth: int, halo: int = 0) -> TmaGemm:
    """The convolution as a product whose operands TMA reads, in blocks of `depth` channels."""
    if problem.as_matmul():
        raise Unsupported("it is a plain matmul")
    return TmaGemm(**fields(problem, depth, halo), b=filters(problem))


def fields(problem: Problem, depth: int, halo: int = 0, sides: tuple[int, ...] = ()) -> dict[str, Any]:
    """All fields of its `TmaGemm` but the weights. By default the box is the one that wastes least."""
    if problem.groups > 1 or not problem.channels_last or problem.channels == 1:
        raise Unsupported("needs one group, with its channels last")
    sides = sides or _best_sides(_limits(problem), one_row=bool(halo))
    phased = tuple(axis.taps > 1 and axis.dilation % axis.stride != 0 for axis in problem.axes)
    even = all(is_multiple(axis.size, axis.stride) for axis in itertools.compress(problem.axes, phased))
    image = (_describe if even else _describe_each_phase)(problem, sides, phased, depth)
    return {
        "conv": problem,
        "a": image,
        "sides": sides,
        "phased": phased,
        "depth": depth,
        "halo": halo,
    } | problem.common


def _limits(problem: Problem) -> list[sympy.Expr]:
    return [problem.x.size[0], *(axis.outputs for axis in problem.axes)]


def _best_sides(limits: Sequence[sympy.Expr], one_row: bool) -> tuple[int, ...]:
    """The box that covers the output in the fewest pieces, and of those the widest.

    Among equals, a dynamic size takes the box that would waste least at its other values.
    """
    powers = [2**exponent for exponent in range(M64.bit_length())]
    boxes = [box for box in itertools.product(powers, repeat=len(limits)) if math.prod(box) == M64]
    boxes = [box for box in boxes if box[-2] == 1 or not one_row]
    sizes = list(map(hint, limits))
    units = [int(limit.as_content_primitive()[0]) if not limit.is_number else M64 for limit in limits]

    def pieces(box: tuple[int, ...]) -> tuple[int, float]:
        overhangs = [(side - math.gcd(side, unit)) / 2 for side, unit in zip(box, units, strict=True)]
        return (
            math.prod(-(-n // side) for n, side in zip(sizes, box, strict=True)),
            sum(overhang / n for overhang, n in zip(overhangs, sizes, strict=True)),
        )

    return min(boxes, key=pieces)


def _describe_each_phase(
    problem: Problem, sides: tuple[int, ...], phased: tuple[bool, ...], depth: int
) -> Image:
    if [axis.stride for axis in itertools.compress(problem.axes, phased)] not in ([2], [2, 2]):
        raise Unsupported("a side is not known to be a multiple of its stride")
    # A phase is an image for a filter of one tap, whose padding makes it start there.
    phases = [
        [dataclasses.replace(axis, padding=padding) for padding in (0, 1)] if has_phases else [axis]
        for axis, has_phases in zip(problem.axes, phased, strict=True)
    ]
    first, *others = (
        _describe(dataclasses.replace(problem, axes=axes), sides, (False,) * len(axes), depth)
        for axes in itertools.product(*phases)
    )
    return dataclasses.replace(first, other_phases=tuple(others))


def _describe(problem: Problem, sides: tuple[int, ...], phased: tuple[bool, ...], depth: int) -> Image:
    x, offset, channels = problem.x, problem.x.offset, sympy.Integer(problem.channels)
    dimensions = [(x.size[0], x.stride[0], sides[0])]
    for i, (axis, side, has_phases) in enumerate(zip(problem.axes, sides[1:], phased, strict=True)):
        first = 0 if has_phases else _only_phase(axis)
        offset += first * axis.step
        dimensions.append((ceil_div(axis.size - first, axis.stride), axis.step * axis.stride, side))
        if not has_phases:
            continue
        if i < len(problem.axes) - 1:
            dimensions.append((sympy.Integer(axis.stride), axis.step, 1))
        elif problem.channels % depth == 0:
            channels += (axis.stride - 1) * axis.step  # which saves a dimension
        else:
            raise Unsupported(f"with a stride, the channels must be a multiple of {depth}")
    return Image.over(dataclasses.replace(x, offset=offset), dimensions, channels)


def _only_phase(axis: Axis) -> int:
    phase = -axis.padding % axis.stride
    if not V.graph.sizevars.guard_or_false(sympy.Lt(phase, axis.size)):
        raise Unsupported("it reads nothing but padding")
    return phase


def filters(problem: Problem) -> Matrix:
    """The weights as a matrix for each tap, in memory order. That is backwards if they are mirrored."""
    weights = problem.weights
    between = weights.merged_stride(range(2, len(weights.size)))
    if between is None or 1 not in weights.stride[:2] or (between == 0 and problem.taps > 1):
        raise Unsupported("the weights are not channels-last")
    offset = weights.offset + (problem.taps - 1) * between * int(problem.mirrored)
    size = sympy.Integer(problem.taps), weights.size[1], weights.size[0]
    stride = -between if problem.mirrored else between, weights.stride[1], weights.stride[0]
    matrices = Matrix(weights.buffer, weights.dtype, offset, size, stride)
    if reason := matrices.why_not_tma():
        raise Unsupported(f"TMA cannot read the weights: {reason}")
    return matrices
