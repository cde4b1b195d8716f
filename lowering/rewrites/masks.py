"""Forms of an attention mask that mean the same and cost less."""

import logging
import math
import operator

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node, Proxy

from . import constants
from .traced import example

log = logging.getLogger(__name__)

_HIDDEN = -1e30  # added to any score, it leaves a weight of 0
_LOWEST = -(2.0**40)  # still that, and the fused kernels can scale it exactly


def simplest(mask: Node, queries: int, keys: int) -> Node | bool:
    """True for a constant mask that is causal, and False for one that hides nothing.

    Otherwise a mask: where a padding mask was only spread over the queries, the one that it was made from.
    """
    if (values := _constant(mask)) is None:
        source = _before_spreading(mask)
        narrower = example(source).dim() == 4 and example(source).shape[2:] == (1, keys) != (queries, keys)
        return source if narrower and not rules_out_fused_kernels(example(source)) else mask
    with unset_fake_temporarily():
        seen, hidden = (
            (values, ~values) if values.dtype == torch.bool else (values == 0, values.float() <= _HIDDEN)
        )
        if seen.all():
            return False
        past = torch.ones(queries, keys, dtype=torch.bool, device="cpu").tril_()
        return True if queries == keys and seen.where(past, hidden).all() else mask


def _constant(node: Node) -> torch.Tensor | None:
    try:
        values = constants.value(node)
    except Exception as reason:  # a refusal, or code that runs only on a GPU
        log.debug("%s is not taken for a constant: %s", node, reason)
        return None
    with unset_fake_temporarily():
        return values[_without_repeats(values)]


def _before_spreading(mask: Node) -> Node:
    """Past `expand`, and past an `&` with a constant that is true everywhere."""
    operands = [operand for operand in mask.args if isinstance(example(operand), torch.Tensor)]
    if any(constants.may_be_updated(example(node)) for node in (mask, *operands)):
        return mask
    if mask.op == "call_method" and mask.target == "expand":
        return _before_spreading(operands[0])
    if mask.target is operator.and_ and [example(operand).dtype for operand in operands] == [torch.bool] * 2:
        for first, second in (operands, operands[::-1]):
            with unset_fake_temporarily():
                if (values := _constant(first)) is not None and values.all():
                    return _before_spreading(second)
    return mask


def rules_out_fused_kernels(mask: torch.Tensor) -> bool:
    return mask.dim() > 1 and str(mask.stride(-1)) != "1"


def for_fused_kernels(node: Node, dtype: torch.dtype) -> Node:
    """A copy that is contiguous along the keys.

    Where a query sees no key, the plain kernel gives zeros for False and for -inf, and the mean of the values
    for the least number. cuDNN does the same only in this form.
    """
    value = example(node)
    mask = Proxy(node)[(*_without_repeats(value)[:-1], slice(None))]
    if value.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(dtype)
    elif torch.finfo(value.dtype).min < _LOWEST:
        mask = torch.where(mask.isneginf(), mask, mask.clamp_min(_LOWEST))
    return mask.clone(memory_format=torch.contiguous_format).node


def _without_repeats(tensor: torch.Tensor) -> tuple[slice, ...]:
    return tuple(slice(1 if str(step) == "0" else None) for step in tensor.stride())
