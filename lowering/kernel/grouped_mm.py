"""`_grouped_mm`, in which each group of rows has its own weights, as in a mixture of experts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext import _target
from inductor_ext._failure import Unsupported
from inductor_ext.fusion import pending
from inductor_ext.problem.matrix import Matrix
from inductor_ext.problem.tensor import Tensor, equal
from inductor_ext.templates import matmul

from . import common

_MOST_GROUPS = 256  # a warp holds all their bounds


def _lower(stock: Callable[..., Any], a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    if not _target.serves(a.get_device()):
        return stock(a, b, *args, **kwargs)
    result = common.lower_with_stock(stock, a, b, *args, **kwargs)
    ranks, summary = (len(a.get_size()), len(b.get_size())), common.summary(a, b)
    if ranks == (2, 3):
        pending_op = pending.PendingOp(
            "_grouped_mm", f"{summary} in {b.get_size()[0]} groups", "ATen", _problem, matmul.GROUPED
        )
    else:
        pending_op = pending.PendingOp("_grouped_mm", summary, "ATen", _problem, matmul.STRATEGIES)
    pending.defer(result, pending_op)
    return result


def _problem(inputs: Sequence[ir.IRNode], output: ir.Buffer) -> matmul.Problem:
    a, b, *offsets = inputs
    if len(b.get_size()) != 3:
        raise Unsupported("its groups divide K or the columns")
    return matmul.Problem(
        a=Matrix.of(a),
        b=Matrix.of(b),
        offsets=_offsets(offsets[0]) if offsets else None,
        output=Matrix.of(output),
        tf32=False,
        device=common.device_for([a, b], output),
    )


def _offsets(node: ir.IRNode) -> Tensor:
    offsets = Tensor.of(node)
    (count,), length = offsets.size, V.graph.get_buffer(offsets.buffer).get_layout().storage_size()
    if not count.is_number or count > _MOST_GROUPS:
        raise Unsupported(f"needs a static number of groups, up to {_MOST_GROUPS}")
    # Only then do the made-up offsets of a benchmark cover all rows.
    if not equal(offsets.offset + count, length):
        raise Unsupported("its offsets are not the end of their tensor")
    return offsets


LOWERINGS = {torch.ops.aten._grouped_mm.default: _lower}
