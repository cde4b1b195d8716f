"""Calls of `scaled_dot_product_attention`."""

import torch
import torch.nn.functional as F
from helpers import attention
from helpers.support import DEVICE, INF, f16, f32

from .drawing import Program, dense

sdpa = F.scaled_dot_product_attention


@torch.library.custom_op("programs::hide", mutates_args=["mask"])
def _hide(mask: torch.Tensor, padding: torch.Tensor) -> None:
    mask.masked_fill_(padding, -INF)


def _assign(mask, padding):
    mask[..., :] = torch.where(padding, -INF, 0.0)


FILLS = (
    lambda mask, padding: mask.masked_fill_(padding, -INF),
    lambda mask, padding: mask.data.masked_fill_(padding, -INF),
    lambda mask, padding: mask.detach()[:, 0].masked_fill_(padding[:, 0], -INF),
    lambda mask, padding: torch.add(mask, padding * -30.0, out=mask),
    lambda mask, padding: torch._foreach_add_([mask], [(padding * -30.0).to(mask.dtype).expand_as(mask)]),
    _assign,
    _hide,
)


def _heads(draw, margins):
    """Functions that make the operands, and that take q, k and v out of them inside the graph."""
    dtype, width = f32 if draw.chance(0.07) else draw.half(), 20 if draw.chance(0.07) else draw.of(16, 64, 24)
    batch, heads, tokens = (
        draw.of(1, 2, 2),
        draw.of(1, 2, 4),
        draw.of(16, 24, 33, 128 if DEVICE == "cuda" else 8),
    )
    keys = tokens if draw.chance(0.8) else draw.of(1, 7, 40)
    if keys == tokens and draw.chance(0.4):
        lead, trail = (draw.of(0, 0, 0, 8, *margins) for _ in range(2))

        def split(fused):
            parts = fused[..., lead : lead + 3 * heads * width].chunk(3, -1)
            return [part.unflatten(-1, (heads, width)).transpose(1, 2) for part in parts]

        return lambda more: [
            dense(batch + more, tokens, lead + 3 * heads * width + trail, dtype=dtype)
        ], split
    makers = [draw.layout(margins=margins) if draw.chance(0.25) else dense for _ in range(3)]

    def operands(more):
        lengths = tokens, keys, keys
        return [
            make(batch + more, heads, n, width, dtype=dtype) for make, n in zip(makers, lengths, strict=True)
        ]

    return operands, lambda *qkv: qkv


def _reader(draw):
    """What follows the attention."""

    def projected(y):
        joined, width = y.transpose(1, 2).contiguous().flatten(2), y.shape[1] * y.shape[3]
        return F.linear(joined, torch.arange(8 * width, device=y.device).view(8, -1).sin().to(y.dtype) / 8)

    return draw.of(lambda y: y, lambda y: y, lambda y: y.transpose(1, 2).contiguous(), projected)


def _program(draw, mask_of, extra=lambda q, k: [], margins=(8,)):
    """`extra` makes more operands, which `mask_of` gets after q and k.

    Heads may be unaligned only where the mask keeps eager off cuDNN, which would misread them.
    """
    (make, split), then = _heads(draw, margins), _reader(draw)
    count, scale = len(make(0)), draw.of(0.0, -0.2) if draw.chance(0.1) else draw.of(None, None, 0.3)

    def operands(more):
        made = make(more)
        return (*made, *extra(*split(*made)[:2]))

    def fn(*args):
        q, k, v = split(*args[:count])
        return then(sdpa(q, k, v, mask_of(q, k, *args[count:]), scale=scale))

    return Program(fn, operands)


def constant_mask(draw):
    ahead, form, moved = (
        draw.of(0, 0, 0, 0, 1, 999, 999),
        draw.of("bool", "bool", "-inf", "least", "soft"),
        draw.chance(0.3),
    )
    transposed, rank = draw.chance(0.2), draw.of(2, 4)

    def mask_of(q, k):
        device = "cpu" if moved else q.device
        rows, cols = (torch.arange(x.shape[2], device=device) for x in (q, k))
        seen = (rows + ahead >= cols[:, None]).T if transposed else rows[:, None] + ahead >= cols
        seen = seen[(None,) * (rank - 2)].to(DEVICE)
        hidden = {"-inf": -INF, "least": torch.finfo(q.dtype).min, "soft": -2.0}
        return seen if form == "bool" else torch.where(seen, 0.0, hidden[form]).to(q.dtype)

    return _program(draw, mask_of)


