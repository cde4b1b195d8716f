"""Recognises attention that is written out: a product, scales, a cap, biases and masks, softmax, a product.

SDPA's math backend is decomposed into the same ops. Each function takes a node, and gives None unless that is
what it looks for.
"""

import dataclasses
import math
import operator
from typing import Any

import torch
from torch._inductor import inductor_prims
from torch.fx import Node

from inductor_ext._failure import Unsupported
from inductor_ext.lowering import subgraph
from inductor_ext.lowering.kernel.attention.call import Call, Source
from inductor_ext.problem.dtypes import HALVES

from . import calls, padding, sources
from .sources import CAST, aten, number, sizes

PRODUCT = aten.bmm.default

# A score that is replaced by a constant this low has a weight of 0, as it has if `_ABSORBING` is added to it.
# In a row of nothing else, both give equal weights.
_LOW, _ABSORBING = -1e9, -(2.0**100)


@dataclasses.dataclass(frozen=True)
class _Scores:
    """`factor` times the `product` of queries and keys, then times `head_scale`, capped, plus the terms."""

    product: Node
    factor: float
    terms: tuple[Source, ...] = ()
    head_scale: Source | None = None
    cap: float | None = None

    def plus(self, *terms: Source) -> "_Scores":
        return dataclasses.replace(self, terms=(*self.terms, *terms))


def parse(node: Node) -> Call | None:
    """The call that ends in this product. Raises `Unsupported` if it cannot be taken."""
    last, left, right = padding.removed(node)
    weights, is_safe = _plain(left), False
    if weights.target is aten.where.self and number(weights.args[1]) == 0:
        no_key, _, weights = weights.args
        weights, is_safe = _plain(weights), True
    scores = _softmax(weights)
    if scores is None or (is_safe and _all_hidden(no_key) != scores):
        return None
    _, *factors = padding.removed(scores.product)
    query, key = (sources.follow(Source(it), scales=True) for it in factors)
    value = sources.follow(Source(right))
    if not any(it.example.dtype in HALVES for it in (query, key, value)):
        return None
    operands = {
        "query": dataclasses.replace(query, factor=1.0),
        "key": dataclasses.replace(key, factor=1.0, transposed=not key.transposed),
        "value": value,
        **({"head_scale": scores.head_scale} if scores.head_scale else {}),
    }
    while (user := calls.only_user(last)) and (_is_a_view(user) or _narrows(user, last)):
        last = user
    call = calls.assemble(
        node,
        operands,
        scores.terms,
        {"output": calls.result_where_it_is_read(last)},
        heads=sizes(node)[0],
        scale=scores.factor * query.factor * key.factor,
        cap=scores.cap,
        without_keys=0.0 if is_safe else math.nan,
    )
    inside = subgraph.between(call.inputs, [node])
    if any(
        user not in inside for it in subgraph.descendants([scores.product], inside)[:-1] for user in it.users
    ):
        raise Unsupported("its scores or weights are read elsewhere too, as by a backward pass")
    return call


def _is_a_view(node: Node) -> bool:
    return node.target in (aten.view.default, aten.reshape.default) and sources.regroups(node)


def _narrows(node: Node, source: Node) -> bool:
    return node.target is CAST and (source.meta["val"].dtype, node.args[1] in HALVES) == (torch.float32, True)


def _plain(node: Any) -> Any:
    """Passes back over views, copies and casts between floats. The kernels keep scores in float32."""
    floats = (torch.float32, *HALVES)
    is_cast = node.target is CAST and all(it.meta["val"].dtype in floats for it in (node, node.args[0]))
    earlier = node.args[0] if is_cast or sources.regroups(node) else sources.before_reshapes(node)
    return _plain(earlier) if earlier else node


def _along_keys(node: Node, op: Any) -> Node | None:
    """What the node reduces by `op`, if it does so along the last dimension alone and keeps that."""
    if node.target is not op or len(node.args) < 3 or node.kwargs.get("dtype") or not node.args[2]:
        return None
    dimensions = node.args[1] if isinstance(node.args[1], list | tuple) else [node.args[1]]
    return (
        node.args[0] if [d % len(sizes(node)) for d in dimensions or ()] == [len(sizes(node)) - 1] else None
    )


