"""Keeps float32 as exact as the vendor keeps it.

PyTorch's setting only allows TF32. On small or oddly shaped problems cuBLAS and cuDNN often do not use it,
and a model that has had full precision there must not lose it to us. They also read the setting at each call.
"""

import dataclasses

import torch
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import unset_fake_temporarily

from inductor_ext import _switches, _target
from inductor_ext._failure import Refusal
from inductor_ext._sizes import hint
from inductor_ext.fusion.group import Site
from inductor_ext.problem.tensor import real_name

from . import generate
from .inputs import Buffers, exactly_summable
from .request import Contender

_BELOW_TF32 = 2**-12  # of a value


def like_the_vendors(site: Site) -> Site:
    exact = _rounds_more_than_the_vendor(site)
    return dataclasses.replace(site, problem=site.problem.without_tf32()) if exact else site


def require_at_these_sizes(site: Site) -> None:
    """For dynamic sizes, since the vendor's kernel changes with them."""
    if any(map(_rounds_more_than_the_vendor, site.ops)):
        raise Refusal(f"at these sizes {site.entry.vendor} does not round to TF32")


def _rounds_more_than_the_vendor(site: Site) -> bool:
    can_ask = _target.current is _target.Target.GPU and not site.node.is_template()
    return site.problem.tf32 and can_ask and not _vendor_rounds(site)


def following_the_switch(site: Site) -> Site:
    """Has the wrapper read the setting, where a change of it would not make Dynamo compile again.

    Dynamo guards the setting for matmuls, but only as the forward pass starts. An AOTInductor package cannot
    read a setting, so it keeps the one that it was built under.
    """
    convolves = site.entry.convolves
    guarded = not (convolves or V.graph.is_backward)
    if not site.problem.tf32 or guarded or site.node.is_template() or V.graph.aot_mode:
        return site
    if V.graph.cpp_wrapper:
        raise Refusal("TF32 may be switched off later, and only the Python wrapper can follow that")
    return dataclasses.replace(
        site, condition=_switches.CONVOLUTION_TF32 if convolves else _switches.MATMUL_TF32
    )


def _vendor_rounds(site: Site) -> bool:
    """Whether it is blind to a change in the weights that TF32 cannot hold."""
    call = generate.library_call(site.buffer)
    blocks = generate.blocks(site, Contender(site.entry.vendor, (call,)))
    with unset_fake_temporarily(), torch.no_grad():
        buffers = Buffers(blocks, exactly_summable(hint(site.problem.depth)), ())
        launch = call.bind({}, buffers)
        launch()
        before = buffers.view(call.result).clone()
        buffers[real_name(site.problem.weights.buffer)].mul_(1 + _BELOW_TF32)
        launch()
        # With a handful of products, all may happen to be 0.
        return bool(before.any()) and torch.equal(buffers.view(call.result), before)
