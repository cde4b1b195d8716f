"""PyTorch's own samples and error inputs, for every op that we lower. Without a GPU, a few of each."""

import functools
from unittest import mock

import pytest
import torch
from helpers import support
from helpers.gpu_attention import as_on_a_gpu
from helpers.support import DEVICE, bf16, f16, f32, forced
from torch.utils._pytree import tree_map_only

from inductor_ext import config
from inductor_ext.lowering.layout import upsample

MATMULS = ["mm", "addmm", "bmm", "baddbmm", "matmul", "einsum", "nn.functional.linear"]
CONVOLUTIONS = [f"nn.functional.{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)]
LOWERED = [
    "digamma",
    "polygamma.polygamma_n_0",
    "linspace",
    "linspace.tensor_overload",
    "nn.functional.hardshrink",
]
CHEAPER = ["sigmoid", "tanh", "nn.functional.gelu", "nn.functional.silu"]  # in 16 bits
# Most samples of these do not suit our rules, and must come out right all the same.
WITH_RULES = ["cat", "mean", "nn.functional.group_norm", "nn.functional.interpolate.bilinear"]
POINTWISE = LOWERED + CHEAPER + WITH_RULES
OPS = MATMULS + CONVOLUTIONS + POINTWISE
DTYPES = [f16, bf16, f32] if DEVICE == "cuda" else [f16]
IN_A_GRAPH, ON_THE_CPU = 16, 5


@functools.cache
def infos():
    # The import would forbid setting torch.backends' flags for the rest of the process.
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def subset(samples):
    samples = list(samples)
    return samples if DEVICE == "cuda" else samples[:: -(-len(samples) // ON_THE_CPU) or 1]


def function(name):
    """The op itself. Some OpInfos wrap it in code that Dynamo cannot trace."""
    if name == "einsum":
        return lambda tensors, equation: torch.einsum(equation, tensors)
    if name.startswith("polygamma"):
        return lambda x, order: torch.polygamma(order, x)
    return functools.reduce(getattr, infos()[name].name.split("."), torch)


def widened(call):
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, call)
    return args, {**kwargs, **({"dtype": torch.float64} if "dtype" in kwargs else {})}


def assert_as_good_as_eager(got, eager, exact):
    """The numeric contract. A sample can be so small that eager is exact by luck, hence one rounding more."""
    assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
    finite = eager.isfinite() & exact.isfinite()
    torch.testing.assert_close(got[~finite], eager[~finite], equal_nan=True)
    eps = torch.finfo(eager.dtype).eps
    got, eager, exact = (tensor[finite].double() for tensor in (got, eager, exact))
    assert (got - exact).norm() <= 2 * (eager - exact).norm() + eps * exact.norm()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPS)
def test_samples(name, dtype, monkeypatch):
    monkeypatch.setattr(upsample, "_LARGE", 1)
    op, samples = function(name), subset(infos()[name].sample_inputs(DEVICE, dtype))
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in samples]
    made = []
    for first in range(0, len(calls), IN_A_GRAPH):
        torch._dynamo.reset()
        some = calls[first : first + IN_A_GRAPH]

        def fn(calls):
            return [op(*args, **kwargs) for args, kwargs in calls]

        with support.decisions() as decisions:
            if first == 0 and (name in LOWERED or (name in CHEAPER and dtype != f32)):
                results = support.compiled(fn, some)
            else:
                with forced():
                    results = torch.compile(fn, fullgraph=True, dynamic=False)(some)
        made += decisions
        for got, call in zip(results, some, strict=True):
            (args, kwargs), (wide_args, wide_kwargs) = call, widened(call)
            assert_as_good_as_eager(got, op(*args, **kwargs), op(*wide_args, **wide_kwargs))
    assert not [decision for decision in made if decision.reason == "no candidate is left"]
    assert name in POINTWISE or any(decision.ours for decision in made)


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.slow
def test_the_gradients_of_samples(name):
    op, samples = function(name), subset(infos()[name].sample_inputs(DEVICE, f16, requires_grad=True))
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in samples][
        : IN_A_GRAPH if DEVICE == "cuda" else 3
    ]

    def forward(calls):
        return [op(*args, **kwargs) for args, kwargs in calls]

    def gradients(fn, calls):
        results = fn(calls)
        mixes = [
            torch.arange(y.numel(), device=DEVICE).view(y.shape).remainder(5).to(y.dtype) for y in results
        ]
        return torch.autograd.grad(results, [leaf for args, _ in calls for leaf in args[:2]], mixes)

    with forced() as made:
        got = gradients(torch.compile(forward, fullgraph=True, dynamic=False), calls)
    for sides in zip(
        got, gradients(forward, calls), gradients(forward, list(map(widened, calls))), strict=True
    ):
        assert_as_good_as_eager(*sides)
    assert any(decision.ours and "gradient" in decision.op for decision in made)


@pytest.mark.parametrize("dtype", [f16, bf16][: len(DTYPES)], ids=str)
def test_attention_samples(dtype):
    """Those without dropout, which draws other numbers in a compiled function."""
    samples = infos()["nn.functional.scaled_dot_product_attention"].sample_inputs(DEVICE, dtype)
    calls = [((it.input, *it.args), it.kwargs) for it in samples if not it.kwargs.get("dropout_p")]

    def fn(calls):
        return [torch.nn.functional.scaled_dot_product_attention(*args, **kwargs) for args, kwargs in calls]

    with as_on_a_gpu(), forced("^attention"), support.rewrites() as made:
        got = torch.compile(fn, fullgraph=True, dynamic=False)(calls)
        for sides in zip(got, fn(calls), fn(list(map(widened, calls))), strict=True):
            assert_as_good_as_eager(*sides)
    assert sum(row.winner.startswith("attention") for row in made) >= len(calls) // 2, made


def test_scaled_mm_samples():
    """They ask for a float8 result, which is stock's. There are none for `_int_mm` or `_grouped_mm`."""

    def fn(*args):
        return torch._scaled_mm(*args, out_dtype=f32)

    for sample in infos()["torch._scaled_mm"].sample_inputs(DEVICE, torch.float8_e4m3fn):
        args = sample.input, *sample.args
        a, b, a_scale, b_scale = (arg.double() for arg in args)
        with forced() as made:
            got = torch.compile(fn, fullgraph=True, dynamic=False)(*args)
        assert made[0].ours
        assert_as_good_as_eager(got, fn(*args), a @ b * a_scale * b_scale)


@pytest.mark.parametrize("name", OPS)
def test_error_inputs(name):
    def outcome(fn, sample):
        torch._dynamo.reset()
        try:
            fn(sample.input, *sample.args, **sample.kwargs)
        except Exception as error:
            return type(error), str(error).splitlines()[0]

    if not infos()[name].error_inputs_func:
        pytest.skip("PyTorch has none")
    op = function(name)
    for sample in subset(error.sample_input for error in infos()[name].error_inputs(DEVICE)):
        with forced():
            ours = outcome(torch.compile(op), sample)
            with config.patch(mode="off"):
                assert ours in (outcome(op, sample), outcome(torch.compile(op), sample))
