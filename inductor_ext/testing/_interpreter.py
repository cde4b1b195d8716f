"""Runs Inductor's Triton output, our templates included, on CPU tensors."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import triton
from torch._inductor import config as inductor_config
from torch._inductor import graph
from torch._inductor.codegen import common
from torch._inductor.runtime import triton_helpers
from torch._inductor.utils import maybe_get_suppress_shape_guards_ctx, tensor_is_aligned

from inductor_ext import _target

from ._fake_gpu import fake_driver


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    if isinstance(triton.language.zeros, triton.JITFunction) or not triton.knobs.runtime.interpret:
        raise RuntimeError(
            "inductor_ext.testing.interpreter() needs TRITON_INTERPRET=1 set before Python starts"
        )
    from torch._inductor import compile_fx

    from ._repairs import repaired
    from ._shortcuts import shortened

    common.init_backend_registration()
    with (
        fake_driver("sm_90"),
        _target.compiling_for(_target.Target.INTERPRETER),
        inductor_config.patch(cpu_backend="triton", compile_threads=1),
        mock.patch.object(triton_helpers, "set_driver_to_cpu", lambda: None),
        # As on a GPU: inputs that are aligned now are taken to stay so, and are copied when they do not.
        mock.patch.object(graph, "should_assume_input_aligned", tensor_is_aligned),
        mock.patch.object(compile_fx, "get_input_idxs_to_check", _aligned_inputs),
        # Inductor reads the name of what a graph frees last. On a GPU the device guard ends the graph.
        mock.patch.object(common.WorkspaceArg, "name", property(common.WorkspaceArg.get_name), create=True),
        repaired(),
        shortened(),
    ):
        yield


def _aligned_inputs(inputs: Sequence[Any], *_: Any) -> list[int]:
    with maybe_get_suppress_shape_guards_ctx():
        return [i for i, x in enumerate(inputs) if isinstance(x, torch.Tensor) and tensor_is_aligned(x)]
