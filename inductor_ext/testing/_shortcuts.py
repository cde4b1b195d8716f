"""Spares Triton's interpreter work that changes no result, which is over half of its time."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from triton.runtime import interpreter

_launch, _patch_lang, _np_dtype = (
    interpreter.GridExecutor.__call__,
    interpreter._patch_lang,
    interpreter._get_np_dtype,
)
_NP_DTYPES: dict[str, np.dtype] = {}


@contextlib.contextmanager
def shortened() -> Iterator[None]:
    builder = interpreter.interpreter_builder
    # Every integer sum and product is tested for overflow, but the verdict is read only when debugging.
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    with (
        mock.patch.object(builder, "options", options),
        mock.patch.object(interpreter.GridExecutor, "__call__", _launch_and_patch_once),
        mock.patch.object(interpreter, "_get_np_dtype", _remembered_np_dtype),
    ):
        yield


def _launch_and_patch_once(*args: Any, **kwargs: Any) -> Any:
    """Patches Triton's language once for each launch. The interpreter would do so at each nested call."""
    with mock.patch.object(interpreter, "_patch_lang", functools.cache(_patch_lang)):
        return _launch(*args, **kwargs)


def _remembered_np_dtype(dtype: Any) -> np.dtype:
    if (name := dtype.scalar.name) not in _NP_DTYPES:
        _NP_DTYPES[name] = _np_dtype(dtype)
    return _NP_DTYPES[name]
