"""Projections of one tensor in one launch."""

import pytest
import torch
import torch.nn.functional as F
from helpers import transformers_parts as parts
from helpers.support import DEVICE, bf16, decisions, launches, matches_eager, merged, meta
from helpers.support import quarters as q

from inductor_ext import config, testing


@pytest.mark.parametrize("widths", [(64, 64, 64), (128, 32, 16)])
def test_with_biases(widths):
    made = merged(
        "shared_input", parts.projections, q(2, 19, 40), *(q(n, 40) for n in widths), *map(q, widths)
    )
    assert len({decision.winner for decision in made}) == 1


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
