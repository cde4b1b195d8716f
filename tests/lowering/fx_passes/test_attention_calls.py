"""Which attention is found in a graph, and what is left of the code round it."""

import contextlib
import re

import pytest
import torch
from helpers.attention import (
    added,
    assert_close_to_float64,
    attention_rows,
    check,
    mask,
    operands,
    random,
    sdpa,
    with_gradients,
)
from helpers.gpu_attention import as_on_a_gpu
from helpers.support import DEVICE, INF, bf16, f32, forced, launches, meta, rewrites
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.fx_passes.pad_mm import pad_bmm
from torch.nn.attention import SDPBackend, sdpa_kernel

from inductor_ext import config, testing


def swin(q, k, v, bias, shift):
    scores = (q * 0.25) @ k.mT + bias
    scores = (scores.unflatten(0, (-1, 2)) + shift[:, None]).flatten(0, 1)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def t5(q, k, v, bias, padding):
    scores = q @ k.mT
    scores += bias + padding
    return scores.float().softmax(-1).type_as(scores) @ v


def gpt2(q, k, v, seen):
    scores = q @ k.mT / torch.full([], 4.0, dtype=q.dtype, device=q.device)
    lowest = torch.full([], torch.finfo(torch.float16).min, dtype=q.dtype, device=q.device)
    return torch.where(seen, scores, lowest).softmax(-1) @ v


def filled(q, k, v, seen):
    return (
        torch.einsum("bhqd,bhkd->bhqk", q, k).mul(0.3).masked_fill(~seen, -INF).softmax(-1, dtype=f32).to(v)
        @ v
    )


def bloom(q, k, v, slopes):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(slopes.baddbmm(q, k.mT, beta=0.5, alpha=0.25).softmax(-1), v)


def swin_v2(q, k, v, bias, logit_scale):
    q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
    return (q @ k.mT * logit_scale.clamp(max=4.6).exp() + bias).softmax(-1) @ v


def gemma2(q, k, v, padding, cap=2.0):
    scores = torch.tanh(q @ k.mT * 0.4 / cap) * cap
    return (scores + padding).softmax(-1, dtype=f32).to(v) @ v


WRITTEN_OUT = {
    swin_v2: lambda: (*operands(49, 49, batch=3), random(1, 2, 49, 49), random(2, 1, 1) + 1),
    gemma2: lambda: (*operands(20, 70, batch=2), added(mask("causal", 20, 70, 2), -65504.0)),
    swin: lambda: (
        *operands(49, 49, batch=4),
        random(2, 49, 49),
        added(mask("window", 49, 49, 2), -100.0)[:, 0],
    ),
    t5: lambda: (*operands(20, 70, batch=2), random(1, 2, 20, 70), added(mask("right", 20, 70, 2), -65504.0)),
    gpt2: lambda: (*operands(70, 70), mask("causal", 70, 70)),
    filled: lambda: (*operands(70, 70), mask("documents", 70, 70)),
    bloom: lambda: (*operands(20, 70), random(2, 1, 70)),
}


@pytest.mark.parametrize("fn", WRITTEN_OUT)
def test_attention_that_is_written_out(fn):
    check(fn, *WRITTEN_OUT[fn]())


def test_products_that_inductor_has_padded():
    product = torch.compiler.allow_in_graph(lambda *args: pad_bmm(*args))

    def padded(q, k, v):
        return product(product(q, k.mT, 7, 0, 7).softmax(-1), v, 7, 7, 0)

    check(padded, *(x[0] for x in operands(49, 49)))


@pytest.mark.parametrize(("fill", "kernels"), [(0.0, 1), (1.0, 0)])
def test_padding_is_passed_over_only_if_it_is_zeros(fill, kernels):
    def product(a, b):
        a, b = (torch.nn.functional.pad(x, (0, 7, 0, 7), value=fill) for x in (a, b))
        return a.bmm(b)[:, :-7][:, :, :-7]

    def padded(q, k, v):
        return product(product(q, k.mT).softmax(-1), v)

    check(padded, *(x[0] for x in operands(49, 49)), kernels=kernels)


def test_a_bias_that_is_repeated_over_the_batch_is_read_in_place():
    def windows(q, k, v, bias):
        return sdpa(q, k, v, bias.repeat(3, 1, 1, 1))

    check(windows, *operands(49, 49, batch=6), random(2, 2, 49, 49))
    with torch.no_grad():
        code = testing.generated_code(windows, *[meta(192, 2, 64, 32)] * 3, meta(64, 2, 64, 64))
    assert len(launches(code)) == 1


