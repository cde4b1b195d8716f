"""Scalar arguments, converted as ATen's kernels convert them."""

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily


def as_element(value: object, dtype: torch.dtype) -> float | None:
    """`value` as an element of `dtype`, or None if it is no real constant or ATen would reject it."""
    if not isinstance(value, int | float):
        return None
    with unset_fake_temporarily():
        try:
            # Two elements, because filling one takes a short cut that skips the overflow check.
            return torch.full((2,), value, dtype=dtype, device="cpu")[0].item()
        except RuntimeError:
            return None
