"""A 1-D convolution on tensor cores runs with its channels last, as Inductor arranges for 2-D ones.

before:  conv1d(x, w), inside which cuDNN transposes both operands and the result
after:   a 2-D convolution of one row. The code before it stores in that order, and that after it reads so.
"""

from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._prims_common import is_contiguous_or_false
from torch.fx import Graph, Node, Proxy

from inductor_ext import _record
from inductor_ext._sizes import at_the_first_call
from inductor_ext.problem.dtypes import HALVES

from . import _graph
from ._graph import example
from .updates import Updates

_PARAMETERS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_NEUTRAL = {"stride": 1, "padding": 0, "dilation": 1}
_LEAST_CHANNELS = 32  # in a group. With fewer, cuDNN has kernels that read the channels first.
_LEAST_PIXELS = 1024  # to repay the copy of the weights


def rewrite(graph: Graph) -> bool:
    updates = Updates(graph)
    suited = [
        node
        for node, call in _graph.calls(graph, torch.conv1d, _PARAMETERS, ["conv1d"])
        if all(map(updates.keeps_its_form, (node, *node.all_input_nodes))) and _applies(example(node), call)
    ]
    for node in suited:
        _record.rule("conv1d", node)
        _as_one_row(node, _graph.arguments(node, _PARAMETERS))
    return bool(suited)


def _applies(result: torch.Tensor, call: dict[str, Any]) -> bool:
    weight, groups = example(call["weight"]), call.get("groups", 1)
    return (
        inductor_config.layout_optimization
        and result.dtype in HALVES
        and result.dim() == 3
        and all(isinstance(size, int) for size in (*weight.shape, groups, *_steps(call).values()))
        and all(n >= _LEAST_CHANNELS and n % 8 == 0 for n in (weight.shape[0] // groups, weight.shape[1]))
        and weight.shape[2] > 1  # one tap is a matmul in either order
        and _is_long_enough(result)
        and is_contiguous_or_false(result)
    )


def _is_long_enough(result: torch.Tensor) -> bool:
    """Either layout is right at every size, so the first call's sizes decide, with no guard."""
    batch, _, length = (at_the_first_call(size) or 0 for size in result.shape)
    # `contiguous()` would not restore eager's stride for a length of 1. That length gets a graph of its own.
    return bool(length > 1 and batch * length >= _LEAST_PIXELS)


def _steps(call: dict[str, Any]) -> dict[str, Any]:
    given = {name: call.get(name, neutral) for name, neutral in _NEUTRAL.items()}
    return {name: step[0] if isinstance(step, tuple | list) else step for name, step in given.items()}


def _as_one_row(node: Node, call: dict[str, Any]) -> None:
    steps = {name: (_NEUTRAL[name], step) for name, step in _steps(call).items()}
    with node.graph.inserting_before(node):
        x, weight = (
            Proxy(call[name]).unsqueeze(2).contiguous(memory_format=torch.channels_last).node
            for name in ("input", "weight")
        )
        row = node.graph.call_function(torch.conv2d, (), call | steps | {"input": x, "weight": weight})
        # Inductor stores in this order only where something depends on it.
        result = Proxy(row).squeeze(2).contiguous().node
    row.meta, result.meta = {**node.meta, "example_value": example(node).unsqueeze(2)}, dict(node.meta)
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)
