"""Single ops from their descriptions, with random operands. `op_speedup.py --help` gives the notation."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .layers import LAYERS
from .workload import Workload

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "gelu": F.gelu,
    "silu": F.silu,
    "relu": F.relu,
    "hardshrink": F.hardshrink,
    "digamma": torch.digamma,
}
_AFTER_CONV = ("bn", "scale", "add", "pool", "norm", "toN")
_RANKS = {"mm": 3, "linear": 3, "bmm": 4, "digamma": 1, "copy": 1, "pool": 4}
_RANKS |= {op: n for op, (n, _) in LAYERS.items()}
_SHAPE = r"[1-9]\d*(?:x[1-9]\d*)*"
_SPEC = re.compile(
    rf"(?P<op>{'|'.join(_RANKS)}|(?:plain)?conv|wgrad)(?P<steps>(?:\+\w+)*):(?P<sizes>{_SHAPE}(?:,{_SHAPE})*)"
    r"(?::(?P<dtype>bfloat16|float16|float32))?"
)

_Normal = Callable[..., torch.Tensor]


def workload(spec: str, device: str = "cuda") -> Workload:
    """Raises ValueError if `spec` is not an op."""
    if not (match := _SPEC.fullmatch(spec)):
        raise ValueError(f"{spec!r} is neither an op nor a suite")
    op, steps = match["op"], match["steps"].split("+")[1:]
    shapes = [[int(size) for size in shape.split("x")] for shape in match["sizes"].split(",")]
    known = [*_ACTIVATIONS, *(_AFTER_CONV if op.endswith("conv") else ())]
    if not {re.sub(r"^to[1-9]\d*$", "toN", step) for step in steps} <= set(known) or "toN" in steps:
        raise ValueError(f"the epilogue of {op} must be made of {', '.join(known)}")
    torch.manual_seed(0)

    def normal(*shape: int, spread: float = 1) -> torch.Tensor:
        return (torch.randn(shape, device=device) * spread).to(getattr(torch, match["dtype"] or "bfloat16"))

    def laid_out(*shape: int, spread: float = 1) -> torch.Tensor:
        tensor = normal(*shape, spread=spread)
        return tensor if op.startswith("plain") else tensor.movedim(1, -1).contiguous().movedim(-1, 1)

    def finish(y: torch.Tensor) -> torch.Tensor:
        return functools.reduce(lambda y, step: _ACTIVATIONS[step](y), steps, y)

    if op.endswith("conv"):
        return _conv(spec, shapes, steps, normal, laid_out)
    if op == "wgrad":
        return _weight_gradient(spec, _Geometry.of(spec, shapes), laid_out, finish)
    if list(map(len, shapes)) != [_RANKS[op]]:
        raise ValueError(f"{spec!r} is neither an op nor a suite: {op} takes {_RANKS[op]} sizes")
    if op in LAYERS:
        return LAYERS[op][1](spec, shapes[0], normal, finish)
    if op == "pool":
        x = laid_out(*shapes[0])
        backward = functools.partial(_gradient, laid_out(*_pool(x).shape))
        return Workload(spec, _pool, (x,), backward=backward, reference=functools.partial(backward, _pool))
    if _RANKS[op] == 1:
        alone = torch.digamma if op == "digamma" else torch.neg  # a clone would compile to nothing
        return Workload(spec, lambda x: finish(alone(x)), (normal(*shapes[0], spread=4),))
    *batch, m, n, k = shapes[0]
    weights = [normal(*batch, *((k, n) if batch else (n, k)), spread=k**-0.5)]
    weights += [normal(n)] if op == "linear" else []
    product = torch.bmm if batch else F.linear
    flops = 2 * math.prod(shapes[0])
    return Workload(
        spec, lambda *args: finish(product(*args)), (normal(*batch, m, k),), tuple(weights), flops
    )


def _pool(x: torch.Tensor) -> torch.Tensor:
    return F.max_pool2d(x, 3, 2, 1)


@torch.enable_grad()
def _gradient(incoming: torch.Tensor, fn: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(fn(x), x, incoming.to(x.dtype))[0]


class _Geometry(NamedTuple):
    size: list[int]
    filters: list[int]
    stride: int
    groups: int
    padding: list[int]
    sides: list[int]
    """Of the result."""

    @staticmethod
    def of(spec: str, shapes: Sequence[list[int]]) -> "_Geometry":
        size, filters, (stride, *more) = [*shapes, [1], [1]][:3]
        if not 3 <= len(size) == len(filters) <= 5 or more or len(shapes) > 3:
            raise ValueError(f"{spec!r} needs an input and a weight of 3 to 5 sizes, and at most one stride")
        groups, taps = size[1] // filters[1], filters[2:]
        if size[1] % filters[1] or filters[0] % groups:
            raise ValueError(f"the channels of {spec!r} do not fall into groups")
        padding = [0 if side == stride else side // 2 for side in taps]
        sides = [
            (n + 2 * pad - side) // stride + 1 for n, pad, side in zip(size[2:], padding, taps, strict=True)
        ]
        return _Geometry(size, filters, stride, groups, padding, sides)


def _weight_gradient(
    spec: str, geometry: _Geometry, laid_out: _Normal, finish: Callable[[torch.Tensor], torch.Tensor]
) -> Workload:
    size, filters, stride, groups, padding, sides = geometry
    ones, only_the_weights = [1] * len(sides), [False, True, False]

    def gradient(incoming: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        steps = [stride] * len(sides), padding, ones, False, [0] * len(sides), groups
        return finish(
            torch.ops.aten.convolution_backward(incoming, x, weight, None, *steps, only_the_weights)[1]
        )

    pixels = size[0] * math.prod(sides)
    inputs = laid_out(size[0], filters[0], *sides, spread=pixels**-0.5), laid_out(*size)
    return Workload(spec, gradient, inputs, (laid_out(*filters),), 2 * pixels * math.prod(filters))


def _conv(
    spec: str, shapes: Sequence[list[int]], steps: Sequence[str], normal: _Normal, laid_out: _Normal
) -> Workload:
    size, filters, stride, groups, padding, sides = _Geometry.of(spec, shapes)
    taps = filters[2:]
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(taps) - 1]

    def block(x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        *given, weight, mean, variance, scale, shift = others
        y, extra = convolve(x, weight, None, stride, padding, 1, groups), iter(given)
        plain = _ACTIVATIONS | {"pool": _pool, "norm": lambda y: F.group_norm(y, math.gcd(32, y.shape[1]))}
        for step in steps:
            if step == "bn":
                y = F.batch_norm(y, mean, variance, scale, shift)
            elif step == "scale":
                y = y * scale.view(-1, *[1] * len(taps)) + shift.view(-1, *[1] * len(taps))
            elif step in plain:
                y = plain[step](y)
            else:
                y = y + next(extra) if step == "add" else convolve(y, next(extra))
        return y

    result, depth = [size[0], filters[0], *sides], math.prod(filters[1:])
    inputs, products = [laid_out(*size)], math.prod(result) * depth
    for step in steps:
        if step == "add":
            inputs.append(laid_out(*result))
        elif step == "pool":
            result[2:] = [(side + 1) // 2 for side in result[2:]]
        elif step.startswith("to"):
            inputs.append(laid_out(int(step[2:]), result[1], *[1] * len(taps), spread=result[1] ** -0.5))
            products, result[1] = products + math.prod(result) * int(step[2:]), int(step[2:])
    mean, deviation, scale, shift = (normal(filters[0]) for _ in range(4))
    weights = laid_out(*filters, spread=depth**-0.5), mean, deviation.abs() + 0.5, scale, shift
    return Workload(spec, block, tuple(inputs), weights, 2 * products)
