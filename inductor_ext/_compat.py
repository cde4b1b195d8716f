"""Every difference between the supported versions of torch and Triton."""

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.common import TritonScratchWorkspace
from torch._inductor.codegen.cuda.device_op_overrides import CUDADeviceOpOverrides
from triton.experimental.gluon import language as gl

# Renamed after Triton 3.6.
GLUON_BARRIER = "gl.thread_barrier()" if hasattr(gl, "thread_barrier") else "gl.barrier()"


def spans_streams_or_pools(scheduler: Any) -> bool:
    """Schedulers after 2.11 tie nodes to user streams and memory pools, and must not fuse across them."""
    return getattr(scheduler, "_multi_stream_nodes", False) or getattr(scheduler, "_mempool_nodes", False)


def one_call_for_both_gradients(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Later lowerings of `convolution_backward` first copy its operands into the weight's stride order.

    A depthwise weight has no clear one, and they end up with their channels between the rows and the columns.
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
    """In 2.11 the C++ wrapper allocates one program's scratch memory for the whole grid."""
    lines, _ = CUDADeviceOpOverrides().cpp_scratch(0, TritonScratchWorkspace(1, str))
    return "grid_0" in "".join(lines)
