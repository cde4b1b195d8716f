"""Checks a kernel of ours against stock's before it is kept."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V

from inductor_ext._sizes import hint
from inductor_ext.templates.column_sums import SLOT, ColumnSum
from inductor_ext.templates.matrix import COLS
from inductor_ext.templates.tensor import real_name

from . import trial
from .buffers import Block, Buffers, View, exactly_summable
from .contender import Contender
from .site import Site

_CHUNK = 1 << 25  # elements compared at once, which bounds the memory for it
_TINY = 1e-4


@dataclasses.dataclass(frozen=True)
class Check:
    """The sums are exact on both sides, so the tolerance has only later roundings to allow for."""

    ours: Contender
    stock: Contender
    blocks: Mapping[str, Block]
    depth: int
    dtype: torch.dtype
    """Of the product."""
    positive: tuple[str, ...]
    written: tuple[str, ...]
    results: tuple[View, ...]
    sums: tuple[tuple[View, ...], ...] = ()
    """Of each sum down the columns, as (slot, column)."""

    @staticmethod
    def of(site: Site, ours: Contender, stock: Contender) -> "Check":
        stored = (V.graph.get_buffer(real_name(store.buffer)) for store in site.epilogue.stores)
        batches, rows, cols = site.problem.output.size
        sums = [(column_sum, cols) for column_sum in site.epilogue.sums]
        sums += [(site.problem.operand_sum, batches * rows)] if site.problem.operand_sum else []
        return Check(
            ours,
            stock,
            trial.blocks(site, ours, stock),
            hint(site.problem.depth),
            site.problem.output.dtype,
            positive=tuple(sorted(site.positive)),
            written=tuple(name for kernel in site.kernels for name in kernel.get_buffer_names()),
            results=tuple(map(trial.view, stored)),
            sums=tuple(_slots(*column_sum) for column_sum in sums),
        )

    def passes(self, built: Mapping[str, Any]) -> bool:
        fill = exactly_summable(self.depth)
        got, wanted = (Buffers(self.blocks, fill, self.positive, self.written) for _ in range(2))
        ours, stock = self.ours.bind(built, got), self.stock.bind(built, wanted)
        stock()
        ours()  # last, since a kernel that overlaps counts on one between it and the making of its weights
        for result in self.results:
            at_home = dataclasses.replace(result, buffer=self.stock.home(result.buffer))
            if not _close(got.view(result), wanted.view(at_home), self.dtype):
                return False
        return all(
            _equal_in_total(list(map(got.view, views)), list(map(wanted.view, views)), self.dtype)
            for views in self.sums
        )


def _slots(column_sum: ColumnSum, columns: sympy.Expr) -> tuple[View, ...]:
    size = sympy.Integer(column_sum.slots), columns
    return tuple(
        View(name, size, (index.coeff(SLOT), index.coeff(COLS)), index.subs({SLOT: 0, COLS: 0}))
        for name, index in zip(column_sum.buffers, column_sum.indices, strict=True)
    )


def _equal_in_total(
    got: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor], product: torch.dtype
) -> bool:
    """The two sides share the rows among the slots in their own ways."""

    def additive(buffers: Sequence[torch.Tensor]) -> torch.Tensor:
        first, *others = (buffer.double() for buffer in buffers)
        return torch.stack([first * others[1], others[0] + first * first * others[1]] if others else [first])

    if len(got) > 1 and not torch.equal(got[2].double().sum(0), wanted[2].double().sum(0)):
        return False
    ours, theirs, tolerance = additive(got).sum(1), additive(wanted), _tolerance(product)
    allowed = tolerance * (theirs.sum(1).abs() + theirs.norm(dim=1)) + _TINY
    return bool((((ours - theirs.sum(1)).abs() <= allowed) | ~(ours.isfinite() | allowed.isfinite())).all())


def _tolerance(*dtypes: torch.dtype) -> float:
    return max([_TINY, *(2 * torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)])


def _close(got: torch.Tensor, wanted: torch.Tensor, product: torch.dtype) -> bool:
    if got.numel() > _CHUNK:
        longest = got.shape.index(max(got.shape))
        halves = zip(got.chunk(2, longest), wanted.chunk(2, longest), strict=True)
        return all(_close(left, right, product) for left, right in halves)
    if not got.is_floating_point():
        return torch.equal(got, wanted)
    tolerance = _tolerance(got.dtype, product)
    if got.itemsize == 1:
        got, wanted = got.half(), wanted.half()
    return torch.allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
