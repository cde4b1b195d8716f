"""Group norm on large 16-bit tensors, as it stands between the convolutions of a U-Net.

Stock's kernels for it are bound by arithmetic, not by memory: Welford's update divides for every element,
and so does the normalisation. Here the first pass only adds and multiplies, and the second is one
multiply-add, as in eager. Two small kernels come between them, which only a large tensor repays.
"""

from typing import Any

import torch
from torch._inductor.inductor_prims import force_stride_order

from inductor_ext import _target
from inductor_ext.templates.parts.maths import HALVES

_LEAST_ELEMENTS = 1 << 22
# Whole rows of pixels are summed about their first value. Cancellation loses at most a factor of their count.
_SHORTEST_RUN, _BEST_RUN, _LONGEST_RUN = 32, 256, 1024


def _group_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    images: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Any:
    parameters = [parameter for parameter in (weight, bias) if parameter is not None]
    static = all(isinstance(size, int) for size in (images, channels, pixels, groups))
    if not (_target.serves(x.device) and x.dtype in HALVES and static and x.numel() >= _LEAST_ELEMENTS):
        return NotImplemented
    if (
        x.dim() < 3
        or channels % groups
        or any((p.dtype, p.shape) != (x.dtype, (channels,)) for p in parameters)
    ):
        return NotImplemented
    row = pixels // x.shape[2]
    rows = max(n for n in range(1, max(1, _BEST_RUN // row) + 1) if x.shape[2] % n == 0)
    if not _SHORTEST_RUN <= rows * row <= _LONGEST_RUN:
        return NotImplemented

    # Joining dimensions would leave divisions in the addresses of a channels-last tensor.
    runs, inside = x.unflatten(2, (-1, rows)), list(range(3, x.dim() + 1))
    pivot = runs[(..., *[slice(1)] * len(inside))].float()
    # Two differences, because Inductor would store one that had two readers.
    drift = (runs - pivot).mean(inside, keepdim=True)
    within = ((pivot - runs).square().mean(inside, keepdim=True) - drift * drift).clamp_min(0)
    between, mean = torch.var_mean((pivot + drift).reshape(images, groups, -1), -1, correction=0)
    rstd = torch.rsqrt(between + within.reshape(images, groups, -1).mean(-1) + eps)

    def for_each_channel(values: torch.Tensor) -> torch.Tensor:
        return values[..., None].expand(-1, -1, channels // groups).reshape(images, channels)

    def stored(values: torch.Tensor) -> torch.Tensor:
        return force_stride_order(values, (channels, 1)).view(images, channels, *[1] * (x.dim() - 2))

    scale = for_each_channel(rstd) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - for_each_channel(mean) * scale
    return (x * stored(scale) + stored(shift)).to(x.dtype), mean.to(x.dtype), rstd.to(x.dtype)


DECOMPOSITIONS = {torch.ops.aten.native_group_norm.default: _group_norm}
