"""Projections of one tensor in one launch."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import offline
from helpers import transformers_parts as parts
from helpers.support import DEVICE, bf16, decisions, kernel_sources, launches, matches_eager, merged, meta
from helpers.support import quarters as q

from inductor_ext import config, testing


@pytest.mark.parametrize("widths", [(64, 64, 64), (128, 32, 16)])
def test_with_biases(widths):
    made = merged(
        "shared_input", parts.projections, q(2, 19, 40), *(q(n, 40) for n in widths), *map(q, widths)
    )
    assert len({decision.winner for decision in made}) == 1


@pytest.mark.parametrize(
    ("rows", "depth", "widths", "only"),
    [
        (19, 40, (8, 8, 8), "tensor_core"),
        (70, 40, (16, 16, 16), "tensor_core 32x32"),
        (70, 40, (4, 24, 2), "tensor_core 64x32"),
        (70, 1040, (16, 8, 16), "split_k"),
    ],
)
def test_thin_ones_share_a_tile(rows, depth, widths, only):
    args = q(2, rows, depth), *(q(n, depth) for n in widths), *map(q, widths)
    made = matches_eager(parts.projections, lambda: args, only=only)
    assert ["shared_input" in decision.winner for decision in made] == [True] * 3


@pytest.mark.parametrize(("width", "needs_timing"), [(8, True), (32, False)])
def test_thin_ones_are_not_merged_by_estimate(clock, width, needs_timing):
    args = q(2, 35, 40), *(q(width, 40) for _ in range(3)), *(q(width) for _ in range(3))
    with config.patch(mode="auto", effort="none", _only="tensor_core"), decisions() as made:
        torch.compile(parts.projections)(*args)
    assert (made[-1].refusals.get("shared_input") == "it is kept only if it is timed") == needs_timing


def test_each_thin_one_has_its_own_epilogue():
    def fn(x, a, b, residual):
        return F.linear(x, a).relu() + residual, (F.linear(x, b) * 2).mT.contiguous()

    made = matches_eager(fn, lambda: (q(2, 19, 40), q(8, 40), q(12, 40), q(2, 19, 8)))
    assert all("shared_input" in decision.winner for decision in made)


def siblings_with_adapters(x, *weights):
    layers = zip(weights[:3], weights[3:6], weights[6:], strict=True)
    return [parts.lora(x, w, None, down, up) for w, down, up in layers]


def lora_operands(rank):
    sizes = (2048, 2048), (rank, 2048), (2048, rank)
    return meta(4096, 2048), *(meta(*size) for size in sizes for _ in range(3))


@pytest.mark.parametrize("rank", [8, 16, 64])
def test_the_adapters_of_sibling_layers_merge_with_each_other(rank):
    with config.patch(mode="force"), decisions() as made:
        code = testing.generated_code(siblings_with_adapters, *lora_operands(rank))
    downs = [decision.winner for decision in made if decision.problem.startswith(f"4096x{rank}x")]
    assert len(downs) == 3 and len(set(downs)) == 1 and "shared_input" in downs[0]
    first_operands = [
        source.count("arg_A + ") for source in kernel_sources(code, "tem") if "arg_B2" in source
    ]
    assert first_operands and max(first_operands) == 1


@pytest.mark.slow
def test_thin_weights_are_copied_ahead_in_whole_vectors():
    x, *weights = lora_operands(8)
    with config.patch(mode="force", effort="none"):
        code = testing.generated_code(lambda x, *downs: [F.linear(x, w) for w in downs], x, *weights[3:6])
    (build,) = offline.build_all("sm_90", kernel_sources(code, "tem"))
    assert (build["spilled"], build["warnings"]) == (0, [])
    assert set(re.findall(r"cp\.async\.c\w\.shared\.global .*?\], (\w+),", build["ptx"])) == {"0x10"}
    assert "ld.global.b16" not in build["ptx"]


@pytest.mark.parametrize(
    ("depth", "skipped", "aligned"), [(64, 0, True), (64, 8, True), (64, 4, False), (62, 0, False)]
)
def test_only_thin_weights_that_are_aligned_are_said_to_be(depth, skipped, aligned):
    def fn(x, a, b):
        return F.linear(x, a), F.linear(x, b[skipped:].view(2, depth))

    with config.patch(mode="force"), decisions() as made:
        code = testing.generated_code(fn, meta(128, depth), meta(2, depth), meta(skipped + 2 * depth))
    assert "shared_input" in made[-1].winner
    assert ("tl.multiple_of(tl.where(" in code) == aligned


def test_each_has_its_own_epilogue():
    def fn(x, a, b, c, residual):
        return (
            parts.heads(x, a, 16).contiguous(),
            F.linear(x, b).relu() + residual,
            F.linear(x, c).mT.contiguous(),
        )

    made = matches_eager(fn, lambda: (q(2, 19, 40), q(64, 40), q(32, 40), q(32, 40), q(2, 19, 32)))
    assert all("shared_input" in decision.winner for decision in made)


def test_with_rotary():
    args = q(2, 19, 40), q(128, 40), q(64, 40), q(64, 40), q(19, 32), q(19, 32)
    merged("rotary, shared_input", parts.attention_inputs, *args, options=parts.AS_ON_A_GPU)


def test_slices_of_one_weight():
    merged("shared_input", lambda x, w: [F.linear(x, piece) for piece in w.chunk(3)], q(19, 40), q(96, 40))


def test_int8_weights():
    def fn(x, v, w, scale):
        return parts.int8_weights(x, v, scale[:32]), parts.int8_weights(x, w, scale[32:])

    v, w = (torch.randint(-3, 4, (32, 64), dtype=torch.int8, device=DEVICE) for _ in range(2))
    merged("shared_input", fn, q(5, 64, dtype=bf16), v, w, q(64, dtype=bf16))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, v, w, b: (F.linear(x, v, b), F.linear(x, w)),
        lambda x, v, w, b: (F.linear(x, v), x @ w),
        lambda x, v, w, b: F.linear(x, F.linear(x, v)),
        lambda x, v, w, b: F.linear(x, v).flip(0) + F.linear(x, w),
        lambda x, v, w, b: (F.linear(x, v), x.mul_(2), F.linear(x, w)),
    ],
    ids=["one bias", "other layout", "feeds the weights", "feeds the epilogue", "input updated"],
)
def test_lookalikes_are_not_merged(fn):
    made = matches_eager(fn, lambda: (q(32, 32), q(32, 32), q(32, 32), q(32)))
    assert not [decision for decision in made if "shared_input" in decision.winner]


def test_the_weights_are_not_copied():
    with config.patch(mode="force"):
        code = testing.generated_code(
            parts.projections,
            meta(4096, 768),
            *[meta(768, 768) for _ in range(3)],
            *[meta(768) for _ in range(3)],
        )
    assert launches(code) == ["template"]


@pytest.mark.parametrize("are_parameters", [True, False])
def test_a_cache_that_is_written_between_them_must_not_be_an_operand(are_parameters):
    """In a later call it could be, unless the operands are the model's own."""

    def fn(cache, rows, x, v, w):
        x = x.cumsum(0)
        cache.index_copy_(0, rows, F.linear(x, v))
        return F.linear(x, w)

    weights = [torch.nn.Parameter(w, False) if are_parameters else w for w in (meta(64, 64), meta(64, 64))]
    with config.patch(mode="force"), decisions() as made:
        testing.generated_code(fn, meta(99, 64), meta(8, dtype=torch.int64), meta(8, 64), *weights)
    assert ("shared_input" in made[-1].winner) == are_parameters
