"""Look at our kernels, and run them, on a machine with no GPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from inductor_ext import _startup

__all__ = ["generated_code", "interpreter"]


def generated_code(fn: Callable[..., Any], *args: Any, arch: str = "sm_90", dynamic: bool = False) -> str:
    """The code that `torch.compile(fn)` would emit for tensors like `args` on a GPU of architecture `arch`.

    `fn` is a function or a module that compiles to one graph. Only the sizes, strides and dtypes of `args`
    matter, so they may be on any device, "meta" included. Kernels are chosen by the cost model.
    Sizes are static unless `dynamic` is set, or `torch._dynamo.mark_dynamic` has marked them.
    """
    _require_support()
    from ._code import generate

    return generate(fn, args, arch, dynamic)


@contextlib.contextmanager
def interpreter() -> Iterator[None]:
    """Inside this block, `torch.compile` runs our plain Triton strategies on CPU tensors.

    Call the compiled function inside the block too. Needs NumPy, and TRITON_INTERPRET=1 in the environment
    before Triton is imported.
    """
    _require_support()
    from ._interpreter import interpreting

    with interpreting():
        yield


def _require_support() -> None:
    if _startup.why_off:
        raise RuntimeError(_startup.why_off)