@pytest.mark.parametrize(("least", "rows"), [(0, 1), (3, 200)])
def test_a_padding_mask_that_is_spread_over_the_queries_keeps_one_row(least, rows):
    def spread(q, k, v, padding):
        positions = (torch.arange(q.shape[2], device=q.device) + 0)[None, None, :, None]
        return sdpa(q, k, v, padding.new_ones(()) & (positions >= least) & padding)

    with torch.no_grad():
        code = testing.generated_code(
            spread, *[meta(5, 2, 200, 32)] * 3, meta(5, 1, 1, 200, dtype=torch.bool)
        )
        assert re.search(rf"\(\(5, 1, {rows}, 7\), .*int32", code)
        if not least:
            check(spread, *operands(70, 90, batch=2), mask("right", 70, 90, 2), only=r"^attention \d")


EACH_KERNEL = pytest.mark.parametrize(
    ("only", "queries"), [(r"^attention \d", 70), ("attention_short", 30), ("attention_decode", 2)]
)


@EACH_KERNEL
def test_a_cap_and_a_scale_for_each_head_in_each_kernel(only, queries):
    def fn(q, k, v, scale, seen):
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
        scores = 3 * (scale * (q @ k.mT)).tanh()
        return scores.masked_fill(~seen, -INF).softmax(-1) @ v

    args = operands(queries, 150, batch=2, count=4, shared=2)
    check(fn, *args, random(2, 4, 1, 1) / 4, mask("causal", queries, 150, 2), only=only)


def test_a_cap_takes_scores_that_overflow_its_exponential():
    q, k, v = operands(20, 70)
    check(lambda q, k, v: (50 * (q @ k.mT).tanh()).softmax(-1) @ v, q * 30, k * 30, v)


@pytest.mark.parametrize(
    "scores",
    [
        lambda s, one, many: (s + many).tanh(),
        lambda s, one, many: s.tanh().tanh(),
        lambda s, one, many: (s + many) * one + many,
        lambda s, one, many: s.tanh() * one + many,
        lambda s, one, many: s * one * one + many,
        lambda s, one, many: s * many + many,
        lambda s, one, many: s.tanh() * 1000,
    ],
)
def test_caps_and_scales_in_other_places_stay_with_stock(scores):
    def fn(q, one, many):
        return scores(q @ q.mT, one, many).softmax(-1) @ q

    _, rows = code_and_rows(fn, meta(2, 4, 64, 64), meta(4, 1, 1), meta(4, 1, 64))
    assert not any(row.ours for row in rows)


@EACH_KERNEL
def test_a_mask_that_is_updated_between_two_calls(only, queries):
    def fn(q, k, v, seen):
        seen = seen.roll(1, -1)
        first = sdpa(q, k, v, seen)
        seen[..., torch.arange(0, 150, 3, device=q.device)] = True
        return sdpa(first, k, v, seen)

    check(fn, *operands(queries, 150), mask("ends", queries, 150), only=only, kernels=2)


@EACH_KERNEL
@pytest.mark.parametrize("fill", [-INF, -65504.0])
def test_a_boolean_mask_removes_the_nan_that_it_hides(only, queries, fill):
    def fn(q, k, v, bias, seen):
        return (q @ k.mT / 4 + bias).masked_fill(~seen, fill).softmax(-1) @ v

    seen = mask("causal", queries, 150)
    bias = random(2, queries, 150).masked_fill(~seen, torch.nan)
    check(fn, *operands(queries, 150), bias, seen, only=only)


@EACH_KERNEL
@pytest.mark.parametrize("boolean", [False, True])
def test_keys_that_a_finite_mask_hides_count_if_another_hides_the_rest(only, queries, boolean):
    def fn(q, k, v, early, late):
        scores = (q @ k.mT / 64).masked_fill(~early, -65504.0)
        return (scores.masked_fill(~late, -INF) if boolean else scores + late).softmax(-1) @ v

    early = (torch.arange(200, device=DEVICE) < 10).repeat(queries, 1)
    late = mask("left", queries, 200)
    check(fn, *operands(queries, 200), early, late if boolean else added(late), only=only)


def test_a_boolean_that_is_added_to_a_bias_counts_as_a_number():
    args = *operands(20, 70, batch=2), random(1, 2, 20, 70), mask("right", 20, 70, 2)
    check(lambda q, k, v, bias, flags: sdpa(q, k, v, bias + flags), *args)


