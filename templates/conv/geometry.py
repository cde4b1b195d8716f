"""How a convolution's windows lie on its input."""

import dataclasses

import sympy


@dataclasses.dataclass(frozen=True)
class Geometry:
    """ATen's arguments, with a value for each spatial dimension."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    @property
    def backwards(self) -> "Geometry":
        """The geometry of the convolution that gives this one's data gradient, apart from the output size."""
        return dataclasses.replace(self, transposed=not self.transposed)


@dataclasses.dataclass(frozen=True)
class Axis:
    """One spatial dimension. Output position `o` reads input `o * stride - padding + tap * dilation`."""

    size: sympy.Expr
    outputs: sympy.Expr
    taps: int
    stride: int
    padding: int
    dilation: int
    step: sympy.Expr
    """The input's stride in memory."""
    weight_step: sympy.Expr
