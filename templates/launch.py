"""How our kernels are built and launched. Kernel text imports this module, so compile workers get it too."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel
from triton.experimental.gluon._runtime import GluonASTSource, GluonJITFunction

from inductor_ext import _compat, _patches

from . import _ptx

_MOST_PER_SM = 4  # programs of a kernel with scratch, which are all persistent
_allocate = torch._C._dynamo.guards._empty_strided_cuda


def template(
    num_stages: int, num_warps: int, triton_meta: dict[str, Any], inductor_meta: dict[str, Any], **_: Any
) -> Any:
    """The decorator of our kernels, in place of `triton_heuristics.template`."""
    return triton_heuristics.cached_autotune(
        None,
        [triton.Config({}, num_stages=num_stages, num_warps=num_warps)],
        triton_meta=triton_meta,
        inductor_meta=inductor_meta,
        heuristic_type=HeuristicType.TEMPLATE,
        caching_autotuner_cls=_Autotuner,
        debug_autotuner_cls=_ProfilingAutotuner,
    )


class _KernelWithScratch(StaticallyLaunchedCudaKernel):
    """Passes the global scratch memory in which a kernel builds its TMA descriptors."""

    scratch_per_program: int

    def run(self, grid_x: int, grid_y: int, grid_z: int, stream: int, *args: Any) -> None:
        scratch = _scratch(grid_x * grid_y * grid_z * self.scratch_per_program)
        super().run(grid_x, grid_y, grid_z, stream, *args, scratch)


def _scratch(size: int, *alignment_and_stream: Any) -> torch.Tensor:
    return _allocate((size,), (1,), torch.uint8)


class _Autotuner(triton_heuristics.CachingAutotuner):
    """Builds a kernel with the repairs of `_ptx`, and gives it scratch memory on any thread."""

    def _create_compile_options(self, cfg: triton.Config, compile_meta: dict[str, Any]) -> dict[str, Any]:
        limit = {"maxnreg": compile_meta["maxnreg"]} if "maxnreg" in compile_meta else {}
        return super()._create_compile_options(cfg, compile_meta) | limit

    def _precompile_config(self, cfg: triton.Config) -> Any:
        """Keeps kernels that need scratch on Inductor's static launcher, at a third of the host time."""
        with _ptx.repairing():
            result = super()._precompile_config(cfg)
        static = triton_heuristics.StaticTritonCompileResult
        if isinstance(result, static):
            # From torch 2.15 it takes scratch, but from an allocator that is set on the first thread only.
            kernel, scratch = result.kernel, getattr(result.kernel, "global_scratch_size", 0)
        elif scratch := result.kernel.metadata.global_scratch_size:
            # Until then it refuses scratch, although to the binary that is just one more argument.
            binary = copy.copy(result.kernel)
            binary.metadata = binary.metadata._replace(global_scratch_size=0)
            kernel = static.can_statically_launch(
                binary, self.inductor_meta, self.triton_meta, self.heuristic_type
            )
        if not scratch or kernel is None:
            return result
        kernel.__class__ = _KernelWithScratch
        kernel.scratch_per_program = scratch
        kernel.has_global_scratch = False
        kernel.arg_tys += "O"
        return static(kernel, cfg, result.compile_meta, self.inductor_meta)

    def _build_fast_launcher(self, launcher: Any) -> Any:
        """Keeps scratch memory working in the launcher that torch 2.13 and later use after the first call."""
        if isinstance(getattr(launcher.__globals__["runner"], "__self__", None), _KernelWithScratch):
            return None  # the fast launcher would go round the scratch
        (built,) = self.compile_results
        if (
            isinstance(built, triton_heuristics.StaticTritonCompileResult)
            or not built.kernel.metadata.global_scratch_size
        ):
            return super()._build_fast_launcher(launcher)

        def with_allocator(*args: Any, stream: int) -> Any:
            triton.set_allocator(_scratch)  # each thread has its own
            return launcher(*args, stream=stream)

        return with_allocator

    def save_gpu_kernel(self, stream: Any, launcher: Any) -> None:
        """Tells the C++ wrapper how to launch the kernel."""
        scratch = launcher.global_scratch
        if scratch and not _compat.cpp_wrapper_scales_scratch():
            scratch *= _MOST_PER_SM * self.device_props.multi_processor_count
        with _patches.LAUNCHER_SCRATCH.during(scratch, launcher):
            super().save_gpu_kernel(stream, launcher)


class _ProfilingAutotuner(_Autotuner, triton_heuristics.DebugAutotuner):
    """The autotuner that Inductor takes under TORCHINDUCTOR_PROFILE=1."""


def _source(stock: Any, fn: Any, *args: Any) -> Any:
    return _ptx.keyed((GluonASTSource if isinstance(fn, GluonJITFunction) else stock)(fn, *args))


def _full(stock: Any, semantic: Any, shape: Sequence[int], value: Any, dtype: Any, *layout: Any) -> Any:
    """Gluon's `full`, which gives a scalar if no layout is passed. A scalar serves any layout."""
    return stock(semantic, shape, value, dtype, *layout) if layout else semantic.make_scalar(value, dtype)


def _hash_callee(stock: Any, finder: Any, callee: Any) -> None:
    """Hashes the callee first, as later releases do. Until then Triton does not know its constants."""
    hash(callee)
    stock(finder, callee)


_patches.CALLEE_HASH.wrap(_hash_callee)
_patches.SOURCE.wrap(_source)
_patches.GLUON_FULL.wrap(_full)
