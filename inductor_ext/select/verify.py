"""Checks a kernel of ours against stock's before it is kept."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch._inductor.virtualized import V

from inductor_ext._sizes import hint
from inductor_ext.templates.tensor import real_name

from . import trial
from .buffers import Block, Buffers, View, exactly_summable
from .contender import Contender
from .site import Site

_CHUNK = 1 << 25  # elements compared at once, which bounds the memory for it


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

    @staticmethod
    def of(site: Site, ours: Contender, stock: Contender) -> "Check":
        stored = (V.graph.get_buffer(real_name(store.buffer)) for store in site.epilogue.stores)
        return Check(
            ours,
            stock,
            trial.blocks(site, ours, stock),
            hint(site.problem.depth),
            site.problem.output.dtype,
            positive=tuple(sorted(site.positive)),
            written=tuple(name for kernel in site.kernels for name in kernel.get_buffer_names()),
            results=tuple(map(trial.view, stored)),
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
        return True


def _close(got: torch.Tensor, wanted: torch.Tensor, product: torch.dtype) -> bool:
    if got.numel() > _CHUNK:
        longest = got.shape.index(max(got.shape))
        halves = zip(got.chunk(2, longest), wanted.chunk(2, longest), strict=True)
        return all(_close(left, right, product) for left, right in halves)
    if not got.is_floating_point():
        return torch.equal(got, wanted)
    tolerance = max(
        1e-4, *(2 * torch.finfo(dtype).eps for dtype in (got.dtype, product) if dtype.is_floating_point)
    )
    if got.itemsize == 1:
        got, wanted = got.half(), wanted.half()
    return torch.allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
