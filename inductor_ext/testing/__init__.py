"""Look at our kernels, and run them, on a machine with no GPU."""

from ._code import generated_code
from ._interpreter import interpreter

__all__ = ["generated_code", "interpreter"]
