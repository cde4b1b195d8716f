"""A cross-entropy's gradient needs the row sums of a tensor that has two values in each row.

before:  g = f(columns == label); g - softmax * g.sum(1), with a loop over each row for the sum
after:   g - softmax * (f(True) + (width - 1) * f(False)), which is pointwise

With label smoothing, stock also stores `g` in float32 between its two loops.

The pointwise kernel is bound by its instruction count, and not by memory. So it compares
labels in 32 bits, and for a result of 16 bits it takes the hardware's exponential.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import inductor_prims
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols, is_concrete_int, statically_known_true

from inductor_ext import _target
from inductor_ext._sizes import at_the_first_call
from inductor_ext.autotune import region_tuner
from inductor_ext.autotune.region import Candidate, Region
from inductor_ext.lowering import subgraph
from inductor_ext.problem.dtypes import HALVES

NAME = "loss_gradient"

aten, prims = torch.ops.aten, torch.ops.prims

_LARGE = 1 << 24  # elements. With fewer, there is less to gain than it takes to time it.
_RESHAPES = (aten.reshape.default, aten.view.default)
_FACTORIES = (aten.full.default, aten.scalar_tensor.default, prims.iota.default)


def rewrite(graph: Graph) -> None:
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if _sums_long_rows(total) and len(masks := _masks(total.args[0])) == 1:
            (mask,) = masks
            if labels := _labels(mask, total.args[0].meta["val"].shape[1]):
                _race(total, mask, labels)


def _sums_long_rows(total: Node) -> bool:
    x = total.args[0].meta["val"]
    return (
        _target.may_rewrite(NAME, x.device)
        and (x.dim(), x.dtype, total.kwargs) == (2, torch.float32, {})
        and total.args[1:] in (([1], True), ([-1], True))
        and is_concrete_int(x.shape[1])
        and (at_the_first_call(x.numel()) or 0) >= _LARGE
    )


def _is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return node.target is prims.convert_element_type.default or torch.Tag.pointwise in tags


def _row_constant(node: Node) -> Node | None:
    """The node, or what it expands, if that has one value for each row at most."""
    if node.target is aten.expand.default and node.args[0].meta["val"].dim() == 2:
        node = node.args[0]
    x = node.meta["val"]
    is_constant = not isinstance(x, torch.Tensor) or not x.dim() or statically_known_true(x.shape[-1] == 1)
    return node if is_constant else None


def _masks(node: Node) -> set[Node]:
    """The nodes of which it is a pointwise function, apart from those that are constant along a row."""
    found, pending = set[Node](), [node]
    for node in pending:
        if _row_constant(node):
            continue
        if node.target is aten.eq.Tensor or not _is_pointwise(node):
            found.add(node)
        else:
            pending += [source for source in node.all_input_nodes if source not in pending]
    return found


def _labels(mask: Node, width: int) -> Node | None:
    """The column of integers that `mask` compares with the columns' numbers, if that is what it does."""
    if mask.target is not aten.eq.Tensor or len(mask.all_input_nodes) != 2:
        return None
    labels, columns = _row_constant(mask.args[0]), mask.args[1]
    counts = (
        columns.target in _RESHAPES
        and list(columns.args[1]) == [1, width]
        and (iota := columns.args[0]).target is prims.iota.default
        and (iota.kwargs["start"], iota.kwargs["step"]) == (0, 1)
    )
    return labels if counts and labels and labels.meta["val"].dtype == torch.int64 else None


def _race(total: Node, mask: Node, labels: Node) -> None:
    """Times the whole kernel for the gradient, since it changes from a reduction to a pointwise one."""
    end = total
    while len(end.users) == 1 and (_is_pointwise(user := next(iter(end.users))) or user.target in _RESHAPES):
        end = user
    if end is total:
        return
    inputs = _inputs(end, total)
    examples = [node.meta["val"] for node in inputs]
    shapes = examples[0].fake_mode.shape_env
    sizes = {symbol: shapes.backed_var_to_val.get(symbol) for symbol in free_symbols(examples)}
    stock, text = subgraph.function(inputs, [end], sizes), subgraph.text(inputs, [end])
    edit = _Edit()
    changes = {total: _closed_form(edit, total, mask, labels), mask: _in_32_bits(edit, mask, labels)}
    if end.meta["val"].dtype in HALVES and _target.may_approximate(NAME, end.meta["val"].device):
        exponentials = (it for it in subgraph.between(inputs, [end]) if it.target is aten.exp.default)
        changes |= {it: _by_exp2(edit, it) for it in exponentials if len(it.users) == 1}
    for old, new in changes.items():
        old.replace_all_uses_with(new)
    kept = False
    try:
        ours = Candidate(NAME, subgraph.function(inputs, [end], sizes))
        arguments = text, len(changes)
        region = Region(total, examples, stock, [ours], arguments, prepare=_keep_in_range, needs_timing=True)
        has_each_row = statically_known_true(changes[total].meta["val"].numel() == total.meta["val"].numel())
        kept = has_each_row and bool(region_tuner.choose(region))
    finally:
        for old, new in () if kept else changes.items():
            new.replace_all_uses_with(old)
        for node in changes if kept else reversed(edit.added):
            total.graph.erase_node(node)


