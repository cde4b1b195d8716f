"""Every difference between the supported versions of torch and Triton."""

from typing import Any

from torch._inductor.codegen.common import TritonScratchWorkspace
from torch._inductor.codegen.cuda.device_op_overrides import CUDADeviceOpOverrides
from triton.experimental.gluon import language as gl

# Renamed after Triton 3.6.
GLUON_BARRIER = "gl.thread_barrier()" if hasattr(gl, "thread_barrier") else "gl.barrier()"


def spans_streams_or_pools(scheduler: Any) -> bool:
    """Schedulers after 2.11 tie nodes to user streams and memory pools, and must not fuse across them."""
    return getattr(scheduler, "_multi_stream_nodes", False) or getattr(scheduler, "_mempool_nodes", False)


def cpp_wrapper_scales_scratch() -> bool:
    """In 2.11 the C++ wrapper allocates one program's scratch memory for the whole grid."""
    lines, _ = CUDADeviceOpOverrides().cpp_scratch(0, TritonScratchWorkspace(1, str))
    return "grid_0" in "".join(lines)
