"""Every difference between the supported versions of torch and Triton."""

from typing import Any

import sympy
from torch._inductor.virtualized import V
from triton.experimental.gluon import language as gl

# Renamed after Triton 3.6.
GLUON_BARRIER = "gl.thread_barrier()" if hasattr(gl, "thread_barrier") else "gl.barrier()"


def hint(size: Any) -> int:
    """The value that a possibly symbolic size had in the call being compiled."""
    sizevars = V.graph.sizevars
    return int(sizevars.optimization_hint(sizevars.remove_precomputed_replacements(sympy.sympify(size))))


def spans_streams_or_pools(scheduler: Any) -> bool:
    """Schedulers after 2.11 tie nodes to user streams and memory pools, and must not fuse across them."""
    return getattr(scheduler, "_multi_stream_nodes", False) or getattr(scheduler, "_mempool_nodes", False)
