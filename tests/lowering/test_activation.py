import pytest
import torch
import torch.nn.functional as F
from support import assert_same, bf16, compiled, every_value, f16, f32, meta, ulps

from inductor_ext import testing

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
