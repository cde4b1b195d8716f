"""The results of `attention_persistent`, which only a GPU of sm_90 can run."""

import pytest
import torch
from helpers.attention import added, check, mask, operands, random, sdpa, with_gradients
from helpers.gpu_attention import as_on_a_gpu
from helpers.support import DEVICE, INF, NAN, bf16, forced

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90"
    ),
]

NAME = "attention_persistent"
TILES = [f"{NAME} {tile}" for tile in ("256x64", "128x128")]


def grouped(q, k, v, seen=None):
    return sdpa(q, k, v, seen, enable_gqa=True)


@pytest.mark.parametrize(
    "sizes",
    [
        {"queries": 130, "keys": 70, "size": 40, "value_size": 24},
        {"queries": 197, "keys": 197, "size": 8, "batch": 70, "count": 6, "shared": 2},
        {"queries": 300, "keys": 500, "size": 128, "batch": 2, "dtype": bf16},
        {"queries": 100, "keys": 200, "size": 256},
        {"queries": 200, "keys": 130, "size": 264, "count": 1, "dtype": bf16},
    ],
)
def test_any_sizes(sizes):
    check(grouped, *operands(**sizes), only=NAME)


@pytest.mark.parametrize("only", TILES)
def test_is_causal_with_several_tiles_for_each_program(only):
    check(lambda q, k, v: sdpa(q, k, v, is_causal=True), *operands(900, 900, batch=9, count=11), only=only)


@pytest.mark.parametrize(
    ("kind", "only"),
    zip(["left", "causal left", "ends", "window", "documents", "scattered"], 3 * TILES, strict=True),
)
@pytest.mark.parametrize("form", [lambda seen: seen, added])
def test_masks(kind, only, form):
    keys = 779 if kind in ("left", "causal left", "documents") else 882  # the first has a narrow last step
    check(grouped, *operands(700, keys, batch=5, count=14), form(mask(kind, 700, keys, 5)), only=only)


@pytest.mark.parametrize("only", TILES)
def test_a_bias_for_each_head_under_a_mask(only):
    def biased(q, k, v, bias, seen):
        return sdpa(q, k, v, torch.where(seen, bias, -INF), scale=0.4)

    bias, seen = random(1, 2, 170, 131), mask("right", 170, 131, 2)
    check(biased, *operands(170, 131, batch=2), bias, seen, only=only, backend="efficient")


def test_a_tile_that_sees_no_key_gets_zeros_and_hidden_blocks_are_not_read():
    q, k, v = operands(600, 600, batch=40, count=4)
    steps = torch.arange(600, device=DEVICE)
    seen = (steps[:, None] >= 300) & (steps // 128 == 2)
    wanted = sdpa(q.double(), k.double(), v.double(), seen).half()
    k, v = (x.masked_fill(steps[:, None] // 128 != 2, NAN) for x in (k, v))
    with as_on_a_gpu(), forced(NAME):
        torch.testing.assert_close(torch.compile(sdpa)(q, k, v, seen), wanted, atol=1e-3, rtol=1e-3)


def test_dynamic_sizes_down_to_a_few_tokens():
    with as_on_a_gpu(), forced(NAME):
        compiled = torch.compile(sdpa, dynamic=True)
        for batch, queries, keys in ((3, 200, 330), (5, 7, 9), (80, 520, 640)):
            q, k, v = operands(queries, keys, size=32, batch=batch)
            for x in (q, k, v):
                torch._dynamo.mark_static(x, 3)
            seen = mask("causal", queries, keys, batch)
            wanted = sdpa(q.double(), k.double(), v.double(), seen).half()
            torch.testing.assert_close(compiled(q, k, v, seen), wanted, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("backend", ["cudnn", "efficient"])
def test_stocks_backward_pass_follows_it(backend):
    args = [x.requires_grad_() for x in operands(150, 170)]
    check(sdpa, *args, mask("causal", 150, 170), only=NAME, backend=backend, around=with_gradients)
