"""The row maxima and sums of a cross-entropy over an output head, taken one block of columns at a time.

before:  one online softmax along each row, with two exponentials for an element
after:   each block's maximum and sum, with one; a small kernel that merges the blocks

A block is as wide as a matmul's tile, so `block_reduction` can move the first step into the head's epilogue.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import inductor_prims, ir
from torch._inductor.lowering import lowerings, make_pointwise, reduce_amax, sum_, to_dtype, view
from torch._inductor.virtualized import V, ops
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext import _target
from inductor_ext._sizes import at_the_first_call
from inductor_ext.autotune import region_tuner
from inductor_ext.autotune.region import Candidate, Region
from inductor_ext.problem.dtypes import HALVES
from inductor_ext.problem.partial_sums import BLOCK_WIDTHS

NAME = "log_softmax"

aten = torch.ops.aten

_STATISTICS = inductor_prims.prepare_softmax_online
_PRODUCTS = (aten.mm.default, aten.addmm.default)
_KEEPS_THE_ORDER = (aten.reshape.default, aten.view.default, torch.ops.prims.convert_element_type.default)

_LARGE = 1 << 24  # elements. With fewer, the pass over them takes about as long as a launch more.
_LONG_ROW = 4096  # columns. A shorter row has too few blocks to be worth a kernel that merges them.
# Times stock's time for the pass alone. Ours also lets the product's kernel take in nearly all of that pass.
_LIMIT = 1.1


def _lower(stock: Callable[..., Any], x: ir.TensorBox, dim: int) -> Any:
    node, size = V.graph.current_node, x.get_size()
    if (
        node.target is _STATISTICS
        and _target.may_rewrite(NAME, x.get_device())
        and x.get_dtype() == torch.float32
        and dim % len(size) == len(size) - 1
        and _width(size[-1])
        and (product := _product(node.args[0], int(size[-1]))) is not None
        and _is_only_gathered(node, product)
        and _target.may_approximate(NAME, x.get_device())
        and region_tuner.choose(_region(node, product))
    ):
        return _by_blocks(x)
    return stock(x, dim)


def _width(columns: Any) -> int | None:
    if not (columns.is_Integer and columns >= _LONG_ROW):
        return None
    return next((width for width in BLOCK_WIDTHS if columns % width == 0), None)


def _is_elementwise(node: Node) -> bool:
    return node.target in _KEEPS_THE_ORDER or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_as_large(node: Node, x: torch.Tensor) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and statically_known_true(value.numel() == x.numel())


def _product(node: Node, columns: int) -> torch.Tensor | None:
    """The large 16-bit product of which `node` is an elementwise function, as a fake tensor."""
    while node.target not in _PRODUCTS:
        sources = [source for source in node.all_input_nodes if _is_as_large(source, node.meta["val"])]
        if not _is_elementwise(node) or len(sources) != 1:
            return None
        (node,) = sources
    product = node.meta["val"]
    is_large = (at_the_first_call(product.numel()) or 0) >= _LARGE
    suits = product.dtype in HALVES and is_large and statically_known_true(product.shape[1] == columns)
    return product if suits else None


def _is_only_gathered(node: Node, logits: torch.Tensor) -> bool:
    """Whether just a few elements of the log-softmax are used. Stock makes all in the kernel for the sums."""
    if _is_as_large(node, logits):
        return all(
            user.target is aten.gather.default or (_is_elementwise(user) and _is_only_gathered(user, logits))
            for user in node.users
        )
    return all(
        _is_only_gathered(user, logits)
        for user in node.users
        if node.target is _STATISTICS or _is_elementwise(user)
    )


def _region(node: Node, product: torch.Tensor) -> Region:
    return Region(
        node,
        [product],
        lambda x: _STATISTICS(x.float(), 1),
        [Candidate(NAME, lambda x: _by_blocks(to_dtype(x, torch.float32)), is_lowering=True)],
        limit=_LIMIT,
        needs_timing=True,
    )


def _exp_below(x: Any, maximum: Any) -> Any:
    """exp(x - maximum), which is 0 where both are minus infinity, as in a block of masked words."""
    lowest, zero = (ops.constant(value, torch.float32) for value in (-math.inf, 0))
    below = ops.sub(x, ops.where(ops.eq(maximum, lowest), zero, maximum))
    # A quarter of the instructions. The product's rounding error is large only in terms that are tiny.
    return ops.exp2(ops.mul(below, ops.constant(math.log2(math.e), torch.float32)))


def _by_blocks(x: ir.TensorBox) -> tuple[ir.TensorBox, ir.TensorBox]:
    def terms(x: ir.TensorBox, maxima: ir.TensorBox) -> ir.TensorBox:
        return make_pointwise(_exp_below)(x, ir.TensorBox(ir.ExpandView.create(maxima, x.get_size())))

    *rows, columns = x.get_size()
    width = _width(columns)
    # In one list of blocks. Inductor would pad long rows of their maxima, and then read each block twice.
    blocks = view(x, [math.prod(rows) * (columns // width), width])
    maxima = reduce_amax(blocks, -1, keepdims=True)
    sums = sum_(terms(blocks, maxima), -1)
    maxima, sums = (view(it, [*rows, columns // width]) for it in (maxima, sums))
    maximum = reduce_amax(maxima, -1, keepdims=True)
    return maximum, sum_(lowerings[aten.mul](sums, terms(maxima, maximum)), -1, keepdims=True)


LOWERINGS = {_STATISTICS: _lower}
