"""Nearest 2x upsampling and the convolution after it are one transposed convolution.

before:  conv2d(interpolate(x, scale_factor=2), w), with 3x3 taps for each pixel of the result
after:   conv_transpose2d(x, sums of neighbouring taps of w, stride=2), with 2x2

Taps that read two copies of one pixel are added up. That is done in each call, so the weights may change.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch._inductor.utils import pad_listlike
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.proxy import GraphAppendingTracer

from inductor_ext import _switches
from inductor_ext._sizes import at_the_first_call
from inductor_ext.autotune import region_tuner
from inductor_ext.autotune.benchmark.verify import TF32_NOISE
from inductor_ext.autotune.policy import NOISE
from inductor_ext.autotune.region import Candidate, Region, close
from inductor_ext.lowering.layout import _users
from inductor_ext.problem.dtypes import HALVES

from . import _graph
from ._graph import example
from .updates import Updates

NAME = "upsample_conv"

_PARAMETERS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_RESIZE_PARAMETERS = ("input", "size", "scale_factor", "mode")
_LAST = torch.channels_last
_LEAST_PRODUCTS = 1 << 32  # multiply-adds. With fewer, the gain would not repay the sums and the timing.


def rewrite(graph: Graph) -> bool:
    found = list(_calls(graph))
    regions = [_region(node, call) for node, call in found]
    region_tuner.start(regions)
    chosen = list(itertools.compress(found, map(region_tuner.choose, regions)))
    for node, call in chosen:
        _replace(node, call)
    return bool(chosen)


def _calls(graph: Graph) -> Iterator[tuple[Node, dict[str, Any]]]:
    updates = Updates(graph)
    for node, call in _graph.calls(graph, torch.conv2d, _PARAMETERS, [NAME]):
        resize = call["input"]
        if resize.target is F.interpolate and len(resize.users) == 1 and resize not in node.args[1:]:
            tensors = node, resize, call["weight"], _small(call)
            if all(map(updates.keeps_its_form, tensors)) and _doubles(resize) and _suits(example(node), call):
                yield node, call


def _small(call: dict[str, Any]) -> Node:
    return _graph.arguments(call["input"], _RESIZE_PARAMETERS)["input"]


def _doubles(resize: Node) -> bool:
    """Whether it repeats each pixel twice along both axes."""
    call = _graph.arguments(resize, _RESIZE_PARAMETERS)
    x, scales = example(call["input"]), call.get("scale_factor")
    if (
        call.get("mode", "nearest") not in ("nearest", "nearest-exact")
        or not _graph.is_plain(x)
        or x.dim() != 4
    ):
        return False
    if scales is not None:
        return _pair(scales) == [2, 2]
    return all(statically_known_true(example(resize).shape[axis] == 2 * x.shape[axis]) for axis in (2, 3))


def _pair(value: Any) -> list[Any]:
    return list(pad_listlike(value, 2)) if isinstance(value, tuple | list) else [value, value]


def _suits(result: torch.Tensor, call: dict[str, Any]) -> bool:
    weight, padding = example(call["weight"]), _pair(call.get("padding", 0))
    sizes = [at_the_first_call(size) for size in (*result.shape, *weight.shape[1:])]
    return (
        result.dtype in (*HALVES, torch.float32)
        and all(_pair(call.get(name, 1)) == [1, 1] for name in ("stride", "dilation", "groups"))
        and all(isinstance(number, int) for number in (*weight.shape, *padding))
        and all(taps > max(pad, 1) for taps, pad in zip(weight.shape[2:], padding, strict=True))
        and None not in sizes
        and math.prod(sizes) >= _LEAST_PRODUCTS
        and _format(result) is not None
    )


def _format(x: torch.Tensor) -> torch.memory_format | None:
    """The memory format that gives a tensor of its sizes just these strides."""
    _, channels, height, width = x.shape
    strides = {
        torch.contiguous_format: (channels * height * width, height * width, width, 1),
        _LAST: (channels * height * width, 1, width * channels, channels),
    }
    for name, wanted in strides.items():
        if all(statically_known_true(step == it) for step, it in zip(x.stride(), wanted, strict=True)):
            return name
    return None


def _transposed(x: Any, weight: Any, bias: Any, padding: list[int], dtype: torch.dtype) -> Any:
    """Takes tensors or proxies. `padding` and `dtype` are those of the transposed convolution."""
    wide = weight.float()
    shifted = (F.pad(wide, (left, 1 - left, top, 1 - top)) for top in (0, 1) for left in (0, 1))
    taps = functools.reduce(torch.add, shifted).flip(2, 3).transpose(0, 1).to(dtype)
    return torch.conv_transpose2d(x, taps.contiguous(memory_format=_LAST), bias, 2, padding)


def _cropping(call: dict[str, Any]) -> list[int]:
    sides, padding = example(call["weight"]).shape[2:], _pair(call.get("padding", 0))
    return [taps - 1 - pad for taps, pad in zip(sides, padding, strict=True)]


def _region(node: Node, call: dict[str, Any]) -> Region:
    """Both forms with their channels last, in the dtype of the result, as autocast would have them."""
    dtype, padding, cropping = example(node).dtype, _pair(call.get("padding", 0)), _cropping(call)

    def stock(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        large = F.interpolate(x, scale_factor=2).to(dtype).contiguous(memory_format=_LAST)
        return torch.conv2d(large, weight.to(dtype, memory_format=_LAST), None, 1, padding)

    def ours(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return _transposed(x.to(dtype), weight, None, cropping, dtype)

    precision = _switches.convolution_precision()
    return Region(
        node,
        [_users.example_in(_LAST, example(_small(call))), example(call["weight"])],
        stock,
        [Candidate(NAME, ours)],
        arguments=(padding, dtype, precision),
        agrees=functools.partial(close, rounding=TF32_NOISE) if precision == "tf32" else close,
        limit=1 - NOISE,
        needs_timing=True,
    )


def _replace(node: Node, call: dict[str, Any]) -> None:
    graph, resize, weight = node.graph, call["input"], call["weight"]
    proxy = GraphAppendingTracer(graph).proxy
    with graph.inserting_before(resize):  # the graph may update it before the convolution
        x = proxy(_small(call)).clone()
    with graph.inserting_before(node):
        bias = proxy(call["bias"]) if call.get("bias") else None
        new = _transposed(x, proxy(weight), bias, _cropping(call), example(weight).dtype)
        result = new.contiguous(memory_format=_format(example(node))).node
    new.node.meta, result.meta = dict(node.meta), dict(node.meta)
    node.replace_all_uses_with(result)
    graph.erase_node(node)
    graph.erase_node(resize)
