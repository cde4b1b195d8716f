"""Single calls of `scaled_dot_product_attention`, with the masks and layouts that models give them."""

import dataclasses
import functools
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .workload import Workload

KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}

_ALIGNMENT = 64  # of the rows of a mask that is added, in elements
_MOST_SCORES = 1 << 26  # that the reference holds at once


@dataclasses.dataclass(frozen=True)
class Call:
    size: tuple[int, int, int, int]
    """The batch, the heads, the keys and the head size."""
    mask: Callable[["Call", str], Tensor] | None = None
    """Makes a boolean mask or a bias on a device. If it is for a few sequences, it repeats over the batch."""
    causal: bool = False
    """`is_causal`, for a call without a mask."""
    backward: bool = False
    cached_heads: int = 0
    """If it is given, there is one query, and K and V are a cache with so many heads."""
    warm_cache: bool = False
    """Whether all timed calls read one cache, which may then stay in L2."""
    dtype: torch.dtype = torch.bfloat16

    @property
    def queries(self) -> int:
        return 1 if self.cached_heads else self.size[2]


def _aligned(mask: Tensor) -> Tensor:
    keys = mask.shape[-1]
    return F.pad(mask, (0, -keys % _ALIGNMENT))[..., :keys]


def _bias_by_head(windows: int, call: Call, device: str) -> Tensor:
    _, heads, keys, _ = call.size
    return _aligned(torch.randn(windows, heads, keys, keys, device=device).to(call.dtype))


def _bias_by_sequence(call: Call, device: str) -> Tensor:
    batch, _, keys, _ = call.size
    return _aligned(torch.randn(batch, 1, 1, keys, device=device).to(call.dtype))


