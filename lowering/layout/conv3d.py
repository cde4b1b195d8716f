"""Runs 3-D convolutions with their channels last. Inductor does that only for 2-D ones.

Otherwise cuDNN transposes each operand and each result. Inductor gives the pointwise code between two
convolutions the layout of what it reads, and restores the strides of the graph's results.
"""

import functools
import math
from typing import Any

import torch
from torch._inductor import inductor_prims, ir
from torch._inductor.utils import pad_listlike
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from inductor_ext.autotune import region_tuner
from inductor_ext.autotune.benchmark.standalone import Operand
from inductor_ext.autotune.region import Candidate, Region, close
from inductor_ext.templates.conv import Geometry

from . import _users
from .channels_last import runs_on_tensor_cores

_OP = torch.ops.aten.convolution.default
_LAST = torch.channels_last_3d
_MAX_POOLS = torch.ops.aten.max_pool3d_with_indices.default, inductor_prims._low_memory_max_pool_with_offsets
_LARGE_WINDOW = 25  # pixels, from which Inductor does not unroll a max pool
_TF32_ROUNDING = 2.0**-11  # cuDNN may use TF32 in one layout and exact float32 in the other


def operands(x: ir.TensorBox, weight: ir.TensorBox, geometry: Geometry) -> tuple[Any, Any]:
    """The operands for the convolution that is being lowered: with their channels last, if that is faster."""
    node = _users.node_for("conv3d", _OP, x)
    if not (node and _suits(node, geometry) and region_tuner.choose(_region(node, geometry))):
        return x, weight
    x.realize()
    weight.realize()
    return ir.ExternKernel.require_channels_last_3d(x), ir.ExternKernel.require_channels_last_3d(weight)


def _suits(node: Node, geometry: Geometry) -> bool:
    x, weight = (Operand.like(operand.meta["val"]) for operand in node.args[:2])
    if not (x and weight and len(x.size) == len(weight.size) == 5 and 0 not in (*x.size, *weight.size)):
        return False
    # `implicit_gemm` reads the patches of an embedding in either layout, with no copy.
    embeds_patches = weight.size[2:] == geometry.stride != (1, 1, 1) and not geometry.transposed
    return (
        V.graph.is_inference
        and V.graph.layout_opt
        and torch.backends.cudnn.enabled
        and runs_on_tensor_cores(node)
        and geometry.groups == 1  # PyTorch's own depthwise kernel takes channels first
        and not embeds_patches
        and not (_is_channels_last(x) or _is_channels_last(weight))  # then stock does it
        and not _reduces_over_pixels(node.graph)
    )


def _reduces_over_pixels(graph: Graph) -> bool:
    """Whether it has a group norm, an instance norm, or a max pool that Inductor makes a reduction.

    Those can be much slower with channels last, which timing a convolution does not show.
    """
    norms = graph.find_nodes(op="call_function", target=torch.ops.aten.var_mean.correction)
    pools = [pool for op in _MAX_POOLS for pool in graph.find_nodes(op="call_function", target=op)]
    return any(len(norm.args) > 1 and len(norm.args[1] or ()) > 1 for norm in norms) or any(
        math.prod(pad_listlike(pool.args[1], 3)) >= _LARGE_WINDOW for pool in pools
    )


def _is_channels_last(operand: Operand) -> bool:
    """At the first call's sizes, so that it adds no guard. A single pixel fits both layouts: False."""
    return operand.stride[1] == 1 < min(operand.size[1], math.prod(operand.size[2:]))


def _region(node: Node, geometry: Geometry) -> Region:
    """The convolution as it is, against that with its channels last, with the copies that this takes.

    The weight is copied. So is `x` if it is an input of the graph, and the result if the graph returns it.
    The graph's own kernels read and store either layout at no cost.
    """
    x, weight = (operand.meta["val"] for operand in node.args[:2])
    layouts = {0: _users.example_in(_LAST, x)} if _users.is_computed(node.args[0]) else {}
    is_returned = any(user.op == "output" for user in _users.consumers(node))
    steps = geometry.stride, geometry.padding, geometry.dilation

    def convolve(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return _OP(x, weight, None, *steps, geometry.transposed, geometry.output_padding, 1)

    def channels_last(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        result = convolve(x.contiguous(memory_format=_LAST), weight.contiguous(memory_format=_LAST))
        return result.contiguous() if is_returned else result

    return Region(
        node,
        [x, weight],
        convolve,
        [Candidate("conv3d", channels_last, layouts=layouts)],
        arguments=(geometry, is_returned),
        agrees=functools.partial(close, rounding=_TF32_ROUNDING),
    )
