"""Checks a kernel of ours against stock's before it is kept.

On inputs whose sums are exact, every element must agree, which shows a wrong index or a missed store. Those
cannot show sums that are kept in too few bits, so the mean error on ordinary inputs is checked as well.
"""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V

from inductor_ext._sizes import hint
from inductor_ext.fusion.group import FusionGroup
from inductor_ext.problem.matrix import COLS, ROWS
from inductor_ext.problem.partial_sums import SLOT, ColumnSum
from inductor_ext.problem.tensor import real_name

from ..choices import Choice
from . import generate, reference
from .inputs import Block, Buffers, View, exact_inputs, random_normal
from .request import BenchmarkRequest

_CHUNK = 1 << 25  # elements compared at once, which bounds the memory for it
_TINY = 1e-4
_SAMPLE = 1 << 22  # elements of a result, over which a mean error is taken
FLOAT32_NOISE = 2**-16  # what another order of summation may add to a mean error
TF32_NOISE = 2**-10


@dataclasses.dataclass(frozen=True)
class Check:
    ours: BenchmarkRequest
    stock: BenchmarkRequest
    blocks: Mapping[str, Block]
    sum_length: int
    dtype: torch.dtype
    """The dtype of the product."""
    positive: tuple[str, ...]
    written: tuple[str, ...]
    results: tuple[View, ...]
    sums: tuple[tuple[View, ...], ...] = ()
    """The views of each column sum's partial results, as (slot, image, column)."""
    noise: float = FLOAT32_NOISE
    """The mean relative difference from stock that passes without a float64 reference."""

    @staticmethod
    def of(choice: Choice, requests: generate.RequestCache) -> "Check":
        group, ours, stock = requests.group, requests.of(choice), requests.stock
        names = [store.buffer for store in group.epilogue.stores]
        names += group.problem.prologue.kept if group.problem.prologue else ()
        stored = (V.graph.get_buffer(real_name(name)) for name in names)
        batches, rows, cols = group.problem.output.size
        sums = [(column_sum, cols) for column_sum in group.epilogue.sums]
        sums += [(group.problem.operand_sum, batches * rows)] if group.problem.operand_sum else []
        return Check(
            ours,
            stock,
            generate.blocks(group, ours, stock),
            hint(group.problem.sum_length),
            group.problem.output.dtype,
            positive=tuple(sorted(group.positive)),
            written=tuple(name for kernel in group.kernels for name in kernel.get_buffer_names()),
            results=tuple(map(generate.view, stored)),
            sums=tuple(_slots(*column_sum) for column_sum in sums),
            noise=choice.config.noise or _noise(group),
        )

    def passes(self, built: Mapping[str, Any]) -> bool:
        return self._agrees_on_exact_sums(built) and self._is_accurate(built)

    def gives_the_same_bits(self, built: Mapping[str, Any]) -> bool:
        stock, ours = (self._on_ordinary_inputs(request, built) for request in (self.stock, self.ours))
        return not any(map(_distance, ours, stock))

    def _is_accurate(self, built: Mapping[str, Any]) -> bool:
        """Whether our mean error is at most twice stock's, plus `noise`. Only doubt calls for float64."""
        stock, ours = (self._on_ordinary_inputs(request, built) for request in (self.stock, self.ours))
        # An element or two may fall on the other side of a jump, such as hardshrink's.
        allowed = [self.noise + 2 / result.numel() for result in stock]
        if not self.stock.library_calls or all(map(operator.le, map(_distance, ours, stock), allowed)):
            return True
        exact = self._on_ordinary_inputs(reference.of(self.stock), built)
        return all(
            _distance(mine, true) <= 2 * _distance(theirs, true) + slack
            for mine, theirs, true, slack in zip(ours, stock, exact, allowed, strict=True)
        )

    def _on_ordinary_inputs(self, request: BenchmarkRequest, built: Mapping[str, Any]) -> list[torch.Tensor]:
        """Runs the request on normally distributed inputs, and returns a sample of each result."""
        buffers = Buffers(self.blocks, random_normal(self.sum_length), self.positive, self.written)
        launch = request.bind(built, buffers)
        # A kernel that overlaps counts on another between it and the making of its weights.
        torch.zeros(1, device=next(iter(self.blocks.values())).device)
        launch()
        return [_sample(buffers.view(request.at_home(view))) for view in self.results]

    def _agrees_on_exact_sums(self, built: Mapping[str, Any]) -> bool:
        """Whether every element agrees on inputs with exact sums, up to the roundings after those sums."""
        fill = exact_inputs(self.sum_length)
        got, wanted = (Buffers(self.blocks, fill, self.positive, self.written) for _ in range(2))
        ours, stock = self.ours.bind(built, got), self.stock.bind(built, wanted)
        stock()
        ours()  # last, since a kernel that overlaps counts on one between it and the making of its weights

        def of_stock(view: View) -> torch.Tensor:
            return wanted.view(self.stock.at_home(view))

        return all(_close(got.view(view), of_stock(view), self.dtype) for view in self.results) and all(
            _equal_in_total(list(map(got.view, views)), list(map(of_stock, views)), self.dtype)
            for views in self.sums
        )


