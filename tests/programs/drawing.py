"""What the families of programs are drawn from."""

import dataclasses
import random
from collections.abc import Callable

import torch
from helpers.support import DEVICE, bf16, f16, f32


@dataclasses.dataclass
class Program:
    fn: Callable
    operands: Callable
    """Gives the arguments. With 1 or more, the sizes that may change are that much larger."""
    differentiable: bool = False
    name: str = ""
    calls: Callable | None = None
    """Gives the arguments of each call of one compiled function."""
    backward: bool = False
    dynamic: bool = False
    modes: tuple = ()
    """Each gives a context manager to run in."""


class Draw(random.Random):
    def of(self, *options):
        return self.choice(options)

    def chance(self, share):
        return self.random() < share

    def dtype(self):
        return self.of(f16, bf16, f16, bf16, f32)

    def half(self):
        return self.of(f16, bf16)

    def layout(self, *usual, margins=(1, 4, 8)):
        """A function that makes a tensor of some size: in a usual order, or in an odd one, or as a view.

        Its values are multiples of 1/4, so that sums of products are exact.
        """
        kind = self.of(
            *(usual or ["dense"]) * (6 // max(len(usual), 1)), "permuted", "window", "offset", "broadcast"
        )
        seed, margin = self.random(), self.of(*margins)

        def make(*size, dtype):
            draw, order, shape = random.Random(seed), list(range(len(size))), list(size)
            if kind == "last":
                order = [*order[:1], *order[2:], *order[1:2]]
            elif kind in ("permuted", "window"):
                order = draw.sample(order, len(order)) if kind == "permuted" else order
                shape[-1] += margin * (kind == "window")
            elif kind == "broadcast":
                shape[draw.randrange(len(size))] = 1
            start, count = margin * (kind == "offset"), torch.Size(shape).numel()
            memory = torch.randint(-4, 5, (start + count,), device=DEVICE).to(dtype) / 4
            x = (
                memory[start:]
                .view([shape[d] for d in order])
                .permute([order.index(d) for d in range(len(size))])
            )
            return x[..., margin:] if kind == "window" else x.expand(size)

        return make


def dense(*size, dtype):
    return torch.randint(-4, 5, size, device=DEVICE).to(dtype) / 4
