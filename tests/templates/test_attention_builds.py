"""The likely winners among the attention kernels build without spills, and read their operands in vectors."""

import itertools
import re

import pytest
import torch
from helpers import offline
from helpers.rehearsal import Rehearsal
from helpers.support import INF, f32, kernel_sources, meta, slow

from inductor_ext import _compat, config, testing
from inductor_ext.problem.device import MODELS

aten = torch.ops.aten


def forward(q, k, bias=None):
    return torch.nn.functional.scaled_dot_product_attention(q, k, k, bias, enable_gqa=True)


def capped(q, k, scale, seen):
    return (50 * (q @ k.mT * scale).tanh()).masked_fill(~seen, -INF).softmax(-1) @ k


def backward(x, logsumexp, seen):
    bias = torch.where(seen, 0.0, -INF).to(x.dtype).expand(-1, x.shape[1], -1, -1)
    unused = logsumexp.new_empty((), dtype=torch.int64)
    return aten._scaled_dot_product_efficient_attention_backward(
        x, x, x, x, bias, x, logsumexp, unused, unused, 0.0, [True, True, True, False]
    )[:3]


def heads(batch, count, length, size):
    return meta(batch, length, count, size).transpose(1, 2)


def seen(*size):
    return meta(*size, dtype=torch.bool)


def growing(x, dimension):
    torch._dynamo.mark_dynamic(x, dimension)
    return x


CALLS = {
    "short": (forward, heads(64, 12, 197, 64), heads(64, 12, 197, 64)),
    "biased": (forward, heads(64, 12, 197, 64), heads(64, 12, 197, 64), meta(1, 12, 197, 197)),
    "window": (forward, heads(4096, 3, 49, 32), heads(4096, 3, 49, 32), meta(1, 3, 49, 49)),
    "prefill": (forward, heads(4, 32, 4100, 128), heads(4, 8, 4100, 128), seen(4, 1, 4100, 4100)),
    "padded": (forward, heads(4, 8, 2048, 64), heads(4, 8, 2048, 64), meta(4, 1, 2048, 2048)),
    "capped": (capped, heads(4, 8, 2048, 256), heads(4, 8, 2048, 256), meta(8, 1, 1), seen(4, 1, 2048, 2048)),
    "decode": (
        forward,
        heads(4, 32, 1, 64),
        growing(heads(4, 8, 300, 64), 2),
        growing(seen(4, 1, 1, 300), 3),
    ),
    "backward": (backward, heads(4, 32, 4096, 64), meta(4, 32, 4096, dtype=f32), seen(4, 1, 4096, 4096)),
}


def sources_of(fn, *args, arch="sm_90"):
    with torch.no_grad():
        return kernel_sources(testing.generated_code(fn, *args, arch=arch), "tem")


@pytest.mark.parametrize("target", ["sm_90", *slow("sm_90 attention_persistent", "sm_80", "sm_100")])
@pytest.mark.parametrize(
    "call", ["biased", "decode", "backward", *slow("short", "window", "prefill", "padded", "capped")]
)
def test_the_first_plan(call, target):
    """The target is an architecture, then what is switched off."""
    arch, *disabled = target.split()
    if (call, arch, _compat.TORCH) == ("biased", "sm_100", (2, 14)):
        pytest.skip("under torch 2.14, `attention_short` spills 152 bytes here")
    with config.patch(disable=disabled):
        sources = sources_of(*CALLS[call], arch=arch)
    assert len(sources) == (2 if call in ("decode", "backward") else 1)
    for source, figures in zip(sources, offline.build_all(arch, sources), strict=True):
        assert "error" not in figures, figures
        assert figures["shared"] <= MODELS[arch].shared_per_program
        assert (figures["spilled"] <= offline.SPILL_LIMIT, figures["warnings"]) == (True, []), figures[
            "spilled"
        ]
        assert "cp.async" in figures["ptx"] or " in range(" not in source
        assert len(re.findall(r"ld\.global\S*\.b16", figures["ptx"])) <= 8


@pytest.mark.parametrize("case", [(64, 90), *slow((128, 90), (64, 80), (64, 89), (64, 100))], ids=str)
def test_float32_takes_three_products_in_tf32(case):
    size, arch = case[0], f"sm_{case[1]}"
    x = heads(4, 8, 1000, size).float()
    (figures,) = offline.build_all(arch, sources_of(forward, x, x, seen(4, 1, 1000, 1000), arch=arch))
    assert "error" not in figures, figures
    assert figures["shared"] <= MODELS[arch].shared_per_program
    assert figures["spilled"] <= offline.SPILL_LIMIT, figures["spilled"]
    assert "cvt.rna.tf32.f32" in figures["ptx"]


@pytest.mark.parametrize(
    "case", [(64, "256x64", True), *slow((64, "128x128", False), (512, "128x32", True))], ids=str
)
def test_the_persistent_kernel_takes_every_block_that_is_seen_once(case):
    size, tile, causal = case

    def attend(q, k):
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, is_causal=causal)

    count, length, programs, step = 7, 600, 5, int(tile.partition("x")[2])
    with config.patch(effort="full", _only=f"attention_persistent {tile}"):
        (build,) = offline.build_all("sm_90", sources_of(attend, *[heads(1, count, length, size)] * 2))
    taken = [pair for i in range(programs) for pair in Rehearsal(build["ttgir"], i, programs).products]
    places = itertools.product(
        range(count), range(0, length, 64), range(0, length, step), range(0, size, 256)
    )
    wanted = [
        (((head, row, 0), (head, key, 0)), (None, (head, key, column)))
        for head, row, key, column in places
        if key < row + 64 or not causal
    ]
    scores, sums = ([pair for pair in taken if bool(pair[0]) == of_queries] for of_queries in (True, False))
    assert sorted(scores) == sorted(pair for pair, _ in wanted)
    assert sorted(value for _, value in sums) == sorted(value for _, (_, value) in wanted)


@pytest.mark.filterwarnings("error:inductor_ext")
def test_an_operand_with_more_dimensions_than_tma_has_is_copied():
    def attend(x):
        x = x.permute(3, 2, 1, 0, 4, 5)
        return (x @ x.mT).softmax(-1) @ x

    with config.patch(_only="attention_persistent"):
        (source,) = sources_of(attend, meta(2, 3, 4, 5, 100, 32))
    assert re.findall(r"make_tensor_descriptor\(.*?, (\[.*?\])", source) == ["[120, 100, 32]"] * 3


def test_a_shared_bias_is_loaded_in_vectors_and_the_last_keys_get_a_narrower_step():
    (source,) = sources_of(*CALLS["biased"])
    assert "bias_columns" in source and ".slice(0, 32)" in source


def test_a_row_of_bias_is_added_in_base_2():
    x = heads(2, 4, 512, 64)
    (source,) = sources_of(forward, x, x, meta(2, 1, 1, 512))
    assert "tl.exp2((top - higher)" not in source and "tl.exp2(top - higher)" in source


def test_rows_that_are_not_aligned_keep_the_kernels_without_tma():
    def attend(x):
        return (x @ x.mT).softmax(-1) @ x

    (source,) = sources_of(attend, meta(2, 4, 512, 67)[..., :64])
    assert "make_tensor_descriptor" not in source and "tl.dot" in source
