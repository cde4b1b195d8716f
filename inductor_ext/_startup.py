"""What the import does: it registers us with Inductor, or warns that it cannot and leaves stock's code."""

import functools
import warnings

from . import _clone, _version
from ._failure import describe

#: Why the import has had no effect, with the cure. None if it has.
why_off: str | None = None


@functools.cache
def start() -> None:
    global why_off
    _clone.add_subpackages()
    if cause := _version.why_unsupported() or _register():
        why_off = f"inductor_ext is off, and torch.compile gives stock Inductor's code: {cause}."
        warnings.warn(why_off, stacklevel=1)


def _register() -> str | None:
    """Registers our hooks, or returns why it cannot. A build from source may lack a name that we need."""
    try:
        from torch._inductor.compile_worker.utils import in_toplevel_process

        # Inductor's compile workers import us through the kernel text. They need no hooks.
        if in_toplevel_process():
            from ._register import register

            register()
    except Exception as error:
        return f"it does not fit this build of torch or Triton ({describe(error)}). Use a released torch"
    return None
