"""A factor for each image and channel, as in squeeze-and-excite, is stored, as in eager.

Stock computes its bias and its sigmoid again for every pixel. Stored, it is the epilogue of the small product
that makes it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext import select

from . import uses

_MUL = torch.ops.aten.mul.Tensor

_LARGE = 1 << 20  # elements that it scales. With fewer, a launch more could cost what this gains.
_LEAST_USES = 16  # of each factor


def _lower(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (
        all(isinstance(arg, ir.TensorBox) for arg in args)
        and uses.node_of(_MUL, args[0])
        and V.graph.is_inference
    ):
        at_least = V.graph.sizevars.statically_known_geq
        for factor, x in (args, args[::-1]):
            shared = at_least(x.get_numel(), _LARGE) and at_least(
                x.get_numel(), _LEAST_USES * factor.get_numel()
            )
            if shared and select.follows_an_entry(factor):
                factor.realize()
    return stock(*args, **kwargs)


LOWERINGS = {_MUL: _lower}
