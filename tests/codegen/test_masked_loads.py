"""A padding that is fused with the kernel which computes what it pads. Torch before 2.14 drops its mask."""

import pytest
import torch
import torch.nn.functional as F
from helpers.support import assert_same, bf16, f32, forced, quarters, rewrites


def refilled(y, value=0):
    """Each element is read at the index at which it was written, so Inductor fuses the two."""
    return F.pad(y[:-5], (0, 0, 0, 5), value=value)


def residual(x):
    stream = x + x.flip(0)
    return F.layer_norm(stream, (8,)), stream + x, refilled(stream)


def rotary_table(x):
    table, heads = x.sin(), x.expand(3, -1, -1)
    return [(heads + layer) * table for layer in range(4)], refilled(table)


@pytest.mark.parametrize("fn", [residual, rotary_table])
def test_a_value_that_a_rule_stores(fn):
    x = quarters(16, 8, dtype=f32)
    with forced(), rewrites() as rows:
        got = torch.compile(fn)(x)
    assert fn.__name__ in [row.winner for row in rows]
    assert_same(got, fn(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "value"), [(bf16, -torch.inf), (torch.int8, -3), (torch.bool, True), (torch.float64, 0.1)]
)
def test_the_fill_value_has_the_tensors_dtype(dtype, value):
    def fn(x):
        y = (x * 4).to(dtype)
        return y, refilled(y, value), F.pad(refilled(y, value)[:, :-2], (0, 2))

    x = quarters(16, 8, dtype=f32)
    with forced():
        assert_same(torch.compile(fn)(x), fn(x), atol=0, rtol=0)


@pytest.mark.slow
def test_a_pool_of_one_pixel():
    def fn(x):
        y = F.group_norm(x, 1)
        return y, F.avg_pool2d(y, 3, 1, 1)

    x = quarters(2, 16, 1, 1, dtype=f32)
    with forced():
        torch.testing.assert_close(torch.compile(fn)(x), fn(x))
