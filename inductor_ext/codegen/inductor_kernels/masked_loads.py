"""Keeps the mask of a load whose value the same kernel has just computed.

`F.pad(y[:-5], ...)` is a masked load of `y`, and Inductor leaves it to `tl.load` to supply the padding. If
`y` is computed in the same kernel there is no `tl.load`, and torch before 2.14 pads with `y`'s own
values. Our rules store values that stock would compute again, so they reach that fault where stock does not.
"""

from typing import Any

from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.virtualized import V

from inductor_ext import _target


def with_the_fill_value(handler: Any, value: Any) -> Any:
    """`value`, as a load under the kernel's current mask would give it."""
    mask, fill = V.kernel._load_mask, V.kernel._load_other
    if not mask or fill is None:  # without a fill value, the caller applies the mask itself
        return value
    return handler.where(mask, value, handler.constant(fill, value.dtype))


def corrected(handler: Any, name: str, value: Any) -> Any:
    """Takes what Inductor returned for a load of the buffer `name`."""
    kernel = V.kernel
    from_registers = isinstance(kernel, TritonKernel) and value is kernel.cse.store_cache.get(name)
    if from_registers and _target.serves(V.graph.get_current_device_or_throw()):
        return with_the_fill_value(handler, value)
    return value
