"""Keeps float32 as exact as the vendor keeps it.

PyTorch's setting only allows TF32. On small or oddly shaped problems cuBLAS and cuDNN often do not use it,
and a model that has had full precision there must not lose it to us.
"""

import dataclasses

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from inductor_ext import _target
from inductor_ext._sizes import hint
from inductor_ext.templates.tensor import real_name

from . import trial
from .buffers import Buffers, exactly_summable
from .contender import Contender
from .site import Site

_BELOW_TF32 = 2**-12  # of a value


def like_the_vendors(site: Site) -> Site:
    can_ask = _target.current is _target.Target.GPU and not site.node.is_template()
    if site.problem.tf32 and can_ask and not _vendor_rounds(site):
        return dataclasses.replace(site, problem=site.problem.without_tf32())
    return site


def _vendor_rounds(site: Site) -> bool:
    """Whether it is blind to a change in the weights that TF32 cannot hold."""
    call = trial.library_call(site.buffer)
    blocks = trial.blocks(site, Contender(site.entry.vendor, (call,)))
    with unset_fake_temporarily(), torch.no_grad():
        buffers = Buffers(blocks, exactly_summable(hint(site.problem.depth)), ())
        launch = call.bind({}, buffers)
        launch()
        before = buffers.view(call.result).clone()
        buffers[real_name(site.problem.weights.buffer)].mul_(1 + _BELOW_TF32)
        launch()
        # With a handful of products, all may happen to be 0.
        return bool(before.any()) and torch.equal(buffers.view(call.result), before)
