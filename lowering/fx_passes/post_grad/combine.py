"""The weighted sum of each token's results from its experts, which lie sorted by expert.

before:  (empty_like(rows).index_copy(0, order, rows).view(tokens, k, width) * weights).sum(1)
after:   one pointwise kernel, which reads a token's k rows where they lie and adds them in their order

Stock stores all the rows again, and then runs a reduction whose every result has only k terms. Rows that are
gathered, as by `rows[places]`, have the second loss alone.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match
from torch._inductor.virtualized import V, ops
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true
from torch.utils._sympy.functions import FloorDiv

from inductor_ext import _target
from inductor_ext._sizes import hint
from inductor_ext.autotune import region_tuner
from inductor_ext.autotune.region import Candidate, Region
from inductor_ext.lowering.fallback import guarded
from inductor_ext.problem.dtypes import HALVES

from ._nodes import as_lowering, erase_back_to, has_shape, take_the_place

aten, prims = torch.ops.aten, torch.ops.prims

_MOST_TERMS = 32  # the sum is unrolled
_LARGE = 1 << 20  # elements of a result. With fewer, a launch costs more than the sum.
_DTYPES = (*HALVES, torch.float32)


@dataclasses.dataclass(frozen=True)
class _Form:
    scatters: bool
    """Whether the index says where each row goes, and not where each comes from."""
    terms: int
    dtype: torch.dtype
    """Of the sum."""

    def by_stock(self, rows: torch.Tensor, index: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        moved = torch.empty_like(rows).index_put_([index], rows) if self.scatters else rows[index]
        terms = functools.reduce(torch.mul, weights, moved.unflatten(0, (-1, self.terms)).float())
        return terms.sum(1).to(self.dtype)

    def unrolled(self, rows: ir.TensorBox, index: ir.TensorBox, *weights: ir.TensorBox) -> ir.TensorBox:
        for factor in weights:
            factor.realize()  # or each column would compute it again
        load = self._terms(rows, index, *weights).make_loader()

        def total(at: Sequence[sympy.Expr]) -> Any:
            terms = (load([at[0], sympy.Integer(term), at[1]]) for term in range(self.terms))
            return ops.to_dtype(functools.reduce(ops.add, terms), self.dtype)

        size = [FloorDiv(index.get_size()[0], self.terms), rows.get_size()[1]]
        result = ir.Pointwise.create(device=rows.get_device(), dtype=self.dtype, inner_fn=total, ranges=size)
        result.realize()
        if hint(sympy.prod(size)) >= _LARGE:  # inside the norm after it, the gathers take four times as long
            V.graph.no_fuse_buffer_names.add(result.get_name())
        return result

    def reduced(self, *inputs: ir.TensorBox) -> ir.TensorBox:
        return stock.to_dtype(stock.sum_(self._terms(*inputs), [1]), self.dtype)

    def _terms(self, rows: ir.TensorBox, index: ir.TensorBox, *weights: ir.TensorBox) -> ir.TensorBox:
        if self.scatters:  # a permutation needs no check of its range
            moved = stock.lowerings[aten._unsafe_index.Tensor](rows, [_inverse(index)])
        else:
            moved = stock.index(rows, [index])
        (count, width), load = moved.get_size(), moved.make_loader()
        by_token = ir.Pointwise.create(
            device=rows.get_device(),
            dtype=rows.get_dtype(),
            inner_fn=lambda at: load([at[0] * self.terms + at[1], at[2]]),
            ranges=[FloorDiv(count, self.terms), sympy.Integer(self.terms), width],
        )
        return functools.reduce(stock.mul, (stock.to_dtype(it, torch.float32) for it in (by_token, *weights)))


def _inverse(permutation: ir.TensorBox) -> ir.TensorBox:
    (count,), options = permutation.get_size(), {"dtype": torch.int64, "device": permutation.get_device()}
    numbers = stock.iota(count, start=0, step=1, requires_grad=False, **options)
    return stock.index_put_(stock.empty([count], **options), [permutation], numbers)


def _parse(total: Node) -> tuple[_Form, list[Node]] | None:
    """The sum's form, then the nodes of the rows, of the index and of the weights if there are any."""
    node, dimensions = total.args[:2]
    shape, weights = node.meta["val"].shape, []
    if len(shape) != 3 or dimensions not in ([1], [-2]):
        return None
    if _is_private(node, aten.mul.Tensor):
        weights = [factor for factor in node.args if _is_the_same_along_rows(factor)]
        if len(weights) != 1 or _dtype(weights[0]) not in _DTYPES:
            return None
        node = next(factor for factor in node.args if factor is not weights[0])
    if _is_private(node, prims.convert_element_type.default) and _dtype(node) == torch.float32:
        node = node.args[0]
    if not (_is_private(node, aten.reshape.default) and has_shape(node, shape) and _dtype(node) in _DTYPES):
        return None
    moved, asked = node.args
    terms = next((int(size) for size in (shape[1], asked[1]) if _is_static(size)), 0)
    if not 1 < terms <= _MOST_TERMS or not has_shape(moved, (moved.meta["val"].shape[0], shape[2])):
        return None
    if _permutes_rows(moved):
        _, (index,), rows = moved.args[:3]
    elif _gathers_rows(moved) and terms >= inductor_config.unroll_reductions_threshold:
        rows, (index,) = moved.args
    else:
        return None
    inputs = [rows, index, *weights]
    if any(it.meta["val"].device != total.meta["val"].device for it in inputs):
        return None
    return _Form(moved.target is aten.index_put.default, terms, _dtype(total)), inputs


