"""Checks a kernel of ours against stock's before it is kept."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._inductor.virtualized import V

from inductor_ext._compat import hint

from .buffers import Buffers, exactly_summable
from .site import Site
from .trial import Contender

_CHUNK = 1 << 25  # elements compared at once, which bounds the memory for it


def agrees(site: Site, ours: Contender, stock: Contender, built: Mapping[str, Any]) -> bool:
    """The sums are exact on both sides, so the tolerance has only later roundings to allow for."""
    fill = exactly_summable(hint(site.problem.depth))
    written = {name for kernel in site.kernels for name in kernel.get_buffer_names()}
    got, wanted = (Buffers(fill, site.per_column, written) for _ in range(2))
    ours.bind(built, got)()
    stock.bind(built, wanted)()
    for name in (store.buffer for store in site.epilogue.stores):
        buffer = V.graph.get_buffer(V.graph.scheduler.mutation_real_name.get(name, name))
        if (home := stock.home(name)) != name:
            wanted[name] = wanted[home]
        if not _close(got.view(buffer), wanted.view(buffer), site.problem.output.dtype):
            return False
    return True


def _close(got: torch.Tensor, wanted: torch.Tensor, product: torch.dtype) -> bool:
    if got.numel() > _CHUNK:
        longest = got.shape.index(max(got.shape))
        halves = zip(got.chunk(2, longest), wanted.chunk(2, longest), strict=True)
        return all(_close(left, right, product) for left, right in halves)
    if not got.is_floating_point():
        return torch.equal(got, wanted)
    tolerance = max(1e-4, *(2 * torch.finfo(dtype).eps for dtype in (got.dtype, product)))
    if got.itemsize == 1:
        got, wanted = got.half(), wanted.half()
    return torch.allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