def test_a_boolean_that_is_added_is_no_mask():
    def fn(q, same_segment):
        return (q @ q.mT + same_segment).softmax(-1) @ q

    _, (row,) = code_and_rows(fn, meta(2, 4, 64, 64), meta(64, 64, dtype=torch.bool))
    assert "added to the scores as a number" in row.reason


@pytest.mark.parametrize("one", [lambda b: b.view(-1, 2, 1, 64), lambda b: b[::4]], ids=["sequence", "row"])
def test_a_dynamic_size_of_one_that_is_broadcast(one):
    bias = meta(2, 64)
    torch._dynamo.maybe_mark_dynamic(bias, 0)
    _, rows = code_and_rows(lambda q, b: (q @ q.mT + one(b)).softmax(-1) @ q, meta(3, 2, 64, 64), bias)
    assert ["may be broadcast" in row.reason for row in rows] == [True]


@pytest.mark.parametrize("dtype", [torch.bool, bf16])
def test_a_dynamic_length_with_a_class_token(dtype):
    def fn(x, token):
        q = torch.cat([token, x], 2)
        places = torch.arange(q.shape[2], device=q.device)
        return sdpa(q, q, q, (places[:, None] - places).clamp(max=0).to(dtype))

    x = meta(2, 4, 300, 64)
    torch._dynamo.mark_dynamic(x, 2)
    _, rows = code_and_rows(fn, x, meta(2, 4, 1, 64))
    assert [row.ours for row in rows] == [True]


def test_values_must_stay_as_long_as_the_keys():
    q, k, v = operands(20, 70)
    for x in k, v:
        torch._dynamo.mark_dynamic(x, 2)
    compiled = torch.compile(lambda *args: sdpa(*args, mask("right", 1, 1)))
    with as_on_a_gpu("efficient"), forced(r"^attention \d"):
        compiled(q, k, v)
        with pytest.raises(RuntimeError):
            compiled(q, k, operands(20, 90)[2])


def test_a_row_that_has_only_the_lowest_float_gets_no_gradient():
    q, k, v = (x.requires_grad_() for x in operands(40, 40, dtype=bf16))
    seen = mask("causal", 40, 40) & mask("left", 40, 40).flip(-1).logical_not()
    is_padding = ~seen.any(-1, keepdim=True)
    with as_on_a_gpu("efficient"), forced("attention"):
        result = torch.compile(sdpa)(q, k, v, added(seen, torch.finfo(bf16).min, bf16))
        gradients = torch.autograd.grad(result, (q, k, v), is_padding.expand_as(result).to(bf16))
    assert is_padding.any() and not any(x.any() for x in gradients)


def test_layers_that_each_compute_the_same_bias():
    def fn(q, k, v, bias):
        return sdpa(sdpa(q, k, v, bias.tanh()), k, v, bias.tanh())

    check(fn, *operands(16, 24), random(1, 2, 16, 24), kernels=2)


def test_the_math_backend():
    def fn(q, k, v, bias):
        return sdpa(q, k, v, bias.mT)  # no fused kernel reads such a mask

    with config.patch(disable="sdpa_mask"):
        check(fn, *operands(20, 70), random(2, 70, 20))


def test_a_row_of_no_keys_is_nan_after_a_plain_softmax():
    seen = mask("causal", 70, 70)
    seen[..., 5, :] = False
    check(filled, *operands(70, 70), seen, only=r"^attention \d")


def code_and_rows(fn, *args, arch="sm_90", dynamic=False, **settings):
    with config.patch(settings), torch.no_grad(), rewrites() as made:
        code = testing.generated_code(fn, *args, arch=arch, dynamic=dynamic)
    return code, attention_rows(made)


def layers(x, seen):
    for _ in range(3):
        q, k, v = (part.unflatten(-1, (4, 64)).transpose(1, 2) for part in x.chunk(3, -1))
        x = sdpa(q, k, v, seen).transpose(1, 2).flatten(2).repeat(1, 1, 3).cumsum(1)
    return x


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_layers_share_a_mask_that_is_never_stored_whole(arch):
    def fn(x, lengths):
        steps = torch.arange(1000, device=x.device)
        return layers(x, ((steps <= steps[:, None]) & (steps < lengths[:, None, None]))[:, None])

    code, rows = code_and_rows(fn, meta(2, 1000, 768), meta(2, dtype=torch.int64), arch=arch)
    assert [row.winner.split()[0] for row in rows] == ["attention" + "_persistent" * (arch == "sm_90")] * 3
    assert not re.search(r"empty_strided_cuda\(\([^)]*1000, 1000\)", code)
    assert len(re.findall(r"empty_strided_cuda\(\(2, 1000, 32\).*int32", code)) == 1
    assert ".item()" not in code


