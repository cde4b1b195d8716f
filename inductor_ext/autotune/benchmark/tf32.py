"""Keeps float32 as exact as the vendor keeps it.

PyTorch's setting only allows TF32. On small or oddly shaped problems cuBLAS and cuDNN often do not use it,
and a model that has had full precision there must not lose it to us. They also read the setting at each call.
"""

import dataclasses

import torch
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import unset_fake_temporarily

from inductor_ext import _switches, _target
from inductor_ext._failure import Unsupported
from inductor_ext._sizes import hint
from inductor_ext.fusion.group import FusionGroup
from inductor_ext.problem.tensor import real_name

from . import generate
from .inputs import Buffers, exact_inputs
from .request import BenchmarkRequest

_BELOW_TF32 = 2**-12  # of a value


def like_the_vendors(group: FusionGroup) -> FusionGroup:
    exact = _rounds_more_than_the_vendor(group)
    return dataclasses.replace(group, problem=group.problem.without_tf32()) if exact else group


def require_at_these_sizes(group: FusionGroup) -> None:
    """Raises `Unsupported` unless the vendor also rounds to TF32 at the dynamic sizes assumed now."""
    if any(map(_rounds_more_than_the_vendor, group.ops)):
        raise Unsupported(f"at these sizes {group.pending_op.vendor} does not round to TF32")


def _rounds_more_than_the_vendor(group: FusionGroup) -> bool:
    can_ask = _target.current is _target.Target.GPU and not group.node.is_template()
    return group.problem.tf32 and can_ask and not _vendor_rounds(group)


def following_the_switch(group: FusionGroup) -> FusionGroup:
    """Makes the wrapper read the TF32 setting at each call, where a change would not make Dynamo recompile.

    Dynamo guards the setting for matmuls, but only as the forward pass starts. An AOTInductor package cannot
    read a setting, so it keeps the one that it was built under.
    """
    convolves = group.pending_op.convolves
    guarded = not (convolves or V.graph.is_backward)
    if not group.problem.tf32 or guarded or group.node.is_template() or V.graph.aot_mode:
        return group
    if V.graph.cpp_wrapper:
        raise Unsupported("TF32 may be switched off later, and only the Python wrapper can follow that")
    return dataclasses.replace(
        group, condition=_switches.CONVOLUTION_TF32 if convolves else _switches.MATMUL_TF32
    )


def _vendor_rounds(group: FusionGroup) -> bool:
    """Whether it is blind to a change in the weights that TF32 cannot hold."""
    call = generate.library_call(group.buffer)
    blocks = generate.blocks(group, BenchmarkRequest(group.pending_op.vendor, (call,)))
    with unset_fake_temporarily(), torch.no_grad():
        buffers = Buffers(blocks, exact_inputs(hint(group.problem.sum_length)), ())
        launch = call.bind({}, buffers)
        launch()
        before = buffers.view(call.result).clone()
        buffers[real_name(group.problem.weights.buffer)].mul_(1 + _BELOW_TF32)
        launch()
        # With a handful of products, all may happen to be 0.
        return bool(before.any()) and torch.equal(buffers.view(call.result), before)
