"""Two products of different operands whose results meet in one epilogue.

Those are a layer and its LoRA update, the terms of an input's gradient, or a ResNet's block and its shortcut.

before:  y = x @ w; u = s @ b; y + u * scale
after:   one kernel, whose tiles compute one product and then the other, and which stores neither
"""

import dataclasses
from collections.abc import Sequence

import torch

from inductor_ext._failure import Unsupported
from inductor_ext.problem.dtypes import HALVES
from inductor_ext.templates import conv
from inductor_ext.templates.conv import implicit_gemm
from inductor_ext.templates.matmul import Problem, tensor_core
from inductor_ext.templates.matmul.two_products import TwoProducts, WithSecond, WithThinSecond

from ..group import FusionGroup
from ..merge import Proposal, require_in_step
from ..schedule import Schedule
from . import _matmul

NAME = "two_products"

_FOR_MATMUL = WithSecond(tensor_core), WithThinSecond()
_FOR_CONVOLUTION = (WithSecond(implicit_gemm),)
_MOST_FLOAT32_K = 64  # a float32 product runs outside the tensor cores, so it must be as thin as an adapter


def propose(group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule) -> Proposal | None:
    read = {load.buffer for load in group.epilogue.tile_loads if load.buffer in schedule.writer}
    if not read or not (own := _product(group)):
        return None
    refusal = None
    for other in earlier:
        handed_on = [store.buffer for store in other.epilogue.stores if store.buffer in read]
        if not handed_on or not (theirs := _product(other)) or not (pair := _pair(theirs, own)):
            continue
        kernels, regions = (
            [*group.kernels, *other.kernels],
            [*other.epilogue.regions, *group.epilogue.regions],
        )
        # A result that others read too, as a residual stream is, would be stored all the same.
        if not {*handed_on} <= {*schedule.unneeded(kernels)} or not schedule.can_be_one(kernels):
            continue
        try:
            require_in_step(pair, regions, kernels)
        except Unsupported as error:
            refusal = error
            continue
        strategies = _FOR_MATMUL if isinstance(pair.first, Problem) else _FOR_CONVOLUTION
        return Proposal([other, group], pair, regions, strategies, needs_timing=True)
    if refusal:
        raise refusal
    return None


def _product(group: FusionGroup) -> Problem | conv.Problem | None:
    """The group's problem, if that is one product with a static K, and its code treats elements alike."""
    problem = group.problem
    convolution = problem if type(problem) is conv.Problem and problem.groups == 1 else None
    product = _matmul.single(group) or convolution
    usable = product and product.k.is_number and group.epilogue.elementwise and not group.producer
    return product if usable else None


def _pair(*products: Problem | conv.Problem) -> TwoProducts | None:
    """Puts the longer K first if it can, since only the first loop's blocks are chosen by timing."""
    longer, shorter = sorted(products, key=lambda product: -product.k)
    if longer.output.size != shorter.output.size:
        return None
    if isinstance(longer, Problem) and isinstance(shorter, Problem) and _matmul.alike(longer, shorter):
        return None  # `gated_mlp` has tried them already, with one read of their first operand
    for first, last in ((longer, shorter), (shorter, longer)):
        second = last if isinstance(last, Problem) else last.as_matmul()
        if (
            first.dtype in HALVES
            and first.output.dtype == first.dtype
            and second
            and _can_follow(second, first.dtype)
        ):
            return TwoProducts(first, dataclasses.replace(second, tf32=False))
    return None


def _can_follow(second: Problem, dtype: torch.dtype) -> bool:
    dtypes = {matrix.dtype for matrix in (second.a, second.b, second.output)}
    return dtypes == {dtype} or (dtypes == {torch.float32} and bool(second.k <= _MOST_FLOAT32_K))
