"""Amends the PTX of our kernels, where Triton gives no say in it.

From sm_90 on, LLVM packs indices that it knows to be small two to a register, and adds them with
`add.s16x2`. ptxas 12.8 and 12.9 can lose half of an operand of that, so that a convolution reads the wrong
pixels. We take each packed integer instruction apart again.

TMA can round float32 to TF32 as it loads, which tensor cores would truncate. Triton has no such element type
for a descriptor that a kernel builds.
"""

import contextlib
import contextvars
import re
from typing import Any

from inductor_ext import _patches
from inductor_ext._context import setting

_PACKED = re.compile(r"\b(add|sub|min|max)\.([su]16)x2\s+([^,;]+),\s*([^,;]+),\s*([^,;]+);")
_HALF_BY_HALF = (
    r"{ .reg .b16 a<2>, b<2>; .reg .b32 both; "
    r"mov.b32 both, \4; mov.b32 {a0, a1}, both; mov.b32 both, \5; mov.b32 {b0, b1}, both; "
    r"\1.\2 a0, a0, b0; \1.\2 a1, a1, b1; mov.b32 \3, {a0, a1}; }"
)
_ROUNDS = "// TMA rounds to TF32"
_FLOAT32_ELEMENTS = re.compile(r"(tensormap\.replace\.tile\.elemtype[^;]*, )0x7;")
_TF32_ELEMENTS = r"\g<1>0xB;"

_active = contextvars.ContextVar("repairing", default=False)


def repairing() -> contextlib.AbstractContextManager[None]:
    """Turns the repairs on for the kernels that this thread builds in the block."""
    return setting(_active, True)


def keyed(source: Any) -> Any:
    """Keeps Triton's cache from handing out a binary that was built without the repair."""
    if _active.get():
        key = f"{source.hash()}-unpacked"
        source.hash = key.__str__
    return source


def _make_ptx(stock: Any, *args: Any, **kwargs: Any) -> str:
    ptx = stock(*args, **kwargs)
    if _ROUNDS in ptx:
        ptx, found = _FLOAT32_ELEMENTS.subn(_TF32_ELEMENTS, ptx)
        if not found:
            raise RuntimeError("found no float32 descriptor that could round to TF32")
    return _PACKED.sub(_HALF_BY_HALF, ptx) if _active.get() else ptx


_patches.PTX.wrap(_make_ptx)
