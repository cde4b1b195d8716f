"""Convolutions, and what stands between them."""

import torch
import torch.nn.functional as F

from .drawing import Program, dense


def _image(draw, dtype, channels, sides=None):
    """A function of how much larger it is. Either its batch or its sides change."""
    make, batch = draw.layout("dense", "last"), draw.of(1, 2, 3)
    sides, by_sides = sides or (draw.of(4, 6, 7), draw.of(4, 5, 8)), draw.chance(0.5)
    return lambda more: make(
        batch + more * (not by_sides), channels, *(side + 2 * more * by_sides for side in sides), dtype=dtype
    )


def _program(draw, fn, dtype, channels, *weights, sides=None, **options):
    image, makers = _image(draw, dtype, channels, sides), [draw.layout("dense", "last") for _ in weights]

    def operands(more):
        return image(more), *(make(*size, dtype=dtype) for make, size in zip(makers, weights, strict=True))

    return Program(fn, operands, **options)


def convolution(draw):
    rank, channels, outputs = draw.of(1, 2, 2, 2, 3), draw.of(3, 8, 16, 64), draw.of(8, 24)
    groups = draw.of(1, 1, 1, channels)
    taps, stride, transposed = draw.of(1, 3, 3, 2), draw.of(1, 1, 2), draw.chance(0.2)
    outputs, then = channels if groups > 1 else outputs, draw.of(F.relu, F.silu, lambda y: y)
    weight = (channels, outputs // groups) if transposed else (outputs, channels // groups)

    def fn(x, w, bias):
        steps = [stride] * rank, [taps // 2] * rank, [1] * rank
        return then(torch.convolution(x, w, bias, *steps, transposed, [0] * rank, groups) / 4)

    sides = [draw.of(3, 4, 6) for _ in range(rank)]
    sizes = (*weight, *[taps] * rank), (outputs,)
    return _program(draw, fn, draw.dtype(), channels, *sizes, sides=sides, differentiable=True)


def conv1d(draw):
    options = draw.of({}, {"stride": 2}, {"padding": (2,), "dilation": 2}, {"padding": "same"})
    before = draw.of(
        lambda x: x, lambda x: F.group_norm(x, 2), lambda x: (x * 1).transpose_(1, 2).transpose_(1, 2)
    )
    reuses_its_input = draw.chance(0.2)

    def fn(x, w, bias):
        x = before(x).clone()
        y = F.conv1d(x, w, bias, **options)
        return y + x.unsqueeze_(0).sum() * 0 if reuses_its_input else y

    return _program(draw, fn, draw.dtype(), 32, (32, 32, 3), (32,), sides=[draw.of(9, 16)])


def _dense_block(draw):
    before = draw.of(lambda y: y, lambda y: y, F.relu, lambda y: y * 2 - 1)
    after, dim = draw.of(lambda y: y, F.leaky_relu), draw.of(1, -3)
    also, overwrites = draw.of(None, None, "feature", "cat"), draw.of(None, None, None, "feature", "cat")

    def fn(x, last, *weights):
        made = {"feature": [x], "cat": [x]}
        for w in weights:
            y = F.conv2d(before(made["cat"][-1]), w, padding=w.shape[-1] // 2)
            if overwrites and len(made["cat"]) == 3:
                made[overwrites][1].mul_(2)
            made["feature"].append(after(y / 4))
            made["cat"].append(torch.cat(made["feature"], dim))
        y = F.conv2d(made["cat"][-1], last) / 8
        return y + made[also][2][:, -8:] if also else y

    weights = (8, 32, 1, 1), (8, 8, 1, 1), (8, 16, 3, 3), (8, 24, 1, 1)
    return _program(draw, fn, draw.dtype(), 8, *weights)


def concatenation(draw):
    if draw.chance(0.4):
        return _dense_block(draw)
    branches = [
        lambda x, w: F.conv2d(x, w).relu(),
        lambda x, w: F.max_pool2d(x, 3, 1, 1),
        lambda x, w: F.max_pool2d(F.conv2d(x, w), 5, 1, 2),
        lambda x, w: x,
        lambda x, w: x.flip(1).mul_(2),
        lambda x, w: x.mean((2, 3), keepdim=True).expand_as(x),
    ]
    chosen, dim, also = (
        draw.choices(branches, [4, 1, 1, 1, 1, 1], k=3),
        draw.of(1, -3),
        draw.of(None, 0, "whole"),
    )

    def fn(x, w, last):
        parts = [branch(x, w) for branch in chosen]
        whole = torch.cat(parts, dim)
        y = F.conv2d(whole, last) / 8
        return y if also is None else y + (whole[:, 8:16] if also == "whole" else parts[also])

    return _program(draw, fn, draw.dtype(), 8, (8, 8, 1, 1), (8, 24, 1, 1), differentiable=True)


def squeeze_and_excite(draw):
    axes, keep = draw.of((2, 3), (-1, -2), (3, 2)), draw.chance(0.5)
    groups, taps, stride = draw.of((1, 1, 1), (8, 3, 1), (8, 3, 2), (8, 5, 1))

    def fn(x, w, gate):
        y = F.conv2d(x, w, None, stride, taps // 2, 1, groups).relu()
        mean = y.mean(axes, keepdim=True) if keep else y.mean(axes)[..., None, None]
        return y * F.conv2d(mean, gate).sigmoid()

    weights, sides = ((8, 8 // groups, taps, taps), (8, 8, 1, 1)), (draw.of(4, 7, 12), draw.of(5, 12, 16))
    return _program(draw, fn, draw.dtype(), 8, *weights, sides=sides, differentiable=True)


def upsampling_before_a_convolution(draw):
    taps, mode = draw.of((3, 3), (3, 3), (2, 5)), draw.of("nearest", "nearest-exact")
    padding, by_size = draw.of(0, 1, (1, 0)), draw.chance(0.3)
    between = draw.of(lambda x: x, lambda x: x, lambda x: x.mul_(2))

    def fn(x, w, bias):
        x = x.clone()
        large = F.interpolate(x, *([[2 * side for side in x.shape[2:]]] if by_size else [None, 2]), mode=mode)
        return between(x).mean() + F.conv2d(large, w, bias, 1, padding) / 4

    return _program(draw, fn, draw.dtype(), 8, (16, 8, *taps), (16,), differentiable=True)


def group_norm(draw):
    groups, affine, convolved = draw.of(1, 2, 4), draw.of(0, 1, 2, 2), draw.chance(0.8)

    def fn(x, w, *parameters):
        y = F.silu(F.group_norm(x + 3, groups, *parameters))
        return F.conv2d(y, w) if convolved else y

    sides = draw.of(6, 8, 9), draw.of(8, 33)
    return _program(draw, fn, draw.dtype(), 8, (8, 8, 1, 1), *[(8,)] * affine, sides=sides)


def resizing(draw):
    options = draw.of({"scale_factor": 2}, {"scale_factor": (4.3, 1.7)}, {"size": (17, 9)}, {"size": (3, 40)})
    corners, channels = draw.chance(0.4), draw.of(3, 8, 16)
    then = draw.of(
        lambda y, w: y,
        lambda y, w: F.conv2d(y, w),
        lambda y, w: F.conv2d(torch.cat([y, y + 1], 1), torch.cat([w, w], 1)),
        lambda y, w: y.softmax(1),
        lambda y, w: F.avg_pool2d(y, 2),
    )

    def fn(x, w):
        return then(F.interpolate(x, mode="bilinear", align_corners=corners, **options), w)

    return _program(draw, fn, draw.dtype(), channels, (8, channels, 1, 1), differentiable=True)


def batch_norm(draw):
    dtype, reorders = draw.dtype(), draw.chance(0.5)

    def fn(x, w, scale):
        y = F.batch_norm(F.conv2d(x, w, padding=1), None, None, scale, training=True)
        return y.permute(0, 2, 3, 1).flatten(0, 2) @ w[:, :, 0, 0] if reorders else y

    def operands(more):
        x = dense(2 + more, 9, 8, 8, dtype=dtype).permute(0, 3, 1, 2)
        return x, dense(8, 8, 3, 3, dtype=dtype), dense(8, dtype=dtype)

    return Program(fn, operands, differentiable=True)


FAMILIES = [
    convolution,
    conv1d,
    concatenation,
    squeeze_and_excite,
    upsampling_before_a_convolution,
    group_norm,
    resizing,
    batch_norm,
]
