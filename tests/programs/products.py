"""Matmuls, and the rewrites that merge them."""

import torch
import torch.nn.functional as F
from helpers import transformers_parts as parts
from helpers.support import DEVICE, bf16, f32

from .drawing import Program, dense


def with_weights(draw, fn, dtype, width, *weights, **options):
    """The first operand has one or two dimensions before its `width`."""
    rows = draw.of((5,), (40,), (2, 17), (3, 64 if DEVICE == "cuda" else 4))
    makers = [draw.layout() if draw.chance(0.4) else dense for _ in range(1 + len(weights))]

    def operands(more):
        sizes = (rows[0] + more, *rows[1:], width), *weights
        return tuple(make(*size, dtype=dtype) for make, size in zip(makers, sizes, strict=True))

    return Program(fn, operands, **{"differentiable": True, **options})


def linear(draw):
    k, n = draw.of(8, 33, 64), draw.of(7, 16, 72)
    then = draw.of(
        F.gelu, F.relu, lambda y: y.transpose(0, -1).contiguous(), lambda y: y.float() * y.float().sum(0)
    )
    return with_weights(draw, lambda x, w, b: then(F.linear(x, w, b)), draw.dtype(), k, (n, k), (n,))


def shared_weight(draw):
    then = draw.of(F.relu, lambda y: y.mul_(2), lambda y: y.flatten(0, 1) + 1, lambda y: y[1:].sum(-1))
    dtype, make = draw.dtype(), draw.layout()

    def fn(x, w):
        return then(x.transpose(0, 1) @ w)

    return Program(fn, lambda more: (make(3 + more, 7, 16, dtype=dtype), dense(16, 24, dtype=dtype)))


def merged(draw):
    def rotary(x, w, v):
        q = F.linear(x, w).unflatten(-1, (-1, 16))
        return q * v[0, :16] + torch.cat([-q[..., 8:], q[..., :8]], -1) * v[1, :16]

    fn = draw.of(
        lambda x, w, v: F.silu(F.linear(x, w)) * F.linear(x, v),
        lambda x, w, v: torch.mul(*F.linear(x, w).chunk(2, -1)),
        lambda x, w, v: torch.stack([F.linear(x, w).relu(), F.linear(x, v) * 2]).cumsum(0),
        lambda x, w, v: F.linear(x, w).relu() @ v / 8 + x,
        lambda x, w, v: F.layer_norm(F.linear(x, w) + v[:, 0], (64,)),
        lambda x, w, v: torch.cat([part.sin().flatten() for part in F.linear(x, w).split([24, 40], -1)]),
        lambda x, w, v: parts.int8_weights(x.flatten(0, -2), (w * 4).to(torch.int8), v[:, 0]),
        rotary,
    )
    return with_weights(draw, fn, draw.dtype(), 32, (64, 32), (64, 32))


def update_of_an_input(draw):
    """In the second call, the input that is written is also an operand."""
    n, dtype = draw.of(96, 1024 if DEVICE == "cuda" else 80), draw.half()
    update, target = draw.of(torch.Tensor.copy_, torch.Tensor.add_), draw.of(0, 1)
    product = draw.of(torch.mm, lambda x, w: F.conv2d(x[None, :, None], w[..., None, None])[0, :, 0])

    def calls():
        first, second = ([dense(n, n, dtype=dtype) / 4 for _ in range(count)] for count in (3, 2))
        return [tuple(first), (second[target].view(n, n), *second)]

    return Program(lambda out, x, w: update(out, product(x, w).relu()) * 1, None, calls=calls)


def eight_bits(draw):
    """A CPU has only the integer product."""
    kind, rows = draw.of("int8", "float8", "experts") if DEVICE == "cuda" else "int8", draw.of(24, 136)
    fast, first = draw.chance(0.5), draw.of(8, 16)
    dtype = {"int8": torch.int8, "float8": torch.float8_e4m3fn, "experts": bf16}[kind]

    def operands(more):
        x, w = ((dense(*size, dtype=f32) * 4).to(dtype) for size in ((rows + 8 * more, 64), (3, 32, 64)))
        ends = torch.tensor([first, first, len(x)], dtype=torch.int32, device=DEVICE)
        return x, w, dense(len(x), 1, dtype=f32) / 8, dense(1, 32, dtype=f32), ends

    def fn(x, w, row_scale, column_scale, ends):
        if kind == "experts":
            return parts.experts(x, w, ends)
        if kind == "int8":
            return parts.int8_linear(x, w[0], row_scale, column_scale.to(bf16))
        return parts.float8_linear(fast)(x, w[0], row_scale, column_scale)

    return Program(fn, operands)


FAMILIES = [linear, shared_weight, merged, update_of_an_input, eight_bits]
