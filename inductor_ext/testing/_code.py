"""The code that `torch.compile` would emit on a GPU that is not there."""

import contextlib
import copy
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_map_only

from inductor_ext import _target

from ._fake_gpu import fake_gpu

# Constant folding computes on real tensors, and padding times real matmuls.
_NOTHING_RUNS = {
    "compile_threads": 1,
    "fx_graph_cache": False,
    "shape_padding": False,
    "joint_graph_constant_folding": False,
}


class _Emitted(BaseException):
    """Carries the code out past the compiler's own error handlers."""


@contextlib.contextmanager
def _constants_on_the_cpu() -> Iterator[None]:
    """Tracing and lowering would each give `torch.tensor(values, device="cuda")` real memory there."""
    with (
        mock.patch.object(FakeTensorMode, "avoid_device_init", True),
        mock.patch.object(proxy_tensor, "CONSTANT_NUMEL_LIMIT", 0),
        mock.patch.object(GraphLowering, "constant_name", lambda graph, name, device: name),
    ):
        yield


def generate(fn: Callable[..., Any], args: Any, arch: str, dynamic: bool) -> str:
    def stop(graph: GraphLowering) -> None:
        raise _Emitted(graph.codegen()[0].value)

    def call(*args: Any) -> Any:
        return fn(*args)

    # Dynamo keeps what it learns by code object. A new one leaves the user's compiled functions alone.
    fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    with (
        contextlib.nullcontext() if torch.cuda.is_available() else _constants_on_the_cpu(),
        fake_gpu(arch),
        _target.compiling_for(_target.Target.TEXT),
        inductor_config.patch(_NOTHING_RUNS),
        autograd_config.patch(enable_autograd_cache=False),
        mock.patch.object(GraphLowering, "compile_to_module", stop),
    ):
        twin = _Twins()
        args = tree_map_only(torch.Tensor, twin, args)
        if isinstance(fn, torch.nn.Module):
            fn = copy.deepcopy(fn, {id(tensor): twin(tensor) for tensor in (*fn.parameters(), *fn.buffers())})
        try:
            torch.compile(fresh, backend="inductor", fullgraph=True, dynamic=dynamic)(*args)
        except _Emitted as emitted:
            return str(emitted.args[0])
    raise ValueError("fn computes nothing on tensors, so there is no code")


class _Twins:
    """Makes fake CUDA tensors that are laid out like the given ones."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode()
        self._made: dict[int, torch.Tensor] = {}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._made:
            length = tensor.untyped_storage().nbytes() // tensor.itemsize
            with self._mode:
                memory = torch.empty(length, dtype=tensor.dtype, device="cuda")
                twin = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
                twin.requires_grad_(tensor.requires_grad)
                if isinstance(tensor, torch.nn.Parameter):
                    twin = torch.nn.Parameter(twin, tensor.requires_grad)
            vars(twin).update((name, mark) for name, mark in vars(tensor).items() if "_dynamo_" in name)
            self._made[id(tensor)] = twin
        return self._made[id(tensor)]
