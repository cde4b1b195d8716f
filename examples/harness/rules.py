"""Small programs on which the rewrites of resizing, attention and `cat` do best and worst."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .workload import Workload

sdpa = F.scaled_dot_product_attention


@dataclasses.dataclass(frozen=True)
class Case:
    fn: Callable[..., Any]
    sizes: Sequence[Sequence[int]]
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = False


def _resized(side: int, then: Callable[..., Tensor] = lambda y: y) -> Callable[..., Tensor]:
    return lambda x, *more: then(F.interpolate(x, (side, side), mode="bilinear"), *more)


def _heads_joined(y: Tensor) -> Tensor:
    return y.transpose(1, 2).contiguous()


def _projected(before: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda q, k, v, w: F.linear(_heads_joined(sdpa(before(q), k, v)).flatten(2), w)


def _biased(q: Tensor, k: Tensor, bias: Tensor) -> Tensor:
    return sdpa(q, k, k, bias.movedim(-1, -3))


def _pyramid(pool: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def fn(x: Tensor, first: Tensor, last: Tensor) -> Tensor:
        levels = [F.silu(F.conv2d(x, first))]
        for _ in range(3):
            levels.append(pool(levels[-1]))
        return F.conv2d(torch.cat(levels, 1), last, padding=last.shape[-1] // 2)

    return fn


def _beside(branch: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, y, first, last: F.conv2d(torch.cat([F.conv2d(x, first).relu(), branch(y)], 1), last)


_LOGITS, _FEATURES, _FILTERS = (4, 21, 128, 128), (8, 128, 64, 64), (128, 128, 1, 1)
_CROSS = (8, 16, 4096, 64), (8, 16, 77, 64), (8, 16, 77, 64)
_SELF = [(16, 12, 512, 64)] * 3
_PYRAMID = (16, 512, 20, 20), (256, 512, 1, 1), (512, 1024, 3, 3)
_BRANCHES = _FEATURES, _FEATURES, _FILTERS, (128, 256, 1, 1)
_FLOAT32, _FLOAT16 = torch.float32, torch.float16

CASES: dict[str, dict[str, Case]] = {
    "resizing": {
        "4x, then argmax": Case(_resized(512, lambda y: y.argmax(1)), [_LOGITS], _FLOAT32),
        "4x, then softmax": Case(_resized(512, lambda y: y.softmax(1)), [_LOGITS], channels_last=True),
        "4x, then a pool": Case(_resized(512, lambda y: F.avg_pool2d(y, 2)), [_LOGITS]),
        "4x, then sigmoid, 21 channels last": Case(
            _resized(512, torch.sigmoid), [_LOGITS], channels_last=True
        ),
        "4x, in a kernel for each axis": Case(_resized(512), [(8, *_LOGITS[1:])]),
        "2x, float32": Case(_resized(256), [_LOGITS], _FLOAT32),
        "2x": Case(_resized(128), [_FEATURES]),
        "2x, channels last": Case(_resized(128), [_FEATURES], channels_last=True),
        "2x, 3 channels last": Case(_resized(512), [(8, 3, 256, 256)], channels_last=True),
        "1.1x": Case(_resized(71), [_FEATURES]),
        "from one pixel, then a convolution": Case(_resized(64, F.conv2d), [(8, 128, 1, 1), _FILTERS]),
        "2x, added to another": Case(
            _resized(128, torch.add), [_FEATURES, (8, 128, 128, 128)], _FLOAT16, True
        ),
        "2x, joined to another": Case(
            _resized(64, lambda y, skip, w: F.conv2d(torch.cat([y, skip], 1), w)),
            [(8, 128, 32, 32), _FEATURES, (128, 256, 1, 1)],
        ),
    },
    "attention": {
        "joined heads, then pointwise": Case(
            lambda q, k, v, g: _heads_joined(sdpa(q, k, v)) * g, [*_CROSS, (16, 64)]
        ),
        "joined heads of a stored query, then linear": Case(_projected(lambda q: q), [*_CROSS, (1024, 1024)]),
        "the same on 512 keys": Case(_projected(lambda q: q), [*_SELF, (768, 768)]),
        "joined heads of a computed query, then linear": Case(_projected(torch.sin), [*_SELF, (768, 768)]),
        "a permuted bias": Case(_biased, [*_SELF[:2], (512, 512, 12)]),
        "a permuted bias for each sequence": Case(_biased, [*_SELF[:2], (16, 512, 512, 12)]),
        "a permuted bias on 16 tokens": Case(_biased, [(1, 4, 16, 64), (1, 4, 16, 64), (16, 16, 4)]),
        "a permuted bias on one query": Case(_biased, [(8, 12, 1, 64), (8, 12, 512, 64), (1, 512, 12)]),
    },
    "cat": {
        "5x5 max pools": Case(_pyramid(lambda x: F.max_pool2d(x, 5, 1, 2)), _PYRAMID, _FLOAT16, True),
        "3x3 max pools": Case(_pyramid(lambda x: F.max_pool2d(x, 3, 1, 1)), _PYRAMID, _FLOAT16, True),
        "5x5 average pools": Case(_pyramid(lambda x: F.avg_pool2d(x, 5, 1, 2)), _PYRAMID, _FLOAT16, True),
        "a 3x3 max pool of an NCHW input": Case(_beside(lambda y: F.max_pool2d(y, 3, 1, 1)), _BRANCHES),
        "a 7x7 max pool and its ReLU": Case(_beside(lambda y: F.max_pool2d(y, 7, 1, 3).relu()), _BRANCHES),
        "an NCHW input": Case(_beside(lambda y: y), _BRANCHES),
        "an NCHW input, float32": Case(_beside(lambda y: y), _BRANCHES, _FLOAT32),
        "a channels-last input": Case(_beside(lambda y: y), _BRANCHES, channels_last=True),
        "a softmax": Case(_beside(lambda y: y.softmax(1)), _BRANCHES),
    },
}


def workload(rule: str, name: str, device: str = "cuda") -> Workload:
    case = CASES[rule][name]
    torch.manual_seed(0)
    inputs = [torch.randn(size, device=device).div(2).to(case.dtype) for size in case.sizes]
    if case.channels_last:
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    return Workload(f"{rule}: {name}", case.fn, tuple(inputs))
