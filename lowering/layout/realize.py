"""Stores four kinds of value that eager stores too, and that Inductor would compute again in each reader."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from inductor_ext import _record
from inductor_ext._sizes import hint
from inductor_ext.fusion import pending

from . import _users

aten = torch.ops.aten
_ADD, _MUL, _CAST = aten.add.Tensor, aten.mul.Tensor, torch.ops.prims.convert_element_type.default
_DIV = aten.div.Tensor
_ENDS_A_TABLE = (aten.sin.default, aten.cos.default, _MUL, _CAST)

_LARGE = 1 << 20  # elements that a factor scales. With fewer, a launch more could cost what this gains.
_LEAST_USES_OF_A_FACTOR = 16
_LEAST_USES_OF_A_TABLE = 4  # with fewer, a small table might not repay its launch


def _residual(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Lowers an add, and stores it if it is the residual stream of a pre-norm model.

    Stock adds it up again inside each norm, from up to five earlier results, which it must keep until then.
    Storing it never moves more bytes, and leaves each norm one tensor to read besides the product before it.
    """
    result = stock(*args, **kwargs)
    if (node := _users.node_for("residual", _ADD, result)) and _adds_equals(node):
        later = list(_users.consumers(node))
        if any(map(_starts_a_norm, later)) and any(
            user.target is _ADD and _adds_equals(user) for user in later
        ):
            _record.rule("residual")
            result.realize()
    return result


def _adds_equals(node: Node) -> bool:
    shapes = [getattr(arg.meta.get("val"), "shape", None) for arg in node.all_input_nodes]
    return len(shapes) == 2 and str(shapes[0]) == str(shapes[1])


def _starts_a_norm(node: Node) -> bool:
    """Whether the node is the first step of a LayerNorm or an RMSNorm over the last dimension."""
    if node.target is aten.pow.Tensor_Scalar and node.args[1] == 2:
        return any(user.target is aten.mean.dim and _over_last(user) for user in node.users)
    return node.target is aten.var_mean.correction and _over_last(node)


def _over_last(node: Node) -> bool:
    return len(node.args) > 1 and node.args[1] in ([-1], [node.all_input_nodes[0].meta["val"].dim() - 1])


def _channel_scale(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Lowers a product, and stores a factor for each image and channel, as in squeeze-and-excite.

    Stock computes its bias and its sigmoid again for every pixel. Stored, it is the epilogue of the small
    product that makes it.
    """
    tensors = all(isinstance(arg, ir.TensorBox) for arg in args)
    if tensors and _users.node_for("channel_scale", _MUL, args[0]) and V.graph.is_inference:
        for factor, x in (args, args[::-1]):
            if free_unbacked_symbols([x.get_numel(), factor.get_numel()]):
                break
            shared = hint(x.get_numel()) >= max(_LARGE, _LEAST_USES_OF_A_FACTOR * hint(factor.get_numel()))
            if shared and pending.follows_a_pending_op(factor):
                _record.rule("channel_scale")
                factor.realize()
    return stock(*args, **kwargs)


def _vector_norm(stock: Callable[..., Any], x: Any, divisor: Any, *args: Any, **kwargs: Any) -> Any:
    """Lowers a division, and stores a divisor that is the root of a sum, as in `F.normalize`.

    Stock takes the root again for each element that it divides. Stored, it ends the kernel that sums.
    """
    tensors = isinstance(x, ir.TensorBox) and isinstance(divisor, ir.TensorBox)
    if tensors and _users.node_for("vector_norm", _DIV, x) and V.graph.is_inference:
        view = divisor.data
        code = pending.unboxed(view.unwrap_view() if isinstance(view, ir.BaseView) else view)
        is_norm = isinstance(code, ir.Pointwise) and _is_root_of_a_sum(code)
        if is_norm and hint(x.get_numel()) >= max(_LARGE, _LEAST_USES_OF_A_FACTOR * hint(code.get_numel())):
            _record.rule("vector_norm")
            divisor.realize()
    return stock(x, divisor, *args, **kwargs)


def _is_root_of_a_sum(code: ir.Pointwise) -> bool:
    """Whether it takes a square root, and reads one value of a reduction for each of its own."""
    reads = [V.graph.get_buffer(name) for name in code.get_read_names()]
    return "sqrt" in code.inner_fn_opcount().used_ops and [
        (isinstance(getattr(read, "data", None), ir.Reduction), read.get_numel()) for read in reads
    ] == [(True, code.get_numel())]


def _rotary_table(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Lowers an op, and stores its result if that is a table of sines or cosines that several layers share.

    Stock computes it again for every element of every head that a rotary embedding turns.
    """
    result = stock(*args, **kwargs)
    op = getattr(V.graph.current_node, "target", None)
    node = _users.node_for("rotary_table", op, result) if op in _ENDS_A_TABLE else None
    code = getattr(result.data, "data", None) if node else None
    has_sines = isinstance(code, ir.Pointwise) and code.inner_fn_opcount().used_ops & {"sin", "cos"}
    if node and has_sines and _is_a_shared_factor(node):
        _record.rule("rotary_table")
        result.realize()
    return result


def _is_a_shared_factor(node: Node) -> bool:
    """Whether several products broadcast it. If it is cast before them, that cast is judged in its place."""
    products = [user.meta["val"] for user in _users.consumers(node) if user.target is _MUL]
    larger = [it for it in products if not statically_known_true(it.numel() == node.meta["val"].numel())]
    return len(larger) >= _LEAST_USES_OF_A_TABLE and any(user.target is not _CAST for user in node.users)


def _product(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _rotary_table(functools.partial(_channel_scale, stock), *args, **kwargs)


LOWERINGS = dict.fromkeys(_ENDS_A_TABLE, _rotary_table) | {
    _ADD: _residual,
    _MUL: _product,
    _DIV: _vector_norm,
}