def _noise(group: FusionGroup) -> float:
    dtype = group.problem.output.dtype
    rounding = torch.finfo(dtype).eps if dtype.is_floating_point else 0
    # Between merged ops, stock stores, and so rounds, values that our kernel keeps in float32.
    between = 2 * rounding if group.members else rounding / 16
    return max(between, TF32_NOISE if group.problem.tf32 else FLOAT32_NOISE)


def _sample(result: torch.Tensor) -> torch.Tensor:
    while result.numel() > _SAMPLE:
        result = result.chunk(2, result.shape.index(max(result.shape)))[0]
    return result.to(torch.float32, copy=True)


def _distance(got: torch.Tensor, wanted: torch.Tensor) -> float:
    """The mean relative difference. An element counts for 1 at most, so that a pole does not drown the rest.

    Rounding both sides does not change its expected value, so it shows errors below the dtype's resolution.
    """
    size = wanted.abs().nan_to_num(0, 0)
    relative = ((got - wanted).abs() / (size + size.mean())).nan_to_num(1).clamp(max=1)
    return float(relative.masked_fill((got == wanted) | (got.isnan() & wanted.isnan()), 0).mean())


def _slots(column_sum: ColumnSum, columns: sympy.Expr) -> tuple[View, ...]:
    size, axes = (sympy.Integer(column_sum.slots), column_sum.images, columns), (SLOT, ROWS, COLS)
    return tuple(
        View(name, size, tuple(map(index.coeff, axes)), index.subs(dict.fromkeys(axes, 0)))
        for name, index in zip(column_sum.buffers, column_sum.indices, strict=True)
    )


def _equal_in_total(
    got: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor], product: torch.dtype
) -> bool:
    """Whether two sets of partial column sums have equal totals. Each side divides the rows in its way."""

    def additive(buffers: Sequence[torch.Tensor]) -> torch.Tensor:
        first, *others = (buffer.double() for buffer in buffers)
        return torch.stack([first * others[1], others[0] + first * first * others[1]] if others else [first])

    if len(got) > 1 and not torch.equal(got[2].double().sum(0), wanted[2].double().sum(0)):
        return False
    ours, theirs, tolerance = additive(got).sum(1), additive(wanted), _tolerance(product)
    # Rounding errors go by the norm of the addends, for which that of the slots stands in. An image has few
    # slots, and all may cancel by chance, so the column's other images count too.
    norms = theirs.norm(dim=1)
    usual = norms.nan_to_num(0, 0).square().mean(1, keepdim=True).sqrt()
    allowed = tolerance * (theirs.sum(1).abs() + torch.maximum(norms, usual)) + _TINY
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
