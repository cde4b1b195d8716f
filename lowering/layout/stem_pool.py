"""Stores the max pool after a first convolution by itself, and marks it for the pattern `stem_pool`."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import inductor_prims, ir
from torch._inductor.utils import pad_listlike
from torch._inductor.virtualized import V

from inductor_ext import _target
from inductor_ext.fusion.pending import unboxed
from inductor_ext.problem import pool

from . import separable_pool

_POOL = inductor_prims._low_memory_max_pool_with_offsets


def _lower(stock: Callable[..., Any], x: ir.TensorBox, size: Any, *steps: Any, **named: Any) -> Any:
    results = separable_pool.LOWERINGS[_POOL](stock, x, size, *steps, **named)
    source = unboxed(x)
    if not (V.graph.is_inference and _target.may_rewrite("stem_pool", x.get_device()) and _is_a_stem(source)):
        return results
    stride, padding, dilation = (tuple(pad_listlike(step, 2)) for step in steps[:3])
    if (
        list(size) in [[side] * 2 for side in pool.SIDES]
        and stride == (pool.STRIDE,) * 2
        and dilation == (1, 1)
    ):
        stored = V.graph.get_buffer(results[0].realize())
        stored.annotations[pool.MAX_POOL] = pool.MaxPool(source.get_name(), size[0], padding)
    return results


def _is_a_stem(source: Any) -> bool:
    """Whether it is a buffer that holds a convolution of very few channels, or what code has made of one."""
    if not isinstance(source, ir.Buffer):
        return False
    reads = source.get_read_names() if isinstance(source, ir.ComputedBuffer) else ()
    return any(
        getattr(buffer, "op_overload", None) is torch.ops.aten.convolution.default
        and V.graph.sizevars.statically_known_leq(buffer.inputs[0].get_size()[1], pool.MOST_CHANNELS)
        for buffer in (source, *map(V.graph.get_buffer, reads))
    )


LOWERINGS = {_POOL: _lower}
