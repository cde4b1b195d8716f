"""Forms of an attention mask that mean the same and cost less."""

import logging
import math
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from . import constants
from .updates import Updates

log = logging.getLogger(__name__)

_HIDDEN = -1e30  # added to any score, it leaves a weight of 0
_ABSORBS = -(2.0**30)  # added to a score in float32, it leaves nothing of the score
_LOWEST = -(2.0**40)  # does so too, and the fused kernels can scale it exactly
_ROWS = 128  # of a constant mask that are checked at once, which bounds the memory for it


def is_causal(mask: Node, queries: int, keys: int, updates: Updates) -> bool | None:
    """True for a constant mask that is causal, False for one that hides nothing, and None for any other."""
    try:
        return {"causal": True, "open": False}.get(constants.ask(_form, mask, updates, queries, keys))
    except Exception as reason:  # Unsupported, or code that runs only on a GPU
        log.debug("%s is not taken for a constant: %s", mask, reason)
        return None


def _form(mask: torch.Tensor, queries: int, keys: int) -> str:
    """Says whether a mask is "open", which hides nothing, "causal", or "other"."""
    mask = torch.atleast_2d(mask[_without_repeats(mask)])
    if all(_seen(rows).all() for rows in mask.split(_ROWS, -2)):
        return "open"
    if queries != keys:
        return "other"
    square = mask.expand(*mask.shape[:-2], keys, keys)
    causal = all(_is_causal(square[..., top : top + _ROWS, :], top) for top in range(0, keys, _ROWS))
    return "causal" if causal else "other"


def _is_causal(rows: torch.Tensor, top: int) -> bool:
    """Whether these rows, which start at row `top`, see just the keys up to their own."""
    count = rows.shape[-2]
    left, middle, right = rows.tensor_split([top, top + count], -1)
    own = torch.ones(count, count, dtype=torch.bool, device=rows.device).tril()
    return bool(
        _seen(middle).where(own, _hidden(middle)).all()
        and all(_seen(extreme(left)) for extreme in (torch.amin, torch.amax) if left.numel())
        and (not right.numel() or _hidden(right.amax()))
    )


def _seen(mask: torch.Tensor) -> torch.Tensor:
    return mask if mask.dtype == torch.bool else mask == 0


def _hidden(mask: torch.Tensor) -> torch.Tensor:
    return ~mask if mask.dtype == torch.bool else mask.float() <= _HIDDEN


def is_dense_along_keys(mask: torch.Tensor) -> bool:
    """Whether the mask is contiguous along the keys, as every fused kernel needs."""
    return mask.dim() > 0 and statically_known_true(mask.stride(-1) == 1)


def for_fused_kernels(mask: Any, like: torch.Tensor, dtype: torch.dtype) -> Any:
    """A copy of a tensor or a proxy, in the one form that every fused kernel reads.

    That has four dimensions, since Inductor keeps the strides of no other, and the dtype of the query.

    Where a query sees no key, the plain kernel gives zeros for False and for -inf. For very low numbers it
    gives the mean of the values of the keys with the highest. cuDNN does the same only in this form.
    """
    mask = mask[(*[None] * (4 - like.dim()), *_without_repeats(like)[:-1], slice(None))]
    if like.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    mask = mask.to(dtype)
    if like.dtype != torch.bool and torch.finfo(dtype).min < _ABSORBS:
        # By their bits, since Inductor rounds the stored maximum, but not a mask that it computes again.
        is_equal = mask.view(torch.int16) == mask.amax(-1, keepdim=True).view(torch.int16)
        highest = is_equal & ~mask.isneginf()
        mask = torch.where(mask <= _ABSORBS, torch.where(highest, _LOWEST, -math.inf).to(dtype), mask)
    return mask.clone(memory_format=torch.contiguous_format)


def _without_repeats(tensor: torch.Tensor) -> tuple[slice, ...]:
    """It compares no symbolic stride, since a region is traced without the symbols of the graph around it."""
    return tuple(slice(1 if isinstance(step, int) and step == 0 else None) for step in tensor.stride())


def fill(mask: torch.Tensor, dropped: bool, causal: bool) -> None:
    """Prepares the random mask of a benchmark.

    A mask that the change drops gets the values of the real one: `causal`, or hiding nothing.
    """
    own = _without_repeats(mask)
    if dropped:
        seen = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device)
        seen = seen.tril() if causal else seen
        values = seen if mask.dtype == torch.bool else torch.where(seen, 0.0, -math.inf)
        mask[own] = values.expand(mask.shape)[own]
    elif mask.dtype == torch.bool:
        mask[own][..., 0].fill_(True)  # no query is left without a key
