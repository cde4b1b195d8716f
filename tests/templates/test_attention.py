"""The results of the attention kernels."""

import pytest
import torch
from helpers.attention import added, attention_rows, check, mask, operands, random, sdpa, with_gradients
from helpers.gpu_attention import as_on_a_gpu
from helpers.support import DEVICE, INF, NAN, bf16, forced, rewrites, slow

from inductor_ext import testing

FLASH, SHORT, DECODE = r"^attention \d", "attention_short", "attention_decode"


def grouped(q, k, v, seen=None):
    return sdpa(q, k, v, seen, enable_gqa=True)


def causal(q, k, v):
    return sdpa(q, k, v, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(
    ("only", "sizes"),
    [
        (FLASH, {"queries": 130, "keys": 70, "size": 40, "value_size": 24}),
        (FLASH, {"queries": 20, "keys": 40, "size": 264, "count": 1, "dtype": bf16}),
        (SHORT, {"queries": 70, "keys": 197, "size": 24, "count": 4, "shared": 2}),
        ("attention_short 64 of 256", {"queries": 300, "keys": 49, "size": 8, "count": 1}),
        (DECODE, {"queries": 1, "keys": 300, "size": 80, "count": 6, "shared": 2, "dtype": bf16}),
        (DECODE, {"queries": 3, "keys": 90, "batch": 4, "count": 4}),
    ],
)
def test_any_sizes(only, sizes):
    check(grouped, *operands(**sizes), only=only)


@pytest.mark.parametrize(
    ("only", "queries", "keys"), [(FLASH, 200, 200), (FLASH, 70, 150), (SHORT, 80, 50), (DECODE, 4, 200)]
)
def test_is_causal(only, queries, keys):
    check(causal, *operands(queries, keys, count=1), only=only)


@pytest.mark.parametrize("kind", ["left", "causal left", "ends", *slow("window", "documents", "scattered")])
def test_boolean_masks(kind):
    check(grouped, *operands(200, 330, batch=2, count=1), mask(kind, 200, 330, 2), only=FLASH)


@pytest.mark.parametrize("form", [lambda seen: seen, added])
def test_a_mask_with_wider_steps(form):
    args = *operands(150, 330, size=72, count=1), form(mask("left", 150, 330))
    check(grouped, *args, only="attention 128x128 w8 s3")


@pytest.mark.parametrize("kind", ["left", "ends"])
def test_a_row_of_bias_for_each_sequence_with_hidden_keys(kind):
    bias = random(2, 1, 1, 330) * (torch.arange(330, device=DEVICE) < 256) + added(mask(kind, 70, 330, 2))
    args = needing_gradients(*operands(70, 330, batch=2, count=1))
    check(sdpa, *args, bias, only=FLASH, around=with_gradients)


def test_a_sequence_whose_row_of_the_mask_is_all_the_lowest_float_gets_the_mean():
    q, k, v = operands(70, 200, dtype=bf16)
    lowest = torch.full((1, 1, 1, 200), torch.finfo(bf16).min, dtype=bf16, device=DEVICE)
    with as_on_a_gpu("efficient"), forced(FLASH):
        got = torch.compile(sdpa)(q, k, v, lowest)
    torch.testing.assert_close(got, v.float().mean(2, keepdim=True).to(bf16).expand_as(got))


@pytest.mark.parametrize("form", [lambda seen: seen, added])
@pytest.mark.parametrize(("kind", "queries"), [("right", 1), ("window", 2)])
def test_decoding_under_a_mask(kind, queries, form):
    args = operands(queries, 700, batch=2, count=2, shared=1)
    (winner,) = check(grouped, *args, form(mask(kind, queries, 700, 2)), only=f"{DECODE} 16x64")
    assert not winner.endswith("split 1")


@pytest.mark.parametrize("form", [lambda seen: seen, added])
def test_decoding_with_a_program_for_each_step(form):
    args = *operands(1, 384, count=2, shared=1), form(mask("right", 1, 384))
    with torch.no_grad():
        code = testing.generated_code(grouped, *args)
    assert "attention_decode" in code and "for done in" not in code
    check(grouped, *args, only=f"{DECODE} 16x128 s3 split 3")


@pytest.mark.parametrize(("only", "queries"), [(FLASH, 70), (SHORT, 70), (DECODE, 2)])
def test_a_bias_for_each_head_under_a_mask(only, queries):
    def biased(q, k, v, bias, seen):
        return sdpa(q, k, v, torch.where(seen, bias, -INF), scale=0.4)

    bias, seen = random(1, 2, queries, 131), mask("right", queries, 131, 2)
    check(biased, *operands(queries, 131, batch=2), bias, seen, only=only, backend="efficient")


@pytest.mark.parametrize(("only", "queries"), [(FLASH, 70), (SHORT, 70), (DECODE, 1)])
@pytest.mark.parametrize("hidden", [False, -INF, torch.finfo(bf16).min])
def test_a_query_that_sees_no_key_gets_what_the_math_backend_gives(only, queries, hidden):
    seen = mask("causal", queries, 200, 2)
    seen[0, :, :66] = False
    seen = seen if hidden is False else added(seen, hidden, bf16)
    q, k, v = operands(queries, 200, batch=2, dtype=bf16)
    with as_on_a_gpu("efficient"), forced(only), rewrites() as made:
        got = torch.compile(sdpa)(q, k, v, seen)
    assert [row.ours for row in attention_rows(made)] == [True]
    wanted = (
        v[0].float().mean(1, keepdim=True) if hidden == torch.finfo(bf16).min else 0 * v[0, :, :1].float()
    )
    torch.testing.assert_close(got[0, :, :66], wanted.to(bf16).expand_as(got[0, :, :66]))


@pytest.mark.parametrize(("only", "queries"), [(FLASH, 64), (DECODE, 1)])
@pytest.mark.parametrize("form", [lambda seen: seen, added])
def test_hidden_blocks_are_not_read(only, queries, form):
    keys = 400 if DEVICE == "cpu" else 8400  # more than a decoding kernel's programs take in one step
    q, k, v = operands(queries, keys)
    seen = (torch.arange(keys, device=DEVICE) // 64 == 2).view(1, 1, 1, -1)
    wanted = sdpa(q.double(), k.double(), v.double(), seen).half()
    k, v = (x.masked_fill(~seen.mT, NAN) for x in (k, v))
    with as_on_a_gpu(), forced(only):
        torch.testing.assert_close(torch.compile(sdpa)(q, k, v, form(seen)), wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("only", "queries"), [(FLASH, 20), (SHORT, 20), (DECODE, 2)])
def test_nan_in_what_is_seen_reaches_the_result(only, queries):
    q, k, v = operands(queries, 150, count=3)
    q[0, 0, 1, 3], k[0, 1, 140, 0], v[0, 2, 70, 5] = NAN, NAN, NAN
    check(sdpa, q, k, v, only=only)


def needing_gradients(*tensors):
    return [x.requires_grad_() for x in tensors]


@pytest.mark.parametrize(
    ("backend", "kind", "shared"),
    [("cudnn", "causal", 1), ("efficient", "documents", 2), ("efficient", "left", 2)],
)
def test_gradients_under_a_mask(backend, kind, shared):
    args = needing_gradients(*operands(170, 200, size=24, shared=shared))
    winners = check(grouped, *args, mask(kind, 170, 200), backend=backend, kernels=2, around=with_gradients)
    assert winners[1].startswith("attention_backward")


def test_the_gradient_of_a_bias():
    args = needing_gradients(*operands(70, 83, batch=2), random(1, 2, 70, 83))
    check(sdpa, *args, kernels=2, around=with_gradients)


def test_gradients_under_a_mask_and_is_causal():
    def both(q, k, v, bias):
        return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, is_causal=True)[0]

    args = needing_gradients(*operands(200, 200, count=1))
    bias = added(mask("right", 200, 200)).expand(-1, -1, 200, -1)
    with as_on_a_gpu():
        wanted = with_gradients(both)(*args, bias)
        with forced("attention"), rewrites() as made:
            got = with_gradients(torch.compile(both))(*args, bias)
    assert [row.ours for row in attention_rows(made)] == [True, True]
    torch.testing.assert_close(got, wanted, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize(("only", "backend"), [(SHORT, "efficient"), (FLASH, "cudnn"), ("backward", "cudnn")])
def test_each_pass_works_with_stocks_other_pass(only, backend):
    args = needing_gradients(*operands(50, 70))
    check(sdpa, *args, mask("causal", 50, 70), only=only, backend=backend, around=with_gradients)