def _is_private(node: Any, target: Any) -> bool:
    """Whether it calls `target`, and has only one reader."""
    return isinstance(node, Node) and node.target is target and len(node.users) == 1


def _is_the_same_along_rows(factor: Any) -> bool:
    value = factor.meta["val"] if isinstance(factor, Node) else None
    return isinstance(value, torch.Tensor) and value.ndim > 0 and statically_known_true(value.shape[-1] == 1)


def _is_static(size: Any) -> bool:
    return not isinstance(size, Node) and is_concrete_int(size)


def _dtype(node: Node) -> torch.dtype:
    return node.meta["val"].dtype


def _permutes_rows(node: Node) -> bool:
    """Whether it overwrites each row once, which the indices of a sort are sure to do."""
    if not _is_private(node, aten.index_put.default) or len(node.args[1]) != 1:
        return False
    _, (index,), rows, *accumulates = node.args
    return (
        not any([*accumulates, *node.kwargs.values()])
        and index.target is operator.getitem
        and (index.args[0].target, index.args[1]) in ((aten.sort.default, 1), (aten.sort.stable, 1))
        and index.meta["val"].ndim == 1
        and has_shape(rows, node.meta["val"].shape)
        and _dtype(rows) == _dtype(node)
    )


def _gathers_rows(node: Node) -> bool:
    if not _is_private(node, aten.index.Tensor) or len(node.args[1]) != 1:
        return False
    index = node.args[1][0].meta["val"]
    return index.ndim == 1 and index.dtype in (torch.int32, torch.int64)


def _applies(match: Match) -> bool:
    total = match.output_node()
    result = total.meta["val"]
    return (
        _target.may_rewrite("combine", result.device)
        and result.dtype in _DTYPES
        and result.ndim == 2
        and total.kwargs.get("dtype") in (None, torch.float32)
        and not statically_known_true(result.numel() == 0)
        and _parse(total) is not None
    )


def _shuffle(rows: torch.Tensor, index: torch.Tensor, *_: torch.Tensor) -> None:
    generator = torch.Generator(index.device).manual_seed(0)
    index.copy_(torch.randperm(len(index), generator=generator, device=index.device) % len(rows))


def _lowering(form: _Form, example: torch.Tensor) -> Callable[..., Any]:
    def combine(*inputs: ir.TensorBox) -> Any:
        return guarded("sum", lambda _, *its: form.unrolled(*its), form.reduced, *inputs)

    return as_lowering(combine, example)


def _combine(match: Match, *_: Any, **__: Any) -> None:
    total = match.output_node()
    parsed = _parse(total)
    assert parsed
    form, inputs = parsed
    region = Region(
        total,
        [it.meta["val"] for it in inputs],
        form.by_stock,
        [Candidate("combine", form.unrolled, is_lowering=True)],
        arguments=form,
        prepare=_shuffle,
        needs_timing=True,
    )
    if region_tuner.choose(region):
        with match.graph.inserting_before(total):
            take_the_place(match.graph.call_function(_lowering(form, total.meta["val"]), (*inputs,)), total)
        erase_back_to(total, inputs)


GRAPH_REWRITES = [(CallFunctionVarArgs(aten.sum.dim_IntList), _applies, _combine)]
