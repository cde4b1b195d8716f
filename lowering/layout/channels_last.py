"""Convolutions keep their channels last under dynamic sizes.

Inductor stores the images of a convolutional net with their channels last, unless one of their sizes is
dynamic. Tensor cores read no other layout, so cuDNN then transposes each operand and each result.
"""

from collections.abc import Callable

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, has_free_unbacked_symbols

from inductor_ext import _patches, _record, _switches, _target
from inductor_ext.problem.device import Device
from inductor_ext.problem.dtypes import HALVES


def runs_on_tensor_cores(convolution: Node) -> bool:
    result = convolution.meta["val"]
    if result.device.type != "cuda":
        return result.dtype in HALVES  # in the interpreter
    tf32 = result.dtype == torch.float32 and _switches.convolution_precision() == "tf32"
    since = (7, 0) if result.dtype == torch.float16 else (8, 0)
    return (tf32 or result.dtype in HALVES) and Device.of(result.device).capability >= since


def despite_dynamic_sizes(decide: Callable[..., bool], module: GraphModule) -> bool:
    """Whether Inductor's `decide` would choose channels last for this inference graph at static sizes."""
    convolutions = module.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    dynamic = [node for node in convolutions if has_free_symbols(node.args[0].meta["val"])]
    if not (dynamic and all(map(_suits, convolutions))):
        return False
    # It compares counts of operations. Either layout is right at every size, so that needs no guard.
    with (
        dynamic[0].meta["val"].fake_mode.shape_env.suppress_guards(),
        _patches.DYNAMIC_LAYOUT_TEST.during(lambda _: False),
    ):
        chosen = bool(decide(module, is_inference=True))
    if chosen:
        _record.rule("channels_last", dynamic[0])
    return chosen


def _suits(convolution: Node) -> bool:
    x, weight = (operand.meta["val"] for operand in convolution.args[:2])
    return (
        _target.may_rewrite("channels_last", x.device)
        and runs_on_tensor_cores(convolution)
        and not (has_free_symbols(weight) or has_free_unbacked_symbols(x))
    )
