"""Every optimisation has a name, shows in the report when it is used, and can be switched off."""

import contextlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import transformers_parts
from helpers.attention import ATTENTION
from helpers.convolutions import channels_last
from helpers.support import decisions, f32, meta, python, rewrites
from torch._inductor import config as inductor_config

from inductor_ext import _cache, _compat, _optimisations, _selfcheck, _target, config, testing
from inductor_ext.fusion.patterns import PATTERNS
from inductor_ext.templates import conv, matmul

aten, sdpa = torch.ops.aten, F.scaled_dot_product_attention


def image(*size, dtype=torch.bfloat16):
    return channels_last(meta(*size, dtype=dtype))


def gradients(grad, x, w):
    return aten.convolution_backward(
        grad * 2, x, w, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [1, 1, 0]
    )[:2]


def two_pre_norms(x, y):
    stream = x + y
    return stream + F.layer_norm(stream, (64,))


def rotated(x, angles):
    table = angles.cos().to(x.dtype)
    return [x[i] * table for i in range(4)]


def shared_heads(q, k):
    k = k[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2)
    return aten._scaled_dot_product_flash_attention(q, k, k)[0]


def attention_gradients(x, logsumexp):
    unused = logsumexp.new_empty((), dtype=torch.int64)
    return aten._scaled_dot_product_efficient_attention_backward(
        x, x, x, x, x, x, logsumexp, unused, unused, 0.0, [True, True, True, False]
    )[:3]


def head_and_loss(x, w, labels):
    return F.cross_entropy(F.linear(x, w).float(), labels)


def loss_gradient(log_softmax, labels):
    one_hot = torch.full(log_softmax.shape, 0.0, device=labels.device).scatter(1, labels, -1.0)
    return aten._log_softmax_backward_data(one_hot, log_softmax, 1, f32)


def tied_gradient(grad, x, tokens):
    return (grad.T @ x).float() + aten.embedding_dense_backward(x.float(), tokens, 512, -1, False)


def pool_gradient(grad, taps, x):
    steps = [2, 2], [1, 1], [1, 1]
    indices = torch.ops.prims._low_memory_max_pool_offsets_to_indices(taps, [3, 3], x.shape[2:], *steps)
    return aten.max_pool2d_with_indices_backward(grad, x, [3, 3], *steps, False, indices)


def with_any_batch(x):
    torch._dynamo.mark_dynamic(x, 0)
    return x