def _causal_and_padded(side: str, call: Call, device: str) -> Tensor:
    """The first sequence is full, and the others are at least half so, as in the jobs."""
    batch, _, keys, _ = call.size
    lengths = torch.randint(keys // 2, keys + 1, (batch, 1, 1, 1), device=device)
    lengths[0] = keys
    steps = torch.arange(keys, device=device)
    return (steps[:, None] >= steps) & ((steps.flip(0) if side == "left" else steps) < lengths)


def _filled(share: float, call: Call, device: str) -> Tensor:
    batch, _, keys, _ = call.size
    return (torch.arange(keys, device=device) < math.ceil(share * keys)).repeat(batch, 1, 1, 1)


_NEARLY_FULL = functools.partial(_filled, 1978 / 2048)

CALLS = {
    "vit": Call((64, 12, 197, 64)),
    "head_bias": Call((64, 12, 197, 64), functools.partial(_bias_by_head, 1)),
    "row_bias": Call((32, 12, 512, 64), _bias_by_sequence),
    "windows": Call((4096, 3, 49, 32), functools.partial(_bias_by_head, 64)),
    "left_padded": Call((16, 32, 1900, 64), functools.partial(_causal_and_padded, "left")),
    "wide_head": Call((1, 1, 16384, 512)),
    "decode_full": Call((1, 32, 2048, 64), _NEARLY_FULL, cached_heads=8),
    "decode_full_warm": Call((1, 32, 2048, 64), _NEARLY_FULL, cached_heads=8, warm_cache=True),
    "decode_128": Call((16, 32, 2048, 64), functools.partial(_filled, 128 / 2048), cached_heads=8),
    "padded_backward": Call((4, 32, 1024, 64), functools.partial(_causal_and_padded, "right"), backward=True),
    "long": Call((1, 24, 4608, 128)),
    "long_causal": Call((4, 32, 2048, 64), causal=True),
    "long_backward": Call((4, 32, 2048, 64), causal=True, backward=True),
    "long_decode": Call((1, 32, 32768, 128), cached_heads=8),
    "float32": Call((32, 12, 257, 64), dtype=torch.float32),
    "float32_padded": Call(
        (4, 16, 1024, 128), functools.partial(_causal_and_padded, "right"), dtype=torch.float32
    ),
}


def workload(name: str, device: str = "cuda") -> Workload:
    """Its arguments are the mask if there is one, then Q, K and V. Each of SDPA's kernels is a rival."""
    call = CALLS[name]
    batch, heads, keys, width = call.size
    torch.manual_seed(0)
    masks = (call.mask(call, device),) if call.mask else ()
    q, k, v = _operands(call, device)
    options = {"is_causal": call.causal, "enable_gqa": bool(call.cached_heads)}

    def attend(*args: Tensor) -> Tensor:
        mask = _for_the_batch(args[0], batch) if len(args) > 3 else None
        return F.scaled_dot_product_attention(*args[-3:], mask, **options)

    # A model prepares its mask once for all layers, so the rivals are not charged for that.
    prepared = _aligned(_added(_for_the_batch(masks[0], batch), call.dtype)) if masks else None

    def by(kernel: SDPBackend) -> Callable[..., Tensor]:
        def attend_by_one_kernel(*args: Tensor) -> Tensor:
            with sdpa_kernel(kernel):
                return F.scaled_dot_product_attention(*args[-3:], prepared, **options)

        return attend_by_one_kernel

    # A compiled backward pass makes it contiguous. Eager's must match: torch 2.11 keeps one cuDNN plan for
    # both whatever the gradient's strides, and the side that runs second would get wrong gradients.
    gradient = q.new_empty(q.shape).normal_() if call.backward else None
    cache = (k, v) if call.cached_heads and not call.warm_cache else ()
    products = (7 if call.backward else 2) / (2 if call.causal else 1)
    return Workload(
        f"{name} {'x'.join(map(str, call.size))}",
        attend,
        (*masks, q) if cache else (*masks, q, k, v),
        cache,
        flops=int(products * 2 * batch * heads * call.queries * keys * width),
        reference=functools.partial(_reference, call, gradient),
        backward=None if gradient is None else functools.partial(_with_gradients, gradient),
        rivals={name: by(kernel) for name, kernel in KERNELS.items()},
        can_run=_has_a_kernel,
    )


def _operands(call: Call, device: str) -> tuple[Tensor, ...]:
    """Q, K and V as one projection leaves them, or a query and a cache."""
    batch, heads, keys, width = call.size
    if not call.cached_heads:
        return tuple(
            torch.randn(batch, keys, 3, heads, width, device=device).to(call.dtype).permute(2, 0, 3, 1, 4)
        )
    sizes = (heads, 1), (call.cached_heads, keys), (call.cached_heads, keys)
    return tuple(torch.randn(batch, *size, width, device=device).to(call.dtype) for size in sizes)


def _for_the_batch(mask: Tensor, batch: int) -> Tensor:
    return mask if len(mask) in (1, batch) else mask.repeat(batch // len(mask), 1, 1, 1)


def _added(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(mask, 0.0, -math.inf).to(dtype) if mask.dtype == torch.bool else mask


@torch.enable_grad()
def _with_gradients(gradient: Tensor, fn: Callable[..., Tensor], *args: Tensor) -> list[Tensor]:
    """The result, then the gradients of Q, K and V."""
    operands = [x.detach().requires_grad_() for x in args[-3:]]
    result = fn(*args[:-3], *operands)
    return [result.detach(), *torch.autograd.grad(result, operands, gradient)]


def _has_a_kernel(fn: Callable[..., Any], *args: Tensor) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the reasons of each kernel
        try:
            fn(*args)
        except RuntimeError as error:
            if not re.search("No available kernel|No viable backend", str(error)):
                raise
            return False
    return True


def _reference(call: Call, gradient: Tensor | None, *args: Tensor) -> list[Tensor]:
    """Attention written out, a few queries at a time.

    A query that sees no key gets NaN, and so counts for no side's error. SDPA's kernels disagree on it.
    """
    batch, heads, keys, width = call.size
    q, k, v = (x.detach().requires_grad_(call.backward) for x in args[-3:])
    steps, results = torch.arange(keys, device=q.device), []
    for rows in steps[: call.queries].split(max(1, _MOST_SCORES // (batch * heads * keys))):
        with torch.set_grad_enabled(call.backward):
            # The queries that share a head of K and V become rows of one product.
            shared = q[:, :, rows].reshape(batch, k.shape[1], -1, width)
            scores = (shared @ k.mT).view(batch, heads, -1, keys) / math.sqrt(width)
            if call.mask:
                mask = args[0].expand(-1, -1, call.queries, -1)[:, :, rows]
                scores = scores + _added(_for_the_batch(mask, batch), call.dtype)
            if call.causal:
                scores = scores + _added(rows[:, None] >= steps, call.dtype)
            result = (scores.softmax(-1).view(*shared.shape[:3], keys) @ v).view(batch, heads, -1, width)
        if gradient is not None:
            result.backward(gradient[:, :, rows].to(result.dtype))
        results.append(result.detach())
    return [torch.cat(results, 2), *(x.grad for x in (q, k, v) if x.grad is not None)]
