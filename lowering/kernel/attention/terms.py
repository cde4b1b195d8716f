"""Chooses and makes the form in which a plan's kernels read each bias and the mask."""

import dataclasses
import math
import weakref
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor import lowering as stock
from torch._inductor.virtualized import V, ops

from inductor_ext.templates.attention.problem import MaskForm, Plan, Storage

from . import masks
from .call import Call, Source

#: For each graph, what has been made of each mask and bias. Its layers share them.
_forms: "weakref.WeakKeyDictionary[Any, dict[object, list[ir.TensorBox]]]" = weakref.WeakKeyDictionary()


def as_matrices(x: ir.TensorBox, source: Source) -> ir.TensorBox:
    for dimension in source.repeated:
        x = stock.slice_(x, dimension, 0, 1, clamp=False)
    while len(x.get_size()) < 2:
        x = stock.unsqueeze(x, 0)
    last = len(x.get_size()) - 1
    return stock.permute(x, [*range(last - 1), last, last - 1]) if source.transposed else x


def storage_for(x: ir.TensorBox, term: Source, call: Call, plan: Plan) -> Storage:
    """How to store a term. The forms other than `PLAIN` are copies, so only small terms get them."""
    is_one_row = as_matrices(x, term).get_size()[-2] == 1
    if term is not call.mask:
        is_shared = bool(term.broadcasts) and not is_one_row
        return Storage.INTERLEAVED if plan.interleaves_biases and is_shared else Storage.PLAIN
    is_added = not term.is_boolean or term.hidden_score > -math.inf
    is_alone = not (call.biases or call.shape.cap or "head_scale" in call.operands) and call.shape.scale > 0
    is_forward = plan.mask_form is MaskForm.SUMMARISED and not call.is_backward
    return Storage.BASE_2 if is_one_row and is_added and is_alone and is_forward else Storage.PLAIN


def forms(
    x: ir.TensorBox, term: Source, call: Call, form: MaskForm, storage: Storage, is_mask: bool
) -> list[ir.TensorBox]:
    """What the kernels read of a bias or of the mask: the term itself, then its summary if it has one."""
    # The term's node identifies its values. `x` does not: it stays the same object when updated in place.
    reading = dataclasses.replace(term, broadcasts=(), factor=1.0)
    known, key = _forms.setdefault(V.graph, {}), (reading, call.shape.keys, form, storage, is_mask)
    if key not in known:
        known[key] = _new_forms(x, term, call.shape.keys, form, storage, is_mask)
    return known[key]


def _new_forms(
    x: ir.TensorBox, term: Source, keys: sympy.Expr, form: MaskForm, storage: Storage, is_mask: bool
) -> list[ir.TensorBox]:
    x = as_matrices(x, term)
    x = stock.expand(x, [*x.get_size()[:-1], keys])
    if x.get_dtype() == torch.bool:
        x = masks.mapped(x, torch.bool, ops.logical_not) if term.hides_on else x
        if not is_mask or form is MaskForm.ADDED or term.hidden_score > -math.inf:
            x = masks.additive(x, term.hidden_score)
    if form is MaskForm.SCANNED:  # few rows are read, and a copy would be one more launch
        return [x]
    if x.get_dtype() == torch.bool:
        return [words := masks.bits(x), masks.summary_of_bits(words)]
    if storage is Storage.INTERLEAVED:
        return [masks.interleaved(x)]
    if storage is Storage.BASE_2:
        return [masks.aligned(masks.in_base_2(x)), masks.summary_of_floats(x)]
    x = masks.aligned(x)
    if is_mask and form is MaskForm.SUMMARISED:
        return [x, masks.summary_of_floats(stock.slice_(x, -1, 0, keys, clamp=False))]
    return [x]