def _padding(q, k):
    return [(torch.arange(k.shape[2], device=DEVICE) > k.shape[2] // 3).repeat(q.shape[0], 1)]


def filled_mask(draw):
    fill, through_expand = draw.of(*FILLS), draw.chance(0.3)

    def mask_of(q, k, padding):
        size = q.shape[0], 1, q.shape[2], k.shape[2]
        mask = torch.zeros(
            size[0], 1, 1 if through_expand else size[2], size[3], dtype=q.dtype, device=q.device
        )
        spread = mask.expand(size)
        fill(mask, padding[:, None, None])
        return spread

    return _program(draw, mask_of, _padding)


def padding_mask(draw):
    with_constant, changed_later = draw.chance(0.6), draw.chance(0.3)

    def mask_of(q, k, padding):
        seen = ~padding[:, None, None]
        mask = (torch.arange(q.shape[2], device=q.device)[:, None] >= 0) & seen if with_constant else seen
        mask = mask.expand(q.shape[0], 1, q.shape[2], k.shape[2])
        if changed_later:
            seen.data.fill_(True)
        return mask

    return _program(draw, mask_of, _padding)


def strided_bias(draw):
    kind, rank, column = (
        draw.of("same", "same", "bool", "float32", "least"),
        draw.of(2, 3, 4),
        draw.chance(0.15),
    )
    one_row, inside, backwards = draw.chance(0.2), draw.chance(0.5), list(range(rank))[::-1]

    def extra(q, k):
        size = (1, q.shape[1], 1 if one_row else q.shape[2], 1 if column else k.shape[2])[4 - rank :]
        bias = dense(*size[::-1], 2, dtype=f32 if kind == "float32" else q.dtype) * 3
        if kind == "least" and q.dtype != f16:  # some rows have no other numbers, and not all of them equal
            bias = torch.where(bias > 2.5, bias, torch.finfo(q.dtype).min / (2 + (bias > 0))).to(q.dtype)
        bias = (bias > -2 if kind == "bool" else bias)[..., 0]
        return [bias if inside else bias.permute(backwards)]

    return _program(draw, lambda q, k, bias: bias.permute(backwards) if inside else bias, extra, (1, 4, 8))


def shared_heads(draw):
    dtype, lead, trail, times = draw.half(), draw.of(0, 0, 8, 4, 2), draw.of(0, 0, 8, 4), draw.of(2, 4)
    source, causal, tokens = draw.of("input", "product", "product", "cat"), draw.chance(0.5), draw.of(16, 33)
    is_wide = draw.chance(0.3)  # as a key is under autocast, after its rotary embedding
    widths = [lead, 2 * times * 32, 64, 64, trail]

    def repeat(kv):
        return kv[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)

    def fn(x, w):
        _, q, k, v, _ = (x[..., :32] @ w / 4 if source == "product" else x).split(widths, -1)
        q, k, v = (t.unflatten(-1, (-1, 32)).transpose(1, 2) for t in (q, k, v))
        beside = 0
        if source == "cat":  # which may store k inside its own buffer
            k = k.cumsum(-1) / 4
            beside = torch.cat([k[..., :4].cumsum(-2), k, k[..., :4].cumsum(-1)], -1).sum() * 0
        k = repeat(k.float()).to(q.dtype) if is_wide else repeat(k)
        return sdpa(q * 1.5, k, repeat(v), is_causal=causal) + beside

    return Program(
        fn,
        lambda more: (dense(2 + more, tokens, sum(widths), dtype=dtype), dense(32, sum(widths), dtype=dtype)),
    )


def _any_call(draw, attend, differentiable):
    """Lengths that span several blocks, any layouts, grouped heads, and a mask and a bias from the input."""
    dtype, size, batch = draw.half(), draw.of(8, 16, 24, 40, 72), draw.of(1, 2)
    shared, group = draw.of((1, 1), (2, 1), (1, 2), (1, 3))
    queries, keys = draw.of(1, 3, 17, 70), draw.of(9, 64, 77, 140, 300)
    kind = draw.of("right", "left", "causal", "window", "documents", "ends", "scattered")
    queries = min(queries, keys)
    makers = [draw.layout(margins=(8,)) for _ in range(3)]
    hidden, biased = draw.of(None, None, -INF, torch.finfo(dtype).min, -3.0), draw.chance(0.3)

    def operands(more):
        counts, lengths = (shared * group, shared, shared), (queries, keys + 8 * more, keys + 8 * more)
        qkv = [
            make(batch + more, count, length, size, dtype=dtype)
            for make, count, length in zip(makers, counts, lengths, strict=True)
        ]
        seen = attention.mask(kind, queries, lengths[1], batch + more)
        seen = seen | ~seen.any(-1, keepdim=True)  # the kernels of SDPA differ on a row that sees no key
        return *qkv, seen, *[dense(1, counts[0], queries, lengths[1], dtype=dtype)] * biased

    def fn(q, k, v, seen, bias=None):
        k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
        if bias is not None:
            seen = bias + attention.added(seen, hidden or -INF, bias.dtype)
        elif hidden:
            seen = attention.added(seen, hidden, q.dtype)
        return then(attend(q, k, v, seen))

    then = _reader(draw)
    return Program(fn, operands, differentiable)


def any_mask(draw):
    return _any_call(draw, sdpa, differentiable=True)


def written_out(draw):
    def attend(q, k, v, mask):
        scores = q @ k.mT * 0.2
        scores = scores.masked_fill(~mask, -INF) if mask.dtype == torch.bool else scores + mask
        return scores.softmax(-1, dtype=f32).to(v.dtype) @ v

    return _any_call(draw, attend, differentiable=False)


FAMILIES = [constant_mask, filled_mask, padding_mask, strided_bias, strided_bias, shared_heads]
#: For the ops that a GPU chooses, which our attention kernels replace.
ON_A_GPU = [any_mask, written_out, any_mask, *dict.fromkeys(FAMILIES)]
