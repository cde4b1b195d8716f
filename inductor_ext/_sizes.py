"""The values that symbolic sizes are assumed to have, for estimates and for benchmarks."""

import contextlib
import contextvars
from collections.abc import Mapping
from typing import Any

import sympy
from torch._inductor.virtualized import V

from ._context import setting

Values = Mapping[sympy.Symbol, int]

_assumed: contextvars.ContextVar[Values | None] = contextvars.ContextVar("assumed", default=None)


def assuming(values: Values) -> contextlib.AbstractContextManager[None]:
    return setting(_assumed, values)


def plain(size: Any) -> sympy.Expr:
    """Rewrites a size in the graph's own symbols, without those that Inductor makes up for kernels."""
    size = sympy.sympify(size)
    if size.is_number:
        return size
    sizevars = V.graph.sizevars
    return sizevars.remove_precomputed_replacements(size).xreplace(sizevars.replacements)


def hint(size: Any) -> int:
    """The value of a size in the call being compiled, or under the values that `assuming` has set."""
    size = plain(size)
    if not size.is_number and (assumed := _assumed.get()):
        size = size.xreplace({symbol: sympy.Integer(value) for symbol, value in assumed.items()})
    return int(size if size.is_number else V.graph.sizevars.optimization_hint(size))