@pytest.mark.parametrize("tokens", [197, 600])
def test_heads_are_read_and_stored_where_the_products_have_them(tokens):
    def fn(x):
        q, k, v = x.unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        return sdpa(q, k, v).transpose(1, 2).flatten(2)

    assert launches(code_and_rows(fn, meta(8, tokens, 768))[0]) == ["template"]


def like_multihead_attention(x):
    """It copies the projection once, with Q, K and V apart, and takes three views of each."""
    tokens, batch, _ = x.shape
    packed = (x + 1).unflatten(-1, (3, -1)).movedim(2, 0).contiguous()
    q, k, v = (it.view(tokens, batch * 4, -1).transpose(0, 1).view(batch, 4, tokens, -1) for it in packed)
    return sdpa(q, k, v)


def test_a_stack_of_views_is_read_in_place():
    assert launches(code_and_rows(like_multihead_attention, meta(197, 8, 768))[0]) == [
        "pointwise",
        "template",
    ]
    check(like_multihead_attention, random(19, 3, 192))
    torch._dynamo.mark_dynamic(x := random(19, 3, 192), (0, 1))
    check(like_multihead_attention, x, dynamic=None)


def test_a_view_that_has_no_strides_is_still_copied():
    def fn(x):
        q = (x + 1).contiguous().transpose(1, 2).reshape(2, 2, 18, 16)
        return sdpa(q, q, q)

    check(fn, random(2, 6, 6, 16))


def test_a_decoding_step_joins_the_chain_of_dependent_launches():
    def fn(q, cache, filled):
        seen = torch.arange(2048, device=q.device) < filled
        k, v = (x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in cache)
        return sdpa(q, k, v, seen[None, None, None])

    args = meta(1, 32, 1, 64), meta(2, 1, 8, 2048, 64), meta(1, dtype=torch.int64)
    code, (row,) = code_and_rows(fn, *args)
    assert row.winner.startswith("attention_decode") and "GROUP: tl.constexpr = 4" in code
    assert launches(code) == ["pointwise", "template", "template"]
    assert code.count("overlap.await_earlier()") == 2
    assert code.index("overlap.await_earlier()") < code.index("overlap.admit_next()")
    assert "overlap.await_earlier()" not in code_and_rows(fn, *args, disable="pdl")[0]


def test_a_cache_is_read_after_its_update_and_before_the_next():
    def fn(q, k, v, new, place):
        seen = (torch.arange(k.shape[2], device=q.device) <= place)[None]
        k.index_copy_(2, place, new)
        first = sdpa(q, k, v, seen)
        k.index_copy_(2, place, -new)
        return first, sdpa(first, k, v, seen)

    args = *operands(1, 40), random(1, 2, 1, 16) * 3, torch.tensor([2], device=DEVICE)
    check(fn, *args, kernels=2)


@pytest.mark.parametrize(
    ("only", "sizes"),
    [(r"^attention \d", [(3, 70, 90), (2, 9, 140)]), ("attention_decode", [(3, 1, 50), (2, 1, 400)])],
)
def test_dynamic_sizes_compile_once(only, sizes):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(sdpa, backend=counter, fullgraph=True)
    with as_on_a_gpu(), forced(only), rewrites() as made:
        for batch, queries, keys in sizes:
            args = *operands(queries, keys, batch=batch), mask("causal", queries, keys, batch)
            for x, dimensions in zip(args, ([0, 2], [0, 2], [0, 2], [0, 2, 3]), strict=True):
                for dimension in dimensions:
                    torch._dynamo.maybe_mark_dynamic(x, dimension)
            assert_close_to_float64(sdpa, args, compiled(*args))
    assert counter.frame_count == 1 and [row.ours for row in attention_rows(made)] == [True]


def test_a_growing_cache_gets_more_programs():
    q, cache = meta(1, 8, 1, 64), meta(1, 8, 40, 64)
    torch._dynamo.mark_dynamic(cache, 2)
    code, _ = code_and_rows(sdpa, q, cache, cache)
    assert re.search(r"^ +splits = .*ks0", code, re.M)


def any_length(x, most=None):
    torch._dynamo.mark_dynamic(x, 2, **({"min": 2, "max": most} if most else {}))
    return x


