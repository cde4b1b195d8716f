"""Every difference between the supported versions of torch and Triton."""

from collections.abc import Callable
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from . import _version

TORCH = _version.release(torch.__version__)

#: Whether eager computes a 16-bit `linspace` in float32.
LINSPACE_WIDENS = TORCH >= (2, 15)

#: Whether stock keeps a norm's row in registers although it has padded the statistics.
KEEPS_PADDED_NORMS_IN_REGISTERS = TORCH >= (2, 14)

#: Whether stock is known to gather a short cat in one kernel although other cats share its inputs.
#: By 2.16 it stores such an input into all of them at once.
GATHERS_SHARED_INPUTS = TORCH < (2, 12)

#: For each name of the newest Gluon that this one lacks, the name that it has.
GLUON_NAMES = {
    new: old
    for new, old, exists in (
        ("gl.barrier(", "gl.thread_barrier(", hasattr(gl, "barrier")),
        (".async_load(", ".async_copy_global_to_shared(", hasattr(tma, "async_load")),
        (".async_store(", ".async_copy_shared_to_global(", hasattr(tma, "async_store")),
        (".reinterpret(", "._reinterpret(", hasattr(gl.shared_memory_descriptor, "reinterpret")),
    )
    if not exists
}


def with_this_gluons_names(source: str) -> str:
    """Replaces the names of the newest Gluon, which the templates use, by those of the installed one."""
    for new, old in GLUON_NAMES.items():
        source = source.replace(new, old)
    return source


def spans_streams_or_pools(scheduler: Any) -> bool:
    """Whether the graph uses several streams or memory pools, across which nothing may be fused.

    Only schedulers after torch 2.11 know of them.
    """
    return getattr(scheduler, "_multi_stream_nodes", False) or getattr(scheduler, "_mempool_nodes", False)


def load_options(wrapper_codegen: Any) -> dict[str, Any]:
    """The arguments with which `PyCodeCache.load_by_key_path` takes a wrapper's kernels from the workers.

    In torch 2.16 a wrapper defines its kernels as plain functions. Without their sources, loading it builds
    them all again, on threads of this process. That is slow, and unsafe before Python 3.11.8, where
    `ast.parse` can fail if two threads call it.
    """
    sources = getattr(wrapper_codegen, "kernel_sources", None)
    return {"kernel_sources": sources} if sources else {}


def one_call_for_both_gradients(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a lowering of `convolution_backward` that makes one library call, in every release.

    Later releases first copy the operands into the weight's stride order. A depthwise weight has no clear
    order, so they end up with their channels between the rows and the columns.
    """
    # Compile workers import this module, and these would bring all of Inductor's lowerings into each.
    from torch._inductor import ir
    from torch._inductor.kernel import conv
    from torch._inductor.virtualized import V

    if not (fallback := getattr(conv, "aten_convolution_backward_fallback", None)):
        return stock

    def lower(*args: Any) -> Any:
        operands = args[:3]
        if V.graph.layout_opt and len(args[0].get_size()) == 4:
            operands = tuple(map(ir.ExternKernel.require_channels_last, operands))
        return fallback(*operands, *args[3:])

    return lower


def cpp_wrapper_scales_scratch() -> bool:
    """Whether the C++ wrapper multiplies a program's scratch memory by the number of programs.

    2.11 never does. 2.12 does under AOTInductor, but not for kernels that it builds at their first launch.
    """
    from torch._inductor.virtualized import V

    return TORCH > (2, 12) or (TORCH == (2, 12) and V.aot_compilation is True)


def stock_shares_casts() -> bool:
    """Whether it merges equal casts in inference, as it does by 2.16."""
    from torch._inductor.fx_passes import post_grad  # a compile worker must not pay for this import

    return hasattr(post_grad, "reuse_dtype_conversions")
