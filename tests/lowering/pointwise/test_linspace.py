import pytest
import torch
from helpers.support import DEVICE, bf16, compiled, f16, f32, f64, forced, launches, matches_eager, meta, ulps
from helpers.support import quarters as q

from inductor_ext import config, testing

SPANS = [
    (-7.3, 11.1, 301),
    (13.9, 2.9, 7),
    (0, 1, 1000),
    (100, -27, 1001),
    (5, 5, 4),
    (0.1, 0.7, 2),
    (3, 9, 1),
    (3, 9, 0),
]


def every_span(dtype, spans=SPANS):
    def fn(like):
        return [torch.linspace(*span, dtype=dtype, device=like.device) for span in spans]

    return compiled(fn, q(1)), fn(q(1))


@pytest.mark.parametrize("dtype", [f16, bf16, f32, f64])
def test_floats_are_within_an_ulp_and_exact_at_both_ends(dtype):
    for got, wanted in zip(*every_span(dtype), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        assert (ulps(got, wanted.double(), dtype) <= 1).all()
        assert torch.equal(got[:1], wanted[:1])
        assert torch.equal(got[-1:], wanted[-1:])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integers_equal_eager(dtype):
    large = [(-(10**9), 10**9 + 7, 999)] if dtype != torch.int8 else []
    for got, wanted in zip(*every_span(dtype, SPANS + large), strict=True):
        assert got.dtype == wanted.dtype
        assert torch.equal(got, wanted)


def test_tensor_ends():
    def fn(start, end):
        ends = [(start, end), (start, 4), (-2.5, end)]
        return [torch.linspace(*pair, 37, device=DEVICE) for pair in ends]

    matches_eager(
        fn, lambda: (torch.tensor(-1.3, device=DEVICE), torch.tensor(9, device=DEVICE)), by="lowering"
    )


@pytest.mark.parametrize("dtype", [bf16, f32, torch.int32])
def test_tensor_ends_give_the_bits_that_constant_ends_give(dtype):
    def fn(start, end):
        return [
            torch.linspace(*pair, 301, device=DEVICE, dtype=dtype) for pair in ((start, end), (-7.25, 111.5))
        ]

    assert torch.equal(*compiled(fn, torch.tensor(-7.25, device=DEVICE), torch.tensor(111.5, device=DEVICE)))


def test_dynamic_steps_down_to_one_and_zero():
    def fn(x):
        return torch.linspace(-1.5, 4, x.shape[0] - 2, device=DEVICE)

    matches_eager(fn, lambda: [(q(length),) for length in (12, 7, 3, 2)], by="lowering", dynamic=True)


def test_it_fuses_into_a_matmul():
    def fn(a, b):
        return (a @ b) * torch.linspace(0, 1, 48, device=a.device, dtype=a.dtype)

    with config.patch(mode="force"):
        assert launches(testing.generated_code(fn, meta(64, 32), meta(32, 48))) == ["template"]
    (decision,) = matches_eager(fn, lambda: (q(64, 32, dtype=f32), q(32, 48, dtype=f32)))
    assert decision.fused == ("linspace", "mul")


def test_strided_targets():
    def fn(out):
        torch.linspace(0, 3, 5, out=out[::2])
        return out[1::2].copy_(torch.linspace(-7.3, 3, 5, device=out.device))

    matches_eager(fn, lambda: (q(10, dtype=f32),), by="lowering", fullgraph=False)


def test_negative_steps_raise_pytorchs_error():
    with forced(), pytest.raises(RuntimeError, match="steps must be non-negative"):
        torch.compile(lambda x: x + torch.linspace(0, 1, -1, device=DEVICE))(q(1))
