"""Attention in float32, which must be as exact as PyTorch's memory-efficient kernel."""

import pytest
import torch
from helpers.attention import added, attention_rows, check, mask, operands, random, sdpa
from helpers.gpu_attention import as_on_a_gpu
from helpers.support import INF, f32, rewrites, slow

from inductor_ext import config
from inductor_ext.autotune.benchmark.timer import Timing


@pytest.mark.parametrize("size", [24, *slow(64, 128)])
@pytest.mark.parametrize("causal", [False, True])
def test_without_a_mask(size, causal):
    check(lambda *qkv: sdpa(*qkv, is_causal=causal), *operands(70, 70, size, dtype=f32))


@pytest.mark.parametrize("hidden", [None, -INF, torch.finfo(f32).min])
def test_with_a_mask(hidden):
    seen = mask("causal left", 70, 150, batch=2)
    given = seen if hidden is None else added(seen, hidden, f32)
    check(sdpa, *operands(70, 150, batch=2, dtype=f32), given)


def test_with_a_bias():
    check(sdpa, *operands(33, 40, dtype=f32), random(1, 2, 33, 40, dtype=f32))


def test_it_passes_verification(clock):
    clock.times = lambda name: Timing(*[100 if name == "stock" else 50] * 2, 10)
    with as_on_a_gpu(), config.patch(mode="auto", effort="quick", _only=""), rewrites() as made:
        torch.compile(sdpa)(*operands(70, 70, dtype=f32))
    (row,) = attention_rows(made)
    assert row.winner.startswith("attention ") and not row.refusals
