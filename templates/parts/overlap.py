"""Programmatic dependent launch: a kernel starts while the one before it still runs.

Launched in the usual way, as by the C++ wrapper, a kernel passes both of these at once.
"""

import triton
import triton.language as tl


@triton.jit
def admit_next() -> None:
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1)


@triton.jit
def await_earlier() -> None:
    """Waits for the earlier kernels. Before that, a kernel may write nothing, nor read what they write."""
    tl.inline_asm_elementwise("griddepcontrol.wait;", "=r", [], tl.int32, False, 1)
