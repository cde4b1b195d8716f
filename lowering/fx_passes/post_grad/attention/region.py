"""The region in which our plans for an attention call are timed against stock's code for it."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from inductor_ext import _target, config
from inductor_ext._failure import Unsupported
from inductor_ext.autotune.policy import NOISE
from inductor_ext.autotune.region import Candidate, Region, close
from inductor_ext.lowering import subgraph
from inductor_ext.lowering.kernel.attention import lower
from inductor_ext.lowering.kernel.attention.call import Call
from inductor_ext.templates import attention
from inductor_ext.templates.attention.problem import MaskForm, Plan

from . import fused, inputs

_SHORTLIST = (2, 1, 1)  # plans that are timed, of the first strategy that serves a call and of the next ones
_LONG = 1024  # queries and keys, from which stock is not expected to lose a call without a mask
_LOGSUMEXP_ERROR = 2.0**-7  # absolute, so relative in the weights that are made from it


def plans(call: Call) -> list[Plan]:
    """Those that are worth timing, best first. Raises `Unsupported` if there are none."""
    shape, everything = call.shape, config.effort == "full" or _target.forced()
    if shape.device.capability < (8, 0):
        raise Unsupported("this GPU has no tensor cores that Triton uses")
    if not everything and _stock_may_be_faster(call):
        raise Unsupported("not tuned: it has no mask, and its sequences are long or may become so")
    forward = attention.FLOAT32 if shape.dtype == torch.float32 else attention.FORWARD
    strategies = attention.BACKWARD if call.is_backward else forward
    offers = [
        [plan for plan in strategy.plans(shape) if re.search(config._only, plan.name)]
        for strategy in strategies
        if _target.enabled(strategy.NAME)
    ]
    offers = [offer for offer in offers if offer]
    if not offers:
        raise Unsupported("no kernel that is switched on fits it")
    if config.effort != "full":
        offers = [offer[:count] for offer, count in zip(offers, _SHORTLIST, strict=False)]
    return [plan for offer in offers for plan in offer]


def _stock_may_be_faster(call: Call) -> bool:
    """Only cuDNN is given a long call that can be timed. A short one says nothing of what it may become."""
    lengths, shapes = (
        (call.shape.queries, call.shape.keys),
        call.operands["query"].example.fake_mode.shape_env,
    )
    if call.terms or any(shapes.bound_sympy(length).upper < _LONG for length in lengths):
        return False
    is_long_now = all(call.shape.hint(length) >= _LONG for length in lengths)
    return call.node.target in ((fused.CUDNN,) if is_long_now else fused.OPS)


def region(call: Call, offered: Sequence[Plan], sharers: int) -> Region:
    """`sharers` is the number of calls in the graph that have this call's mask."""
    sizes, own = call.shape.hints, call.inputs
    results = [result.node for result in call.results.values()]
    seeds = fused.unused_tensors(call.node)
    given = _made_anyway(call, subgraph.between([*own, *seeds], results))
    nodes = [*own, *given, *seeds]
    make_given = subgraph.function(own, given, sizes)
    forward_pass = fused.forward_pass(call) if call.is_backward else lambda *_: {}

    def prepare(*tensors: torch.Tensor, dense: bool = False) -> None:
        named, ours = dict(zip(nodes, tensors, strict=True)), tensors[: len(own)]
        inputs.fill(call, named, dense)
        for node, value in (dict(zip(given, make_given(*ours), strict=True)) | forward_pass(*ours)).items():
            target = inputs.distinct(named[node])
            target.copy_(value[tuple(map(slice, target.shape))])

    fixed = lower.at_sizes(call, sizes)

    def for_plan(function: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
        return lambda *values: function(fixed, lower.at_sizes(plan, sizes), *values[: len(own)])

    prepares_the_mask = [plan for plan in offered if call.mask and plan.mask_form is not MaskForm.SCANNED]
    shared = {plan.mask_form: for_plan(lower.mask_alone, plan) for plan in prepares_the_mask if sharers > 1}
    readers = [own.index(source.node) for source in (*call.operands.values(), *call.terms)]
    return Region(
        call.node,
        [node.meta["val"] for node in nodes],
        subgraph.function(nodes, results, sizes),
        [
            Candidate(
                plan.name, for_plan(lower.lower, plan), is_lowering=True, shared=shared.get(plan.mask_form)
            )
            for plan in offered
        ],
        arguments=(fixed, readers, subgraph.text(nodes, results), sharers),
        prepare=prepare,
        prepare_worst_case=functools.partial(prepare, dense=True) if call.mask else None,
        agrees=functools.partial(_agrees, call),
        limit=1 - NOISE,
        needs_timing=True,
        sharers=sharers,
        overlaps=any(kernel.pdl for plan in offered for kernel in plan.kernels),
    )


def _made_anyway(call: Call, inside: Sequence[Node]) -> list[Node]:
    """The nodes that others read too, such as a mask for all layers. Stock is not charged for them."""
    varying = subgraph.descendants(call.inputs, inside)
    return [node for node in varying if node < call.node and not set(node.users) <= set(inside)]


def _agrees(call: Call, got: torch.Tensor, wanted: torch.Tensor) -> bool:
    if got.dtype == call.shape.dtype or call.is_backward:
        return close(got, wanted)
    rows = slice(call.shape.hint(call.shape.queries))  # the logsumexp, which may be padded
    return torch.allclose(got[:, :, rows], wanted[:, :, rows], rtol=0, atol=_LOGSUMEXP_ERROR)
