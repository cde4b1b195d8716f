"""Import this package, and `torch.compile` races our fused kernels against cuBLAS and cuDNN."""

from . import _version

_version.check_torch()

from torch._inductor.compile_worker.utils import in_toplevel_process  # noqa: E402

from . import config, testing  # noqa: E402
from .report import report  # noqa: E402

__all__ = ["config", "report", "testing"]

# Inductor's compile workers import us through the kernel text. They lower nothing.
if in_toplevel_process():
    from . import _register

    _register.register()
