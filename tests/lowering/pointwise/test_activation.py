import pytest
import torch
import torch.nn.functional as F
from helpers.support import (
    assert_same,
    bf16,
    compiled,
    decisions,
    every_value,
    f16,
    f32,
    kernel_sources,
    matches_eager,
    meta,
    quarters,
    ulps,
)
from torch.nn.attention.flex_attention import flex_attention

from inductor_ext import config, testing
from inductor_ext.lowering.pointwise.math import activations

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@pytest.mark.parametrize("dtype", [f16, bf16])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_all_65536_inputs(name, dtype):
    fn, x = ACTIVATIONS[name], every_value(dtype)
    got, exact, finite = compiled(fn, x), fn(x.double()), x.isfinite()
    assert_same(got[~finite], exact.to(dtype)[~finite], rtol=0, atol=0)
    close = (ulps(got, exact, dtype) <= 1) | ((got - exact).abs() <= 1e-6)
    assert x[finite & ~close].tolist() == []


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_the_gradient_of_gelu_for_all_65536_inputs(dtype):
    fn, x = torch.ops.aten.gelu_backward, every_value(dtype)
    assert "libdevice.erf" not in testing.generated_code(fn, x, x)
    got, exact = compiled(fn, torch.ones_like(x), x), fn(torch.ones_like(x.double()), x.double())
    assert torch.equal(got.isnan(), ~x.isfinite())
    assert x[x.isfinite() & (ulps(got, exact, dtype) > 1) & ((got - exact).abs() > 1e-5)].tolist() == []


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_only_16_bit_results_get_the_cheap_form(name):
    assert "ex2.approx" in testing.generated_code(ACTIVATIONS[name], meta(64))
    assert "ex2.approx" not in testing.generated_code(ACTIVATIONS[name], meta(64, dtype=f32))


@pytest.mark.parametrize(
    "fn",
    [*ACTIVATIONS.values(), lambda x: torch.ops.aten.gelu_backward(x + 1, x)],
    ids=[*ACTIVATIONS, "slope"],
)
@pytest.mark.slow
def test_a_failure_of_the_cheap_form_gives_stocks_kernel(monkeypatch, fn):
    def body():
        (source,) = kernel_sources(testing.generated_code(fn, meta(64)))
        return source[source.index("xoffset =") :]

    with config.patch(disable=["activation"]):
        stocks = body()
    monkeypatch.setattr(activations, "approximate", lambda *_: 1 / 0)
    with decisions() as made, pytest.warns(UserWarning, match="lowering failed"):
        assert body() == stocks
    assert {row.reason for row in made} == {"lowering failed: ZeroDivisionError: division by zero"}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(
    "holder",
    [
        lambda fn, x: torch.cond(x.sum() > 0, lambda x: fn(x), lambda x: x * 2, (x,)),
        lambda fn, x: torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, fn(x)), (x.new_zeros(()), x))[
            1
        ],
    ],
    ids=["cond", "while_loop"],
)
def test_inside_a_subgraph(holder, name):
    """The one outside it still gets its cheap form."""

    def fn(x):
        return holder(ACTIVATIONS[name], ACTIVATIONS[name](x))

    matches_eager(fn, lambda: (quarters(8, 32, dtype=bf16).abs() + 1,), by="lowering")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_score_mod_gets_stocks_form(name):
    def fn(q):
        return ACTIVATIONS[name](flex_attention(q, q, q, lambda score, *_: ACTIVATIONS[name](score)))

    sources = kernel_sources(testing.generated_code(fn, meta(2, 4, 128, 64)))
    assert [source for source in sources if "ex2.approx" in source] == sources[-1:] != sources
