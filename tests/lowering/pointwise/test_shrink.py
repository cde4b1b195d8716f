import pytest
import torch
import torch.nn.functional as F
from helpers.support import (
    DEVICE,
    INF,
    NAN,
    assert_same,
    bf16,
    compiled,
    every_value,
    f16,
    f32,
    f64,
    launches,
    matches_eager,
    meta,
)
from helpers.support import quarters as q

from inductor_ext import config, testing


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_every_value_against_a_lambda_that_rounds(dtype):
    x = every_value(dtype)
    assert_same(compiled(lambda x: F.hardshrink(x, 0.3), x), F.hardshrink(x, 0.3), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [f32, f64])
@pytest.mark.parametrize("lambd", [0.3, 0, -1])
def test_special_values(lambd, dtype):
    values = [NAN, INF, -INF, 0.3, -0.3, 0.3000001, 0.30000000001, 0.0, -3.0]
    matches_eager(
        lambda x: F.hardshrink(x, lambd),
        lambda: (torch.tensor(values, device=DEVICE, dtype=dtype),),
        by="lowering",
    )


def test_a_computed_input_is_rounded_first():
    x = every_value(bf16)
    fn = lambda x: F.hardshrink(x * 1.001, 0.5) == 0  # noqa: E731
    assert torch.equal(compiled(fn, x), fn(x))


def test_the_gradient_exactly_at_lambda():
    def operands():
        return q(32, 32, dtype=f32).requires_grad_(), torch.eye(32, device=DEVICE).requires_grad_()

    matches_eager(lambda x, w: F.hardshrink(x @ w, 0.75), operands, backward=True)


def test_nan_passes_the_gradient():
    x = torch.tensor([NAN, 0.5, 0.6], device=DEVICE)
    fn = lambda grad, x: torch.ops.aten.hardshrink_backward(grad, x, 0.5)  # noqa: E731
    assert compiled(fn, torch.full_like(x, 2), x).tolist() == [2, 0, 2]
    if DEVICE == "cuda":  # the CPU's vector code gives a NaN no gradient
        assert fn(torch.full_like(x, 2), x).tolist() == [2, 0, 2]


@pytest.mark.parametrize("op", ["hardshrink_backward", "softshrink_backward"])
def test_the_gradient_fuses(op):
    def fn(grad, w, x):
        return getattr(torch.ops.aten, op)(grad @ w, x, 0.5)

    matches_eager(fn, lambda: (q(64, 32), q(32, 48), q(64, 48)))
    with config.patch(mode="force"):
        assert launches(testing.generated_code(fn, meta(64, 32), meta(32, 48), meta(64, 48))) == ["template"]


def test_a_strided_target():
    def fn(x, out):
        torch.hardshrink(x, 0.5, out=out[:, ::2])
        return out[:, 1::2].copy_(torch.hardshrink(x, 0.3))

    matches_eager(fn, lambda: (q(6, 5), q(6, 10)), by="lowering", fullgraph=False)


def test_an_empty_tensor():
    matches_eager(lambda x, y: (F.hardshrink(x), F.hardshrink(y)), lambda: (q(0, 5), q(5)), by="lowering")