X, W = image(64, 64, 28, 28), meta(64, 64, 1, 1)
HEADS = meta(2, 8, 64, 64)
LOSS = head_and_loss, meta(4096, 256), meta(8192, 256), meta(4096, dtype=torch.int64)
PROGRAMS = {
    "prologue": (lambda x, w: F.conv2d(x.relu(), w), X, W),
    "strided_input": (
        lambda x, w: F.conv2d(x[:, :32].contiguous(memory_format=torch.channels_last), w),
        X,
        image(64, 32, 3, 3),
    ),
    "bias_grad": (lambda g, x: (g.T @ x, g.sum(0)), meta(16384, 768), meta(16384, 768)),
    "group_norm": (lambda x, w: F.conv2d(F.group_norm(x, 4), w), image(16, 64, 128, 128), W),
    "upsample": (lambda x: F.interpolate(x, (56, 56), mode="bilinear"), X),
    "upsample_conv": (
        lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2), w, padding=1),
        X,
        image(64, 64, 3, 3),
    ),
    "pooling": (lambda x, w: F.conv2d(x, w).relu().mean((2, 3)), X, W),
    "image_mean": (lambda x, w: F.conv2d(x, w, groups=64).relu().mean((2, 3)), X, image(64, 1, 1, 1)),
    "separable_pool": (lambda x: F.max_pool2d(x, 5, 1, 2), X),
    "max_pool_gradient": (pool_gradient, X, image(64, 64, 28, 28, dtype=torch.int8), image(64, 64, 56, 56)),
    "gather": (
        lambda x, order, w, ends: torch._grouped_mm(x[order], w.mT, ends),
        meta(512, 64, dtype=torch.bfloat16),
        meta(2048, dtype=torch.int64),
        meta(4, 64, 64, dtype=torch.bfloat16),
        meta(4, dtype=torch.int32),
    ),
    "norm_moments": (
        lambda x, w: F.conv2d(F.group_norm(F.conv2d(x, w), 4), w),
        image(1, 64, 512, 512),
        W,
    ),
    "conv3d": (F.conv3d, meta(2, 64, 8, 28, 28), meta(64, 64, 3, 3, 3)),
    "channels_last": (F.conv2d, with_any_batch(meta(*X.shape)), meta(64, 64, 3, 3)),
    "sdpa_mask": (
        lambda q: sdpa(q, q, q, torch.ones(64, 64, dtype=torch.bool, device=q.device).tril()),
        HEADS,
    ),
    "attention": (sdpa, HEADS, *[meta(2, 8, 512, 64)] * 2),
    "attention_persistent": (sdpa, *[meta(2, 8, 512, 64)] * 3),
    "attention_short": (sdpa, HEADS, HEADS, HEADS),
    "attention_decode": (sdpa, meta(2, 8, 1, 64), *[meta(2, 8, 512, 64)] * 2),
    "attention_backward": (attention_gradients, HEADS, meta(2, 8, 64, dtype=f32)),
    "head_norm": (lambda x, w: F.rms_norm((x @ w).view(-1, 4, 64), (64,)), meta(64, 64), meta(64, 256)),
    "cache_write": (
        lambda x, w, cache, at: cache.index_copy_(0, at, (x @ w).float()),
        meta(1, 64),
        meta(64, 64),
        meta(8, 64, dtype=torch.float32),
        meta(1, dtype=torch.int64),
    ),
    "input_norm": (lambda x, w: F.linear(F.rms_norm(x, (512,)), w), meta(1, 512), meta(512, 512)),
    "gqa": (shared_heads, HEADS, meta(2, 2, 64, 64)),
    "bmm_to_mm": (
        lambda x, w: torch.bmm(x.transpose(0, 1), w.expand(6, -1, -1)) + 1,
        meta(4, 6, 16),
        meta(16, 8),
    ),
    "experts": (
        lambda w, i, x: torch.bmm(w[i], x),
        meta(8, 32, 64),
        meta(2, dtype=torch.int64),
        meta(2, 64, 1),
    ),
    "log_softmax": LOSS,
    "block_reduction": LOSS,
    "loss_gradient": (loss_gradient, meta(4096, 8192, dtype=f32), meta(4096, 1, dtype=torch.int64)),
    "tied_embedding": (tied_gradient, meta(64, 512), meta(64, 32), meta(64, dtype=torch.int64)),
    "combine": (
        lambda rows, i: rows[i].view(4, 8, 64).sum(1),
        meta(32, 64),
        meta(32, dtype=torch.int64),
    ),
    "group_ends": (lambda chosen: chosen.histc(8, 0, 7).cumsum(0), meta(16, dtype=torch.int32)),
    "activation": (lambda x: (F.gelu(x), x.tanh()), X),
    "digamma": (torch.digamma, X),
    "shrink": (F.hardshrink, X),
    "linspace": (lambda x: torch.linspace(0, 1, 28, device=x.device) * x, X),
    "cat": (lambda x, w, v: F.conv2d(torch.cat([F.conv2d(x, w).relu(), x], 1), v), X, W, meta(8, 128, 1, 1)),
    "conv1d": (F.conv1d, meta(8, 64, 512), meta(64, 64, 3)),
    "conv_input": (
        lambda x, w: F.conv1d(F.gelu(F.group_norm(x, 512)), w),
        meta(8, 512, 3999),
        meta(512, 512, 3),
    ),
    "split_gradients": (gradients, X, X, image(64, 64, 3, 3)),
    "gradient_layout": (gradients, meta(*X.shape), X, image(64, 64, 3, 3)),
    "residual": (two_pre_norms, meta(8, 64), meta(8, 64)),
    "vector_norm": (lambda x: F.pad(F.normalize(x), (1, 1)), X),
    "channel_scale": (lambda x, s, w: x * F.conv2d(s, w).relu(), X, meta(64, 64, 1, 1), W),
    "rotary_table": (rotated, meta(4, 8, 64), meta(64, dtype=f32)),
    "shared_cast": (
        lambda x, w, v: (x.to(w.dtype) @ w, x.to(v.dtype) @ v),
        meta(64, 64, dtype=f32),
        meta(64, 64),
        meta(64, 64),
    ),
    "reduction_hint": (lambda x: F.layer_norm(x, (768,)), meta(8, 1214, 768)),
    "transpose_tiles": (lambda x: x.contiguous(memory_format=torch.channels_last), meta(16, 3, 512, 512)),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1), X),
    "index_division": (lambda x: x[:, None] + x, with_any_batch(meta(9, 64))),
    "pdl": (lambda x, w: F.linear(x.cumsum(0), w).softmax(-1), meta(4, 2048), meta(2048, 2048)),
}


