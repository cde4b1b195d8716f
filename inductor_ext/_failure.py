"""What happens when our own code fails: the op is left to stock, with a warning, and the report says why."""

import contextlib
import logging
import traceback
import warnings
from collections.abc import Iterator

log = logging.getLogger(__name__)

_warned: set[object] = set()


class Unsupported(Exception):
    """Raised, with the reason, where a precondition does not hold. It is no failure, and gives no warning."""


def fallback_reason(error: Exception, step: str) -> str:
    """Warns that `step` failed, and returns the reason for the report. Under `force` it raises the error."""
    from . import _target  # this module also serves where torch's internals cannot be imported

    if _target.forced():
        raise error
    return warn(error, step)


@contextlib.contextmanager
def falling_back(step: str) -> Iterator[None]:
    """Turns an error in the block into a warning. Use it round steps that the compile can do without."""
    try:
        yield
    except Exception as error:
        fallback_reason(error, step)


def warn(error: Exception, step: str) -> str:
    """Warns once for each type of error and line that raised it. Returns the reason for the report."""
    log.info("%s failed", step, exc_info=error)
    reason, inner = f"{step} failed: {describe(error)}", _innermost(error)
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(inner.__traceback__)]
    # A compile worker's errors all come from one line, so there the text tells them apart.
    cause = step, type(inner), tuple(lines[-1:]), hasattr(inner, "details") and describe(inner)
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(
            f"inductor_ext: {reason}. The compile goes on without that optimisation, so it may run slower. "
            "TORCH_LOGS=+inductor_ext shows the traceback.",
            stacklevel=1,
        )
    return reason


def describe(error: BaseException) -> str:
    """The error's type and its last line. Compilers quote the source first, and say what is wrong last."""
    inner = _innermost(error)
    lines = [line.strip() for line in str(inner).splitlines() if line.strip(" ^")]
    return f"{type(inner).__name__}: {lines[-1][:300] if lines else ''}"


def _innermost(error: BaseException) -> BaseException:
    """The original error, which Dynamo and Inductor wrap in their own."""
    lowering = type(error).__name__ == "LoweringException" and error.__context__
    inner = getattr(error, "inner_exception", None) or lowering
    return _innermost(inner) if isinstance(inner, BaseException) else error
