"""Import this package, and `torch.compile` autotunes our fused kernels against cuBLAS and cuDNN."""

from . import _startup, config, testing
from .report import report

__all__ = ["config", "report", "testing"]

_startup.start()
