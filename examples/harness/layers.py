"""The ops of `op_speedup.py` that transformers have: MLPs, 8-bit products, experts and the loss."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .workload import Workload

Normal = Callable[..., Tensor]
Finish = Callable[[Tensor], Tensor]


def gated(spec: str, sizes: Sequence[int], normal: Normal, finish: Finish) -> Workload:
    m, n, k = sizes

    def fn(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return F.linear(finish(F.linear(x, gate)) * F.linear(x, up), down)

    weights = normal(n, k, spread=k**-0.5), normal(n, k, spread=k**-0.5), normal(k, n, spread=n**-0.5)
    return Workload(spec, fn, (normal(m, k),), weights, 6 * m * n * k)


def normed(spec: str, sizes: Sequence[int], normal: Normal, finish: Finish) -> Workload:
    m, n, k = sizes

    def fn(x: Tensor, residual: Tensor, scale: Tensor, shift: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return residual + F.linear(finish(F.linear(F.layer_norm(x, (k,), scale, shift), up)), down)

    weights = normal(k), normal(k), normal(n, k, spread=k**-0.5), normal(k, n, spread=n**-0.5)
    return Workload(spec, fn, (normal(m, k), normal(m, k)), weights, 4 * m * n * k)


def chain(spec: str, sizes: Sequence[int], normal: Normal, finish: Finish) -> Workload:
    count, m, n, k = sizes
    widths = itertools.islice(itertools.cycle([k, n]), count + 1)

    def fn(x: Tensor, *weights: Tensor) -> Tensor:
        return functools.reduce(lambda y, weight: finish(F.linear(y, weight)), weights, x)

    weights = tuple(normal(outs, ins, spread=(2 / ins) ** 0.5) for ins, outs in itertools.pairwise(widths))
    return Workload(spec, fn, (normal(m, k),), weights)


def _quantised(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """With a float32 scale for each row."""
    scale = matrix.float().abs().amax(1, keepdim=True) / (127 if dtype == torch.int8 else 448)
    values = matrix / scale
    return (values.round() if dtype == torch.int8 else values).to(dtype), scale


def eight_bit(
    dtype: torch.dtype, fast: bool, spec: str, sizes: Sequence[int], normal: Normal, finish: Finish
) -> Workload:
    m, n, k = sizes

    def fn(x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor) -> Tensor:
        if dtype == torch.int8:
            return finish((torch._int_mm(x, w.T) * x_scale * w_scale.T).to(bias.dtype) + bias)
        return finish(
            torch._scaled_mm(x, w.T, x_scale, w_scale.T, bias, out_dtype=bias.dtype, use_fast_accum=fast)
        )

    def reference(x: Tensor, x_scale: Tensor, w: Tensor, w_scale: Tensor, bias: Tensor) -> Tensor:
        return finish(F.linear(x * x_scale, w * w_scale, bias))

    weights = *_quantised(normal(n, k, spread=k**-0.5), dtype), normal(n)
    return Workload(spec, fn, _quantised(normal(m, k), dtype), weights, 2 * m * n * k, reference)


def int8_weights(spec: str, sizes: Sequence[int], normal: Normal, finish: Finish) -> Workload:
    m, n, k = sizes
    x, (weight, scale) = normal(m, k), _quantised(normal(n, k, spread=k**-0.5), torch.int8)
    weights = weight, scale.flatten().to(x.dtype)
    return Workload(spec, lambda x, w, scale: finish(torch.mm(x, w.T.to(x.dtype)) * scale), (x,), weights)


def experts(spec: str, sizes: Sequence[int], normal: Normal, finish: Finish) -> Workload:
    count, m, n, k = sizes

    def fn(x: Tensor, ends: Tensor, weights: Tensor) -> Tensor:
        return finish(torch._grouped_mm(x, weights.mT, ends))

    def reference(x: Tensor, ends: Tensor, weights: Tensor) -> Tensor:
        return finish(torch.cat(list(map(F.linear, x.tensor_split(ends[:-1].tolist()), weights))))

    shares = (1 + 0.25 * normal(count).float()).clamp(min=0).cumsum(0)
    ends = (shares / shares[-1] * m).round().int()
    weights = normal(count, n, k, spread=k**-0.5)
    return Workload(spec, fn, (normal(m, k), ends), (weights,), 2 * m * n * k, reference)


def routed(spec: str, sizes: Sequence[int], normal: Normal, finish: Finish) -> Workload:
    count, picks, m, n, k = sizes
    product = experts(spec, (count, picks * m, n, k), normal, finish)

    def gathering(fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, order, *others: fn(x[order // picks], *others)

    assert product.reference
    inputs = (x := normal(m, k)), torch.randperm(picks * m, device=x.device), product.inputs[1]
    fn, reference = gathering(product.fn), gathering(product.reference)
    return Workload(spec, fn, inputs, product.weights, product.flops, reference)


def chosen(spec: str, sizes: Sequence[int], normal: Normal, finish: Finish) -> Workload:
    count, picks, m, n, k = sizes

    def fn(x: Tensor, numbers: Tensor, weights: Tensor) -> Tensor:
        return finish(torch.bmm(weights[numbers], x.repeat_interleave(picks, 0)[:, :, None]))

    if picks > count:
        raise ValueError(f"{spec!r} chooses more experts than there are")
    numbers = normal(m, count).topk(picks).indices.flatten()
    weights = normal(count, n, k, spread=k**-0.5)
    return Workload(spec, fn, (normal(m, k), numbers), (weights,), 2 * picks * m * n * k)


def head(spec: str, sizes: Sequence[int], normal: Normal, finish: Finish) -> Workload:
    """Its rival is the three products alone, which are handed the logits' gradient."""
    m, n, k = sizes
    x, weight = normal(m, k), normal(n, k, spread=k**-0.5)
    labels = torch.randint(n, (m,), device=x.device)

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(finish(logits).to(torch.promote_types(logits.dtype, torch.float32)), labels)

    def fn(x: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
        return loss(F.linear(x, weight), labels)

    with torch.enable_grad():
        logits = F.linear(x, weight).requires_grad_()
        (of_logits,) = torch.autograd.grad(loss(logits, labels), logits)

    @torch.enable_grad()
    def backward(form: Callable[..., Tensor], x: Tensor, labels: Tensor, weight: Tensor) -> Sequence[Tensor]:
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        result = form(x, labels, weight)
        return torch.autograd.grad(result, (x, weight), of_logits if result.ndim else None)

    return Workload(
        spec,
        fn,
        (x, labels),
        (weight,),
        flops=6 * m * n * k,
        reference=functools.partial(backward, fn),
        backward=backward,
        rivals={"products": lambda x, _, weight: F.linear(x, weight)},
    )


#: By name, the count of sizes and the function that makes it.
LAYERS: dict[str, tuple[int, Callable[..., Workload]]] = {
    "gated": (3, gated),
    "normed": (3, normed),
    "chain": (4, chain),
    "fp8": (3, functools.partial(eight_bit, torch.float8_e4m3fn, True)),
    "exactfp8": (3, functools.partial(eight_bit, torch.float8_e4m3fn, False)),
    "int8": (3, functools.partial(eight_bit, torch.int8, True)),
    "int8weights": (3, int8_weights),
    "experts": (4, experts),
    "routed": (5, routed),
    "chosen": (5, chosen),
    "head": (3, head),
}