def with_its_logsumexp(q):
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, None, True)[:2]


def weights_too(q):
    weights = (q @ q.mT).softmax(-1)
    return weights @ q, weights


@pytest.mark.parametrize(
    ("fn", "x", "arch", "reason"),
    [
        (lambda q: sdpa(q, q, q, dropout_p=0.1), meta(2, 4, 64, 64), "sm_90", "dropout"),
        (lambda q: sdpa(q, q, q), meta(2, 4, 64, 256, dtype=f32), "sm_90", "no kernel that is switched on"),
        (with_its_logsumexp, meta(2, 4, 64, 64, dtype=f32), "sm_90", "not all float16"),
        (lambda q: sdpa(q, q, q), meta(2, 4, 64, 520), "sm_90", "no multiple of 8 up to 512"),
        (lambda q: sdpa(q, q, q), meta(2, 4, 2048, 64), "sm_90", "its sequences are long"),
        (lambda q: sdpa(q, q, q), any_length(meta(2, 4, 99, 64)), "sm_80", "may become so"),
        (weights_too, meta(2, 4, 64, 64), "sm_90", "read elsewhere"),
    ],
)
def test_what_stays_with_stock_has_a_reason(fn, x, arch, reason):
    code, (row,) = code_and_rows(fn, x, arch=arch)
    assert not row.ours and reason in row.reason and "fused_attention" not in code


def test_a_dynamic_length_with_a_low_bound_is_taken():
    _, (row,) = code_and_rows(lambda q: sdpa(q, q, q), any_length(meta(2, 4, 99, 64), most=512))
    assert row.ours


def test_a_dynamic_length_that_is_long_already_is_taken_unless_cudnn_has_it():
    _, (wide,) = code_and_rows(lambda q: sdpa(q, q, q), any_length(meta(1, 1, 2000, 512)))
    _, (narrow,) = code_and_rows(lambda q: sdpa(q, q, q), any_length(meta(1, 1, 2000, 64)))
    assert (wide.ours, narrow.ours) == (True, False)


@pytest.mark.parametrize("inside", [False, True])
def test_a_choice_by_sdpa_kernel_is_obeyed_in_both_passes(inside):
    def chosen(is_here):
        return sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION) if is_here else contextlib.nullcontext()

    def fn(*args):
        with chosen(inside):
            return sdpa(*args)

    args = *(x.requires_grad_() for x in operands(16, 16)), mask("causal", 16, 16)
    with as_on_a_gpu(), forced(), rewrites() as made:
        with chosen(not inside):
            result = torch.compile(fn, fullgraph=True)(*args)
        result.sum().backward()
    assert [row.reason for row in attention_rows(made)] == [
        "attention: `sdpa_kernel` decides which kernel runs"
    ] * 2


def test_gradients_under_autocast_and_checkpointing():
    def fn(q, k, v, seen):
        with torch.autocast(q.device.type, bf16):
            return torch.utils.checkpoint.checkpoint(sdpa, q, k, v, seen, use_reentrant=False).float()

    args = *(x.float().requires_grad_() for x in operands(30, 40, dtype=bf16)), mask("causal", 30, 40)
    with as_on_a_gpu():
        wanted = with_gradients(fn)(*args)
        with forced("attention"), rewrites() as made:
            got = with_gradients(torch.compile(fn, fullgraph=True))(*args)
    torch.testing.assert_close(got, wanted, atol=2**-6, rtol=2**-6)
    *forward, backward = made
    assert backward.ours and len(forward) == 2
    assert all(row.ours or row.reason.endswith("replays its random state") for row in forward)


@pytest.mark.parametrize(
    "spoil",
    [
        # On a GPU, stock's cuDNN op ends the process.
        pytest.param(lambda q, k, v, seen: (q, k[..., :8], v, seen), marks=pytest.mark.interpreter),
        lambda q, k, v, seen: (q, k.float(), v, seen),
        lambda q, k, v, seen: (q, k, v, seen[..., :5]),
        lambda q, k, v, seen: (q, k, v, seen.int()),
    ],
)
def test_invalid_arguments_raise_what_they_do_without_us(spoil):
    def error(mode):
        torch._dynamo.reset()
        with as_on_a_gpu(), forced(), config.patch(mode=mode), pytest.raises(RuntimeError) as raised:
            torch.compile(sdpa)(*spoil(*operands(16, 16), mask("causal", 16, 16)))
        return type(raised.value), str(raised.value).splitlines()[0]

    assert error("force") == error("off")
