"""Warns of a kernel that gave a wrong result, with a script that shows it again."""

import contextlib
import dataclasses
import pprint
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import sympy

from inductor_ext import _version
from inductor_ext._sizes import hint

from .request import Kernel
from .verify import Check

_SCRIPT = """\
# Runs inductor_ext's {ours} against {stock} on random inputs.
# {problem}
# {versions}
import sys

import torch

from inductor_ext.autotune.benchmark.inputs import Block, View
from inductor_ext.autotune.benchmark.precompile import Built
from inductor_ext.autotune.benchmark.request import BenchmarkRequest, Kernel, LibraryCall
from inductor_ext.autotune.benchmark.verify import Check

{sources}

check = {check}

if __name__ == "__main__":
    sys.exit(0 if check.passes(Built()) else "The results differ.")
"""


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


def warn(problem: str, failed: Sequence[Check]) -> None:
    """Gives one warning for all the `failed` checks, with a script that repeats the first."""
    names, how = ", ".join(check.ours.name for check in failed), "No script to show it could be written."
    with contextlib.suppress(OSError):
        how = f"To repro it, and for a bug report: python {_write(_script(problem, failed[0]))}"
    differs = f"the result differs from that of {failed[0].stock.name}"
    warnings.warn(f"inductor_ext dropped {names} for {problem}: {differs}. {how}", stacklevel=1)


def _write(script: str) -> str:
    with tempfile.NamedTemporaryFile("w", prefix="inductor_ext_repro_", suffix=".py", delete=False) as file:
        file.write(script)
    return file.name


def _script(problem: str, check: Check) -> str:
    sources = dict.fromkeys([*check.ours.sources, *check.stock.sources])
    names = {source: _Name(f"SOURCE_{i}") for i, source in enumerate(sources)}
    return _SCRIPT.format(
        ours=check.ours.name,
        stock=check.stock.name,
        problem=problem,
        versions=", ".join(f"{name} {version}" for name, version in _version.versions().items()),
        sources="\n\n".join(f"{name} = r'''{source}'''" for source, name in names.items()),
        check=pprint.pformat(_literal(check, names), width=110),
    )


def _literal(value: Any, names: Mapping[str, _Name]) -> Any:
    """A copy of `value` that can be printed as code: numbers for its sizes, and `names` for its sources."""
    if isinstance(value, Kernel):
        value = dataclasses.replace(value, source=names[value.source], origin=None)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_literal(vars(value), names))
    if isinstance(value, Mapping):
        return {key: _literal(item, names) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(_literal(item, names) for item in value)
    return hint(value) if isinstance(value, sympy.Expr) else value
