"""What happens when our own code fails: the op is left to stock, and the report says why."""

import logging

from . import _target

log = logging.getLogger(__name__)


def excuse(error: Exception, step: str) -> str:
    """The reason to record. Under `force` there is no falling back, so this raises the error."""
    if _target.forced():
        raise error
    log.info("%s failed", step, exc_info=error)
    return f"{step} failed: {describe(error)}"


def describe(error: Exception) -> str:
    """Compilers quote the source first, and say what is wrong with it last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
    return f"{type(error).__name__}: {lines[-1][:300] if lines else ''}"