def program_for(name):
    """A function, its arguments, and a context in which it takes that optimisation."""
    if name in PROGRAMS:
        only = {
            "pdl": "^skinny",
            "gqa": "no kernel",
            "prologue": "^implicit_gemm .*prologue$|^implicit_gemm 64x64x32$",
        }.get(name, "")
        return PROGRAMS[name], config.patch(mode="force", _only=only)
    for check in _selfcheck.CHECKS:
        if name in (check.label.split()[0], check.label.split()[-1]):
            return (check.compute, *check.operands("cpu")), check.selected()
    for pattern, *program in transformers_parts.catalogue(meta, 4 if name == "dequant" else 4096).values():
        if name == pattern:
            return program, config.patch(mode="force")
    raise LookupError(name)


def used(name, disable):
    (fn, *args), context = program_for(name)
    torch._dynamo.reset()
    with (
        context,
        config.patch(disable=disable),
        torch.no_grad(),
        decisions() as made,
        rewrites() as rows,
    ):
        code = testing.generated_code(fn, *args)
    return {name for row in (*made, *rows) for name in row.optimisations}, code


# test_regions.py runs sdpa_query. A backward pass, which the other two need, takes a real device.
@pytest.mark.parametrize(
    "name",
    [name for name in _optimisations.NAMES if name not in ("sdpa_query", "unused_logits", "logits_in_place")],
)
def test_each_is_reported_and_can_be_switched_off(name, monkeypatch):
    if name == "reduction_hint" and _compat.KEEPS_PADDED_NORMS_IN_REGISTERS:
        pytest.skip("stock does it by itself")
    if name == "shared_cast" and _compat.stock_shares_casts():
        pytest.skip("stock does it by itself")
    if name == "max_pool" and "triton_helpers.maximum(" not in used(name, name)[1]:
        pytest.skip("stock does it by itself")
    monkeypatch.setattr(_target, "may_time", lambda: name == "transpose_tiles")
    with (
        inductor_config.patch(force_layout_optimization=True)
        if name in PROGRAMS and name != "channels_last"
        else contextlib.nullcontext()
    ):
        (names_on, on), (names_off, off) = used(name, ()), used(name, name)
    assert name in names_on and name not in names_off
    assert on.partition("\n")[2] != off.partition("\n")[2]  # the first line numbers the graph


def test_with_all_off_the_code_is_stocks():
    def fn(x, w, q):
        y = F.conv2d(F.group_norm(x, 4), w)
        return F.hardshrink(F.gelu(y)).mean((2, 3)).digamma(), PROGRAMS["sdpa_mask"][0](q)

    def code(**settings):
        with config.patch(settings), torch.no_grad():
            return testing.generated_code(fn, image(16, 64, 128, 128), W, HEADS).partition("\n")[2]

    assert code(mode="force", disable=_optimisations.NAMES) == code(mode="off") != code(mode="force")


def test_each_strategy_and_pattern_is_listed():
    strategies = *matmul.STRATEGIES, *conv.STRATEGIES, *conv.WEIGHT_GRADIENT, *conv.STRIDED_DGRAD
    assert {strategy.NAME for strategy in strategies} == set(_optimisations.STRATEGIES)
    assert set(ATTENTION) == {name for name in _optimisations.REGIONS if name.startswith("attention")}
    assert ("prologue", *(pattern.NAME for pattern in PATTERNS)) == _optimisations.FUSIONS
    assert len(set(_optimisations.NAMES)) == len(_optimisations.NAMES)


def test_the_manual_has_each_name():
    manual = (Path(__file__).parents[1] / "docs/optimisations.md").read_text()
    assert [name for name in _optimisations.NAMES if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("value", ["gqa,cat", " cat  gqa ", ["gqa", "cat", "gqa"], {"cat", "gqa"}])
def test_the_forms_of_the_setting(value):
    before = _cache.stamp()
    with config.patch(disable=value):
        assert config.disable == ("cat", "gqa")
        assert _cache.stamp() != before
    assert config.disable == ()


@pytest.mark.parametrize(
    ("value", "message"),
    [("cat,gaq", "no optimisation is named 'gaq'; there are simple, .*, gqa,"), (True, "must be names")],
)
def test_a_wrong_name_gets_the_right_ones_and_changes_nothing(value, message):
    with pytest.raises(ValueError, match=message):
        config.disable = value
    assert config.disable == ()


def test_the_name_of_a_removed_optimisation_is_still_taken():
    with config.patch(disable="transposed_norm,cat"):
        assert config.disable == ("cat", "transposed_norm")


@pytest.mark.slow
def test_the_environment_sets_it():
    program = "from inductor_ext import config; print(*config.disable)"
    assert python("-c", program, INDUCTOR_EXT_DISABLE="PDL, cat") == "cat pdl\n"
