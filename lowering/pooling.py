"""The mean over an image leaves the pointwise code before it to the convolution.

Stock fuses batch norm and the activation into the mean. Its sums across channels-last pixels keep few loads
in flight, and with that work inside they run at a fraction of the memory's rate.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext import select

from .rewrites import uses

_MEAN = torch.ops.aten.mean.dim

_LARGE = 1 << 21  # elements. With fewer, a launch more could cost what this gains.


def _lower(stock: Callable[..., Any], x: ir.TensorBox, axes: Any = None, *args: Any, **kwargs: Any) -> Any:
    if (
        uses.node_of(_MEAN, x)
        and V.graph.is_inference
        and V.graph.layout_opt
        and len(x.get_size()) == 4
        and sorted(axis % 4 for axis in axes or ()) == [2, 3]
        and V.graph.sizevars.statically_known_geq(x.get_numel(), _LARGE)
        and select.follows_an_entry(x)
    ):
        x.realize()
        select.keep_apart(x.get_name())
    return stock(x, axes, *args, **kwargs)


LOWERINGS = {_MEAN: _lower}
