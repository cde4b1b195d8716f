"""Kernels for attention. Each strategy is a module with a `NAME`, and `plans(shape)`, best first."""

from . import backward, decode, flash, persistent, short

#: In the order in which they are expected to win, where several serve a shape.
FORWARD = (decode, persistent, short, flash)
BACKWARD = (backward,)
FLOAT32 = (flash,)