@dataclasses.dataclass
class _Edit:
    added: list[Node] = dataclasses.field(default_factory=list)

    def add(self, before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with before.graph.inserting_before(before), before.meta["val"].fake_mode:
            node = before.graph.call_function(target, args, kwargs)
            values, named = map_arg((args, kwargs), lambda it: it.meta["val"])
            node.meta = {"val": target(*values, **named), "stack_trace": before.meta.get("stack_trace")}
        self.added.append(node)
        return node


def _in_32_bits(edit: _Edit, mask: Node, labels: Node) -> Node:
    add, (expanded, columns) = functools.partial(edit.add, mask), mask.args
    labels = add(aten.clamp_max.default, add(aten.clamp_min.default, labels, -1), columns.args[1][1])
    labels, columns = (add(prims.convert_element_type.default, it, torch.int32) for it in (labels, columns))
    # Stored. With more code inlined, Inductor would not write the gradient in place of the logits.
    labels = add(inductor_prims.force_stride_order, labels, (1, 1))
    if expanded.target is aten.expand.default:
        labels = add(aten.expand.default, labels, expanded.args[1])
    return add(aten.eq.Tensor, labels, columns)


def _by_exp2(edit: _Edit, exp: Node) -> Node:
    return edit.add(exp, aten.exp2.default, edit.add(exp, aten.mul.Tensor, exp.args[0], math.log2(math.e)))


def _inputs(end: Node, total: Node) -> list[Node]:
    """The tensors that the kernel for `end` loads, the largest first."""
    found, pending = [], [end]
    for node in pending:
        is_view = getattr(node.target, "is_view", False)
        if node is total or is_view or _is_pointwise(node) or node.target in _FACTORIES:
            tensors = (it for it in node.all_input_nodes if not isinstance(it.meta["val"], torch.SymInt))
            pending += [source for source in tensors if source not in pending]
        else:
            found.append(node)
    return sorted(found, key=lambda node: -(at_the_first_call(node.meta["val"].numel()) or 0))


def _keep_in_range(*inputs: torch.Tensor) -> None:
    """Divides by no small count, and subtracts no negative maximum, so that 16 bits hold the result."""
    for x in inputs:
        if not x.dim():
            x.fill_(1)
        elif x.is_floating_point() and x.numel() < inputs[0].numel():
            x.abs_().add_(1)


def _closed_form(edit: _Edit, total: Node, mask: Node, labels: Node) -> Node:
    terms, add = total.args[0], functools.partial(edit.add, total)
    example = terms.meta["val"]

    def where_the_mask_is(value: bool) -> Node:
        copies = {mask: add(aten.full.default, [1, 1], value, dtype=torch.bool, device=example.device)}

        def copy(node: Node) -> Node:
            if node not in copies:
                copies[node] = _row_constant(node) or add(
                    node.target, *map_arg(node.args, copy), **map_arg(node.kwargs, copy)
                )
            return copies[node]

        return copy(terms)

    width, hit, miss = int(example.shape[1]), where_the_mask_is(True), where_the_mask_is(False)
    inside = add(aten.logical_and.default, add(aten.ge.Scalar, labels, 0), add(aten.lt.Scalar, labels, width))
    sums = add(
        aten.add.Tensor, add(aten.where.self, inside, hit, miss), add(aten.mul.Tensor, miss, width - 1)
    )
    # Stored, as stock's are. With their loads inlined, Inductor would store the gradient in float32.
    return add(inductor_prims.force_stride_order, sums, (1, 1))
