"""The parts of language models: adapters, norms next to products, the head with its loss, and experts."""

import torch
import torch.nn.functional as F
from helpers import transformers_parts as parts
from helpers.support import DEVICE, f32

from .drawing import Program, dense
from .products import with_weights


def adapters(draw):
    rank, dtype = draw.of(4, 8, 16), draw.half()
    adapters_dtype = draw.of(dtype, dtype, f32)
    join = draw.of(
        lambda one, other: torch.stack([one, other]).cumsum(0),
        lambda one, other: F.silu(one) * other,
        lambda one, other: F.layer_norm(one, (24,)) + other,
    )

    def fn(x, *weights):
        layers = weights[:3], weights[3:]
        return join(
            *(parts.lora(x, w, None, *(it.to(adapters_dtype) for it in own)) / 8 for w, *own in layers)
        )

    return with_weights(draw, fn, dtype, 32, *[(24, 32), (rank, 32), (24, rank)] * 2)


def norms(draw):
    def of_each_head(x, w, scale):
        y = parts.rms_norm(F.linear(x, w).unflatten(-1, (-1, 16)), scale[:16])
        return parts.rotate(y, scale[:16], scale[16:])

    fn = draw.of(
        of_each_head,
        lambda x, w, scale: F.layer_norm(F.linear(x, w).unflatten(-1, (2, 32)), (32,), scale),
        lambda x, w, scale: F.linear(parts.rms_norm(x[:2] + 1, scale), w),
        lambda x, w, scale: F.linear(h := F.layer_norm(x[-1:], (32,)), w)[..., :32] + h,
        lambda x, w, scale: F.layer_norm(x, (32,), scale).mT.contiguous(),
    )
    return with_weights(draw, fn, draw.half(), 32, (64, 32), (32,))


def under_autocast(draw):
    dtype = draw.half()
    then = draw.of(
        lambda h, one, other, table: F.silu(one) * other,
        lambda h, one, other, table: torch.stack([one, other]).cumsum(0),
        lambda h, one, other, table: one * table + other * table + (h * table) * table,
        lambda h, one, other, table: h.add_(one).mul_(other),
        lambda h, one, other, table: h.to(dtype) + one - other,
    )
    before, between = draw.of(lambda x: x, torch.sin), draw.of(lambda h: h, lambda h: h, lambda h: h.mul_(2))

    def fn(x, w, v, angles):
        with torch.autocast(DEVICE, dtype):
            one = F.linear(h := before(x), w)
            return then(h, one, F.linear(between(h), v), angles.cos() * 0.5)

    return with_weights(draw, fn, f32, 32, (32, 32), (32, 32), (32,))


def head_and_loss(draw):
    words, dtype, is_tied = draw.of(128, 192), draw.dtype(), draw.chance(0.3)
    options = {"reduction": draw.of("mean", "sum", "none"), "label_smoothing": draw.of(0.0, 0.0, 0.1)}
    before = draw.of(lambda y: y, lambda y: y, lambda y: (y / 3).tanh() * 3)
    ignored, also_the_logits = draw.of(-100, 5), draw.chance(0.3)

    def fn(x, w, labels):
        x = x + F.embedding(labels.clamp(min=0), w) if is_tied else x
        logits = before(F.linear(x, w)).flatten(0, 1)
        loss = F.cross_entropy(logits.float(), labels.flatten(), ignore_index=ignored, **options)
        return loss.view(-1) + (logits[:, 1].float().sum() if also_the_logits else 0)

    def operands(more):
        labels = torch.randint(words, (2, 5 + more), device=DEVICE)
        labels[0, 1] = ignored
        return dense(2, 5 + more, 16, dtype=dtype), dense(words, 16, dtype=dtype), labels

    return Program(fn, operands, differentiable=True)


def experts(draw):
    chosen, dtype, make = draw.of(2, 3), draw.half(), draw.layout()
    is_transposed, is_sorted = draw.chance(0.5), draw.chance(0.5)

    def fn(x, weights, gates, routes):
        order = routes.argsort(stable=True) if is_sorted else torch.arange(len(routes), device=DEVICE)
        rows, matrices = x[order // chosen], weights[routes[order]]
        rows = (rows[:, None] @ matrices.mT if is_transposed else matrices @ rows[:, :, None]).flatten(1)
        unsorted = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, (-1, chosen))
        return (unsorted * gates[..., None]).sum(1)

    def operands(more):
        tokens = 2 + more
        tensors = (
            dense(tokens, 32, dtype=dtype),
            make(5, 24, 32, dtype=dtype),
            dense(tokens, chosen, dtype=dtype),
        )
        return *tensors, torch.randint(5, (tokens * chosen,), device=DEVICE)

    return Program(fn, operands)


FAMILIES = [adapters, norms, under_autocast, head_and_loss, experts]
