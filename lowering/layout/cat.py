"""The branches of a convolutional net store their channels straight into the tensor that joins them.

Stock gathers them in one kernel of masked loads, which also takes the epilogues from the convolutions.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import clone
from torch._inductor.virtualized import V
from torch.fx import Node

from inductor_ext import _record
from inductor_ext._sizes import hint
from inductor_ext.fusion import pending

from . import _users

_CAT = torch.ops.aten.cat.default

_ALIGNMENT = 8  # channels, so that stores stay 16 bytes wide
_LARGE = 1 << 22  # elements, from which a launch for each branch costs less than the masked loads


def _lower(stock: Callable[..., Any], inputs: Sequence[ir.TensorBox], dim: int = 0) -> Any:
    node = _users.node_for("cat", _CAT, inputs[0])
    if not (node and dim in (1, -3) and _users.ends_in_channels_last(node) and _suit(inputs)):
        return stock(inputs, dim)
    _record.rule("cat")
    # A branch that has other readers keeps a dense buffer for them.
    return _joined(
        [x if len(its.users) == 1 else clone(x) for x, its in zip(inputs, node.args[0], strict=True)]
    )


def _suit(inputs: Sequence[ir.TensorBox]) -> bool:
    node: Node = V.graph.current_node
    sizes = [x.get_size() for x in inputs]
    return (
        V.graph.is_inference
        and len({*node.args[0]}) == len(inputs) > 1
        and len({x.get_dtype() for x in inputs}) == 1
        and all(
            len(size) == 4 and size[1].is_Integer and size[1] > 0 == size[1] % _ALIGNMENT for size in sizes
        )
        and not any(map(_is_pooled_by_a_reduction, inputs))
        and (
            all(map(pending.follows_a_pending_op, inputs))
            or hint(sum(x.get_numel() for x in inputs)) >= _LARGE
        )
    )


def _is_pooled_by_a_reduction(x: ir.TensorBox) -> bool:
    """Whether `x` comes from a pool that stock makes a reduction, which is much slower with channels last."""
    value = pending.unboxed(x)
    buffers = [value] if isinstance(value, ir.Buffer) else map(V.graph.try_get_buffer, x.get_read_names())
    return any(
        isinstance(buffer, ir.ComputedBuffer)
        and buffer.get_reduction_type() is not None
        and list(buffer.get_size()) == list(x.get_size())
        for buffer in buffers
    )


def _joined(inputs: Sequence[ir.TensorBox]) -> ir.TensorBox:
    """Concatenates in place, channels last. Stock picks the layout from the inputs, which have none yet."""
    edges = list(itertools.accumulate((x.get_size()[1] for x in inputs), initial=0))
    images, _, height, width = inputs[0].get_size()
    size, stride = (
        [images, edges[-1], height, width],
        [height * width * edges[-1], 1, width * edges[-1], edges[-1]],
    )
    layout = ir.FixedLayout(inputs[0].get_device(), inputs[0].get_dtype(), size, stride)
    whole = ir.ConcatKernel(name=None, layout=layout, inputs=[])
    box = ir.StorageBox(whole)
    places = (
        ir.SliceView.create(box, 1, start, end, clamp=False) for start, end in itertools.pairwise(edges)
    )
    whole.inputs = whole.unwrap_storage(list(map(whole.realize_into, inputs, places)))
    whole.name = V.graph.register_buffer(whole)
    V.graph.register_operation(whole)
    return ir.TensorBox(box)


LOWERINGS = {_CAT: _lower}
