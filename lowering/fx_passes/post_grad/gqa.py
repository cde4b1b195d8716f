"""Grouped-query attention reads each head of K and V where it is.

before:  attention(q, repeat(k), repeat(v)), where each head is copied for several heads of q
after:   attention(q, k, v), which cuDNN and flash attention take as it is
"""

import torch
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match
from torch.fx import Node

from inductor_ext import _target
from inductor_ext.lowering.layout import strided_reads

aten = torch.ops.aten

_KERNELS = [
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention.default,
]
_REPEAT = ((aten.view.default, aten.reshape.default), (aten.clone.default,), (aten.expand.default,))


def _unrepeated(repeated: Node) -> Node | None:
    """What `repeated` is made from, if each of its heads stands several times in a row."""
    node = repeated
    for targets in (*_REPEAT, (aten.unsqueeze.default,)):
        if node.target not in targets:
            return None
        step, node = node, node.args[0]
    value, spread = node.meta["val"], repeated.args[0].meta["val"]
    if step.args[1] != 2 or not strided_reads.attention_can_read(value):
        return None
    images, heads, tokens, width = value.shape
    wanted = (images, heads, spread.shape[2], tokens, width), (images, heads * spread.shape[2], tokens, width)
    return node if str(wanted) == str((tuple(spread.shape), tuple(repeated.meta["val"].shape))) else None


def _applies(match: Match) -> bool:
    query, key, value = match.args[:3]
    sources = [source.meta["val"] for source in map(_unrepeated, (key, value)) if source]
    return (
        _target.takes_rules(query.meta["val"].device)
        and len(sources) == 2
        and str(sources[0].shape) == str(sources[1].shape)
        # A backward pass reads the other results, and the repeated tensors.
        and all(user.args[1:] == (0,) for user in match.output_node().users)
    )


def _share(match: Match, query: Node, key: Node, value: Node, *_: object, **__: object) -> None:
    for position, repeated in ((1, key), (2, value)):
        match.output_node().update_arg(position, _unrepeated(repeated))


GRAPH_REWRITES = [(CallFunctionVarArgs(_KERNELS), _applies, _share)]
