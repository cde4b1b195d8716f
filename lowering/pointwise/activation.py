"""sigmoid and tanh with 16-bit results. GELU and SiLU arrive decomposed: see `post_grad.activation`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import make_pointwise
from torch._inductor.subgraph_lowering import PointwiseSubgraphLowering
from torch._inductor.virtualized import V

from inductor_ext import _record, _target
from inductor_ext.problem.dtypes import HALVES

from .math import activations

aten = torch.ops.aten


def _lower(cheap: Callable[[Any], Any], stock: Callable[..., Any], x: Any) -> Any:
    applies = (
        isinstance(x, ir.TensorBox)
        and x.get_dtype() in HALVES
        and _target.may_approximate("activation", x.get_device())
        # A score_mod or a scan's combine_fn goes into another's template, which need not be Triton's.
        and not isinstance(V.graph, PointwiseSubgraphLowering)
    )
    if not applies:
        return stock(x)
    _record.rule("activation")
    return make_pointwise(cheap)(x)


LOWERINGS = {
    aten.sigmoid.default: functools.partial(_lower, activations.sigmoid),
    aten.tanh.default: functools.partial(_lower, activations.tanh),
}
