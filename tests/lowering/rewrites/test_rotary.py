"""Columns that read each other within a head."""

import pytest
import torch.nn.functional as F
import transformers_parts as parts
from support import (
    f32,
    launches,
    matches_eager,
    merged,
    meta,
)
from support import quarters as q

from inductor_ext import testing


@pytest.mark.parametrize("turn", [parts.rotate, parts.rotate_neighbours])
@pytest.mark.parametrize("size", [16, 64])
def test_rotary(turn, size):
    def fn(x, w, bias, cos, sin):
        return turn(parts.heads(x, w, size, bias), cos, sin)

    merged(
        "rotary", fn, q(2, 19, 40), q(192, 40), q(192), q(19, size), q(19, size), options=parts.AS_ON_A_GPU
    )


@pytest.mark.parametrize(
    "fn",
    [
        lambda y: parts.rotate(y.unflatten(-1, (-1, 24)), 2, 3),
        lambda y: parts.rotate_some(y.unflatten(-1, (-1, 32)), y[:1, :32], y[:1, :32]),
        lambda y: y + y.roll(1, 0),
        lambda y: y + y.roll(1, 1),
    ],
    ids=["heads of 24", "part of each head", "next row", "next column"],
)
def test_other_neighbours_are_refused(fn):
    (decision,) = matches_eager(
        lambda x, w: fn(F.linear(x, w)), lambda: (q(19, 40), q(96, 40)), options=parts.AS_ON_A_GPU
    )
    assert "rotary" not in decision.winner


def test_a_padded_read_gives_the_padding():
    matches_eager(lambda x, w: F.pad(F.linear(x, w)[:, :-3], (0, 3), value=2), lambda: (q(19, 40), q(32, 40)))


def test_shared_tables_are_computed_once():
    def fn(x, w, angles):
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for _ in range(4):
            x = parts.rotate(parts.heads(x, w, 64), cos, sin).transpose(1, 2).flatten(2)
        return x

    code = testing.generated_code(fn, meta(2, 512, 256), meta(256, 256), meta(512, 64, dtype=f32))
    assert code.count("math.cos(") == 1
    assert launches(code).count("template") == 4
