"""A table of sines or cosines that several layers share is stored, as in eager.

Stock computes it again for every element of every head that a rotary embedding turns.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir

from . import uses

_CAST = torch.ops.prims.convert_element_type.default

_LEAST_USES = 4  # with fewer, a small table might not repay its launch


def _lower(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = stock(*args, **kwargs)
    node = uses.node_of(_CAST, result)
    code = getattr(result.data, "data", None) if node else None
    if node and isinstance(code, ir.Pointwise) and code.inner_fn_opcount().used_ops & {"sin", "cos"}:
        products = [user for user in uses.consumers(node) if user.target is torch.ops.aten.mul.Tensor]
        if len(products) >= _LEAST_USES:
            result.realize()
    return result


LOWERINGS = {_CAST: _lower}
