"""Runs the code that needs a GPU, on CPU tensors, with only the driver's calls stubbed.

Kernels are really built, in Inductor's workers, and really pass through the launchers. The stubs check each
launch against the binary's parameters and record it, but compute nothing. A process that runs Triton's
interpreter cannot do this.
"""

import contextlib
import dataclasses
import functools
import re
import types
import warnings
from pathlib import Path
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import async_compile
from torch._inductor import config as inductor_config
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime import compile_tasks, triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.runtime import _allocation

from inductor_ext import _compat
from inductor_ext.autotune import region_benchmark
from inductor_ext.autotune.benchmark import generate, inputs, verify
from inductor_ext.problem.device import MODELS
from inductor_ext.templates import launch
from inductor_ext.testing import _code, _fake_gpu

_TYPES = {"i32": "i", "i64": "l", "fp32": "f"}


@dataclasses.dataclass(frozen=True)
class Binary:
    name: str
    cubin: bytes
    ptx: str
    shared: int

    @property
    def parameters(self):
        return re.search(r"\.entry .*?\)\s*\n", self.ptx, re.S)[0].count(".param ")


@dataclasses.dataclass(frozen=True)
class Launch:
    binary: Binary
    launcher: str
    grid: tuple
    warps: int
    types: str
    """A letter for each argument: O for a pointer, i and l for integers of 32 and 64 bits, f for a float."""
    arguments: tuple

    @property
    def ours(self):
        return self.binary.name.startswith("triton_tem")

    @property
    def scratch(self):
        """Triton's last two parameters are the global scratch and the profiler's."""
        return self.arguments[-2]


class Driver:
    def __init__(self):
        self.launches, self._functions, self.gpu = [], [None], MODELS["sm_90"]
        self.spills = 0  # of each kernel that is loaded

    def __reduce__(self):
        """A launcher that goes into the cache takes its driver along."""
        return "DRIVER"

    def _load(self, binary):
        assert binary.shared <= self.gpu.shared_per_program, binary.name
        self._functions.append(binary)
        return len(self._functions) - 1

    def _launch(self, function, *fields):
        made = Launch(self._functions[function], *fields)
        assert len(made.types) == len(made.arguments) == made.binary.parameters, made.binary.name
        assert all(side > 0 for side in made.grid), made.grid
        self.launches.append(made)

    # Inductor's static launcher.

    def _load_kernel(self, path, name, shared, device):
        path = Path(path)
        function = self._load(Binary(name, path.read_bytes(), path.with_suffix(".ptx").read_text(), shared))
        return (*[function] * (1 if _compat.TORCH < (2, 13) else 2), 32, self.spills)

    def _launch_kernel(self, function, x, y, z, warps, shared, kinds, arguments, stream, *pdl):
        self._launch(function, "static", (x, y, z), warps, kinds, tuple(arguments))

    def _unload_kernel(self, module):
        pass

    def fast_launcher(self, function, warps, shared, kinds, scratches, *pdl):
        def run(x, y, z, stream, *arguments):
            every = (*arguments, *[None] * scratches)
            self._launch(function, "fast", (x, y, z), warps, kinds + "O" * scratches, every)

        return run

    # Triton's own launcher.

    def triton_launcher(self, source, metadata):
        kinds = ["O" if kind[0] == "*" else _TYPES.get(kind) for kind in source.signature.values()]

        def run(x, y, z, stream, function, packed, launch_metadata, enter, leave, *arguments):
            size = x * y * z * metadata.global_scratch_size
            scratch = _allocation._allocator.get()(size, 128, stream) if size else None
            passed = [argument for argument, kind in zip(arguments, kinds, strict=True) if kind]
            types = "".join(filter(None, kinds)) + "OO"
            self._launch(function, "triton", (x, y, z), metadata.num_warps, types, (*passed, scratch, None))

        return run

    def init_handles(self, kernel):
        if kernel.module is None:
            binary = Binary(kernel.name, kernel.asm["cubin"], kernel.asm["ptx"], kernel.metadata.shared)
            kernel.module = kernel.function = self._load(binary)
            kernel.n_regs, kernel.n_spills, kernel.n_max_threads = 32, self.spills, 1024
            kernel._run = self.triton_launcher(kernel.src, kernel.metadata)


DRIVER = Driver()


class _Event:
    def __init__(self, **_):
        pass

    record = synchronize = lambda *_: None

    def elapsed_time(self, other):
        return 0.1


