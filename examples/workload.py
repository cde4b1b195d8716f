"""What is timed. This module does not import inductor_ext, so that a process can do without it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    fn: Callable[..., Any]
    inputs: tuple[torch.Tensor, ...]
    weights: tuple[torch.Tensor, ...] = ()
    """Further arguments. Each timed call gets its own copy, so that they come from memory and not from L2."""
    flops: int = 0
    """If it is 0, throughput is given in bytes."""
    reference: Callable[..., Any] | None = None
    """The same function for float64 arguments, if `fn` does not take those."""

    @property
    def args(self) -> tuple[torch.Tensor, ...]:
        return (*self.inputs, *self.weights)