def _online(node: Node, position: int) -> Node | None:
    """The input of Inductor's one-pass softmax, if the node is its maximum (0) or its sum (1)."""
    if node.target is operator.getitem and node.args[1] == position:
        both = node.args[0]
        if both.target is inductor_prims.prepare_softmax_online and both.args[1] in (
            -1,
            len(sizes(node)) - 1,
        ):
            return both.args[0]
    return None


def _softmax(node: Node) -> _Scores | None:
    if node.target is not aten.div.Tensor or not all(map(sources.is_tensor, node.args)):
        return None
    powers, total = node.args
    if powers.target is not aten.exp.default:
        return None
    shifted = powers.args[0]
    in_one_pass = shifted.target is aten.sub.Tensor and _online(total, 1) is shifted.args[0]
    return (
        _shifted(shifted, 1.0) if in_one_pass or _along_keys(total, aten.sum.dim_IntList) is powers else None
    )


def _shifted(node: Node, factor: float) -> _Scores | None:
    """Scores less their row's maximum. Inductor may scale them after that, or choose between both ways."""
    if scaled := sources.scaling(node):
        return _shifted(scaled[0], factor * scaled[1])
    if node.target is aten.where.self:
        first, second = (_shifted(it, factor) for it in node.args[1:])
        return first if first == second else None
    if node.target is aten.sub.Tensor and not node.kwargs and all(map(sources.is_tensor, node.args)):
        scores, greatest = node.args
        if scores is (_along_keys(greatest, aten.amax.default) or _online(greatest, 0)):
            return _scores(scores, factor)
    return None


def _all_hidden(node: Node) -> _Scores | None:
    """The scores of which the node says whether a whole row is -inf."""
    some = _along_keys(node.args[0], aten.any.dim) if node.target is aten.logical_not.default else None
    if some and some.target is aten.logical_not.default and (test := some.args[0]).target is aten.eq.Scalar:
        return _scores(test.args[0], 1.0) if test.args[1] == -math.inf else None
    return None


def _is_one_float_per_head(node: Node) -> bool:
    return node.meta["val"].is_floating_point() and all(size == 1 for size in sizes(node)[-2:])


def _scores(node: Node, factor: float) -> _Scores | None:
    node = _plain(node)

    def term(operand: Node, times: float = 1.0) -> Source:
        return sources.broadcast(Source(node, factor=factor * times), operand)

    def whole(operand: Node) -> _Scores | None:
        return _scores(operand, factor) if sizes(operand) == sizes(node) else None

    if product := padding.product_of(node):
        return _Scores(product, factor)
    if node.target is aten.baddbmm.default:
        alpha, beta = (number(node.kwargs.get(name, 1)) for name in ("alpha", "beta"))
        if alpha is None or beta is None or beta < 0:
            return None
        return _Scores(
            node, factor * alpha, tuple(sources.terms(term(node.args[0], beta), True) if beta else ())
        )
    if scaled := sources.scaling(node):
        return _scores(scaled[0], factor * scaled[1])
    if node.target is aten.tanh.default:
        found = whole(node.args[0])
        return dataclasses.replace(found, cap=factor) if found and not (found.terms or found.cap) else None
    if node.target is aten.mul.Tensor and all(map(sources.is_tensor, node.args)):
        for scores, scale in (node.args, node.args[::-1]):
            found = whole(scores) if _is_one_float_per_head(scale) else None
            if found and not (found.terms or found.cap or found.head_scale):
                each = sources.follow(sources.broadcast(Source(node), scale))
                return dataclasses.replace(found, head_scale=each)
    if sources.is_sum(node):
        for scores, bias in (node.args, node.args[::-1]):
            if found := whole(scores):
                return found.plus(*sources.terms(term(bias), splits_sums=True))
    dtype = node.meta["val"].dtype
    lowest = torch.finfo(dtype).min if dtype == torch.float16 else _LOW
    if (choice := sources.hides(node, lowest)) and factor >= 2.0**-6 and (found := whole(choice[0])):
        _, condition, hides_on, constant = choice
        score = constant if constant == -math.inf else _ABSORBING
        mask = dataclasses.replace(term(condition), factor=1.0, hides_on=hides_on, hidden_score=score)
        return found.plus(sources.follow(mask, spreads=True))
    return None