def _on_the_cpu(length, dtype, device, rises_to=None):
    return inputs.Block(length, dtype, "cpu", rises_to)


def _compile_in_a_worker(arch, *args, **kwargs):
    with (
        _fake_gpu.fake_gpu(arch),
        mock.patch.object(triton_helpers, "set_driver_to_gpu", lambda *_, **__: None),
    ):
        return compile_tasks._worker_compile_triton(*args, **kwargs)


@contextlib.contextmanager
def stubbed(arch="sm_90"):
    """Gives the driver."""
    driver, empty = DRIVER, torch._C._dynamo.guards._empty_strided_cpu
    driver.gpu = MODELS[arch]
    utils = types.SimpleNamespace(
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": driver.gpu.shared_per_program},
    )
    with contextlib.ExitStack() as stack:
        for patch in (
            _fake_gpu.fake_gpu(arch),
            mock.patch.object(_fake_gpu._Driver, "utils", utils, create=True),
            mock.patch.multiple(
                torch._C,
                _StaticCudaLauncher=driver,
                _FastCudaLauncher=driver.fast_launcher,
                _cuda_getCurrentRawStream=lambda index: 0,
                create=True,
            ),
            mock.patch.object(
                triton.compiler.CompiledKernel, "_init_handles", lambda k: driver.init_handles(k)
            ),
            mock.patch.object(triton_helpers, "set_driver_to_gpu", lambda *_, **__: None),
            mock.patch.object(
                async_compile, "_worker_compile_triton", functools.partial(_compile_in_a_worker, arch)
            ),
            mock.patch.multiple(
                torch.cuda,
                Event=_Event,
                _sleep=lambda cycles: None,
                current_stream=lambda *_: types.SimpleNamespace(cuda_stream=0),
                synchronize=lambda *_: None,
                set_device=lambda device: None,
            ),
            mock.patch.multiple(
                CudaInterface,
                exchange_device=staticmethod(lambda index: 0),
                maybe_exchange_device=staticmethod(lambda index: 0),
                current_device=staticmethod(lambda: 0),
                synchronize=staticmethod(lambda *_: None),
            ),
            mock.patch.object(torch.backends.cudnn, "version", lambda: 91000),
            mock.patch.object(CachingAutotuner, "bench", lambda *_, **__: 1.0),
            mock.patch.object(torch._C._dynamo.guards, "_empty_strided_cuda", empty),
            mock.patch.object(launch, "_allocate", empty),
            mock.patch.object(triton, "set_allocator", _set_cpu_allocator),
            mock.patch.object(generate, "Block", _on_the_cpu),
            mock.patch.object(region_benchmark, "Block", _on_the_cpu),
            mock.patch.object(
                region_benchmark.RegionTuner, "verify", _silent(region_benchmark.RegionTuner.verify)
            ),
            *(
                mock.patch.object(verify.Check, name, _passing(getattr(verify.Check, name)))
                for name in ("_agrees_on_exact_sums", "_is_accurate")
            ),
            inductor_config.patch({"shape_padding": False, "joint_graph_constant_folding": False}),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            stack.enter_context(patch)
        yield driver


def _passing(check):
    """Nothing is computed, so a comparison would fail."""
    return lambda *args: check(*args) or True


def _silent(verify):
    def run(*args):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            verify(*args)

    return run


def _set_cpu_allocator(allocate):
    _allocation._allocator.set(lambda size, *_: torch.empty(size, dtype=torch.uint8))


class _Compiled(BaseException):
    """Carries the graph out past Dynamo."""


def compile_for_the_gpu(fn, *args, **options):
    """A function of no arguments, which runs the compiled graph on these CPU tensors."""

    def stop(graph, inputs):
        raise _Compiled(graph, inputs)

    torch._dynamo.reset()
    twins = list(map(_code._Twins(), args))
    by_memory = {twin.untyped_storage()._cdata: arg for twin, arg in zip(twins, args, strict=True)}
    with mock.patch.object(CompiledFxGraph, "__call__", stop), torch.no_grad():
        try:
            torch.compile(fn, fullgraph=True, dynamic=False, options=options or None)(*twins)
        except _Compiled as compiled:
            graph, inputs = compiled.args
    inputs = [by_memory[twin.untyped_storage()._cdata] for twin in inputs]
    return lambda: graph(list(inputs))
