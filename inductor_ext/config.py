"""Every setting. They are process-wide, and are read when a graph is compiled."""

import contextlib as _contextlib
import math as _math
import os as _os
import sys as _sys
import types as _types
import typing as _t
import warnings as _warnings

from ._optimisations import NAMES as _NAMES
from ._optimisations import REMOVED as _REMOVED

__all__ = ["budget", "disable", "effort", "mode", "patch"]

_PUBLIC = ("mode", "effort", "disable", "budget")
_VALID = {"mode": ("auto", "off", "force"), "effort": ("none", "quick", "full")}


def _checked(name: str, value: _t.Any, source: str) -> _t.Any:
    """The value in the form in which it is kept. `source` names the setting in an error."""
    if name in _VALID and value not in _VALID[name]:
        raise ValueError(f"{source} must be one of {', '.join(map(repr, _VALID[name]))}, not {value!r}")
    if name == "budget":
        return _seconds(value, source)
    return _optimisations(value, source) if name == "disable" else value


def _seconds(value: _t.Any, source: str) -> float | None:
    if value is None or (isinstance(value, str) and not value):
        return None
    try:
        seconds = _math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = _math.nan
    if not seconds >= 0:
        raise ValueError(f"{source} must be a number of seconds from 0 to inf, not {value!r}")
    return seconds


def _optimisations(value: _t.Any, source: str) -> tuple[str, ...]:
    if not isinstance(value, _t.Iterable):
        raise ValueError(f"{source} must be names of optimisations, in a string or a list, not {value!r}")
    names = value.replace(",", " ").split() if isinstance(value, str) else list(value)
    if unknown := [name for name in names if name not in (*_NAMES, *_REMOVED)]:
        raise ValueError(f"{source}: no optimisation is named {unknown[0]!r}; there are {', '.join(_NAMES)}")
    return tuple(sorted(set(names)))


def _from_environment(name: str, default: str) -> _t.Any:
    variable = f"INDUCTOR_EXT_{name.upper()}"
    return _checked(name, _os.environ.get(variable, "").strip().lower() or default, variable)


def _warn_of_unknown_variables() -> None:
    known = [f"INDUCTOR_EXT_{name.upper()}" for name in _PUBLIC]
    for variable in _os.environ:
        if variable.upper().startswith("INDUCTOR_EXT_") and variable not in known:
            _warnings.warn(f"{variable} is not a setting; there are {', '.join(known)}", stacklevel=1)


_warn_of_unknown_variables()

#: "auto": ours where it is faster. "off": stock code. "force": ours wherever a template accepts the problem.
mode: str = _from_environment("mode", "auto")

#: "none": choose by the cost model alone. "quick": time its best few. "full": time every candidate.
effort: str = _from_environment("effort", "quick")

#: The optimisations that are switched off. Takes a list of names, or a string of them with commas between.
disable: _t.Iterable[str] = _from_environment("disable", "")

#: The seconds that timing may add to the compile of each graph. None: by the graph's size and the effort.
budget: float | None = _from_environment("budget", "")

# Private, for tests and tuning: a regular expression that a candidate's name must match.
_only: str = ""

_SETTINGS = (*_PUBLIC, "_only")


def _require_setting(name: str) -> None:
    if name not in _SETTINGS:
        raise AttributeError(f"inductor_ext.config has no setting {name!r}; it has {', '.join(_PUBLIC)}")


@_contextlib.contextmanager
def patch(
    settings: str | _t.Mapping[str, _t.Any] | None = None, value: _t.Any = None, /, **more: _t.Any
) -> _t.Iterator[None]:
    """Changes settings inside a `with` block or a decorated function.

    The forms are Inductor's: `patch(mode="off")`, `patch("mode", "off")` and `patch({"mode": "off"})`.
    """
    changes = {**({settings: value} if isinstance(settings, str) else settings or {}), **more}
    module = _sys.modules[__name__]
    with _contextlib.ExitStack() as undo:
        for name, new in changes.items():
            _require_setting(name)
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, new)
        yield


class _Settings(_types.ModuleType):
    def __setattr__(self, name: str, value: _t.Any) -> None:
        if not name.startswith("__"):
            _require_setting(name)
        super().__setattr__(name, _checked(name, value, f"inductor_ext.config.{name}"))


_sys.modules[__name__].__class__ = _Settings
