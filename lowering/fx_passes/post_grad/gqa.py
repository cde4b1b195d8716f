"""Grouped-query attention reads each head of K and V where it is.

before:  attention(q, repeat(k), repeat(v)), where each head is copied for several heads of q
after:   attention(q, k, v), which cuDNN and flash attention take as it is

Under autocast the repeated heads may be cast. The heads are then cast before they would be repeated.
"""

from typing import Any

import torch
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match
from torch.fx import Node, map_arg

from inductor_ext import _target
from inductor_ext.autotune import region_tuner
from inductor_ext.autotune.region import Candidate, Region
from inductor_ext.lowering.layout import _users, strided_reads

from ._nodes import metadata_of

aten = torch.ops.aten

_KERNELS = [
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention.default,
]
_CAST = torch.ops.prims.convert_element_type.default
_REPEAT = ((aten.view.default, aten.reshape.default), (aten.clone.default,), (aten.expand.default,))


def _unrepeated(repeated: Node) -> Node | None:
    """What `repeated` is made from, if each of its heads stands several times in a row."""
    node = repeated = repeated.args[0] if repeated.target is _CAST else repeated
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
        _target.may_rewrite("gqa", query.meta["val"].device)
        and len(sources) == 2
        and str(sources[0].shape) == str(sources[1].shape)
        # A backward pass reads the other results, and the repeated tensors.
        and all(user.args[1:] == (0,) for user in match.output_node().users)
    )


def _region(node: Node, key: Node, value: Node) -> Region:
    """The call with the copies that repeat the heads of `key` and `value`, against the call without them."""
    sources = [node.args[0], key, value]
    sources += [other for other in node.all_input_nodes if other not in node.args[:3]]  # such as a bias
    examples = [source.meta["val"] for source in sources]

    def attend(query: Any, key: Any, value: Any, *others: Any) -> torch.Tensor:
        args, kwargs = map_arg((node.args[3:], node.kwargs), dict(zip(sources[3:], others, strict=True)).get)
        return node.target(query, key, value, *args, **kwargs)[0]

    def stock(query: Any, key: Any, value: Any, *others: Any) -> torch.Tensor:
        times = query.shape[1] // key.shape[1]
        repeated = (
            x[:, :, None].expand(-1, -1, times, -1, -1).contiguous().flatten(1, 2) for x in (key, value)
        )
        return attend(query, *repeated, *others)

    return Region(
        node,
        [example for example in examples if isinstance(example, torch.Tensor)],
        stock,
        [Candidate("gqa", attend)],
        arguments=(node.target, map_arg((node.args[3:], node.kwargs), lambda _: "tensor")),
        why_untimed=None if all(map(torch.is_tensor, examples)) else "its scale is symbolic",
    )


def _shared(repeated: Node) -> Node:
    """The heads of `repeated`, each once, in its dtype."""
    source, dtype = _unrepeated(repeated), repeated.meta["val"].dtype
    assert source
    if (example := source.meta["val"]).dtype == dtype:
        return source
    with repeated.graph.inserting_before(repeated), example.fake_mode, _users.unguarded(example):
        cast = repeated.graph.call_function(_CAST, (source, dtype))
        cast.meta = metadata_of(repeated) | {"val": _CAST(example, dtype)}
    return cast


def _share(match: Match, query: Node, key: Node, value: Node, *_: object, **__: object) -> None:
    node, sources = match.output_node(), [_shared(key), _shared(value)]
    if region_tuner.choose(_region(node, *sources)):
        for position, source in enumerate(sources, 1):
            node.update_arg(position, source)
    for source in sources:
        if not source.users:
            match.graph.erase_node(source)


GRAPH_REWRITES = [(CallFunctionVarArgs(_KERNELS), _applies, _share)]
