"""Import this package, and `torch.compile` races our fused kernels against cuBLAS and cuDNN."""

from . import _version

_version.check_torch()

from torch._inductor.compile_worker.utils import in_toplevel_process  # noqa: E402

from . import config  # noqa: E402
from .report import report  # noqa: E402

__all__ = ["config", "report", "testing"]

# Inductor's compile workers import us through the kernel text. They need none of this.
if in_toplevel_process():
    from . import _register, testing

    _register.register()
