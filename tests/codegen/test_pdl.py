"""Which of stock's kernels let the next one start under them, and which start early themselves."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import transformers_parts as parts
from helpers.support import assert_within_contract, forced, kernel_sources, meta
from helpers.support import quarters as q
from torch._inductor import config as inductor_config

from inductor_ext import config, testing
from inductor_ext.codegen.inductor_kernels import pdl


def between_norms(x, scale, w):
    return parts.rms_norm(F.linear(parts.rms_norm(x, scale), w), scale)


def roles(only, fn=between_norms):
    """For each of stock's kernels: whether it admits the next, waits, and is launched early."""
    with config.patch(mode="force", _only=only):
        code = testing.generated_code(fn, meta(16, 1024), meta(1024), meta(1024, 1024))
    sources = {re.search(r"^def (\w+)", source, re.M)[1]: source for source in kernel_sources(code)}
    words = {"admits": "gdc_launch_dependents", "waits": "gdc_wait", "early": "'launch_pdl': True"}
    called = (sources[name] for name in re.findall(r"(triton_(?:per|red)\w+)\.run", code))
    return [" ".join(role for role, word in words.items() if word in source) for source in called]


def test_only_those_round_a_kernel_that_overlaps():
    assert roles("skinny") == ["admits", "admits waits early"]
    assert roles("tensor_core 16x32x64$") == ["", ""]


def test_a_library_call_ends_the_chain():
    def sorted_between(x, scale, w):
        return parts.rms_norm(between_norms(x, scale, w).sort().values, scale)

    assert roles("skinny", sorted_between) == ["admits", "admits waits early", ""]


def test_none_if_stock_has_dependent_launches_of_its_own():
    with inductor_config.patch({"triton.enable_pdl": True}), config.patch(mode="force", _only="skinny"):
        code = testing.generated_code(between_norms, meta(16, 1024), meta(1024), meta(1024, 1024))
    assert not re.search(r"^def triton_(per|red).*\n.*gdc_launch_dependents", code, re.M)


@pytest.mark.parametrize("stocks_own", [False, True])
def test_weights_are_fetched_early_only_without_those(stocks_own):
    """With them, stock's kernels wait only for what they take to be still running."""
    with (
        inductor_config.patch({"triton.enable_pdl": stocks_own}),
        config.patch(mode="force", _only="skinny"),
    ):
        code = testing.generated_code(between_norms, meta(16, 1024), meta(1024), meta(1024, 1024))
    first = re.search(r"overlap\.(admit_next|await_earlier)\(", code)[1]
    assert first == ("await_earlier" if stocks_own else "admit_next")


@pytest.mark.gpu
def test_the_product_waits_for_the_norm():
    scale, w = q(1024), q(1024, 1024)
    calls = [(q(16, 1024), scale, w) for _ in range(20)]
    with forced("skinny"):
        fn = torch.compile(between_norms)
        results = [fn(*args) for args in calls]
    for args, got in zip(calls, results, strict=True):
        assert_within_contract(between_norms, args, got)


@pytest.mark.gpu
def test_a_long_chain_that_reuses_its_memory_gives_the_same_bits_in_a_cuda_graph():
    def layers(x, scale, w):
        for _ in range(12):
            x = x + between_norms(x, scale, w).roll(1, 0).flip(1)
        return x

    args, graph = (q(16, 1024), q(1024), q(1024, 1024)), torch.cuda.CUDAGraph()
    with forced("skinny"), inductor_config.patch(deterministic=True):
        fn = torch.compile(layers)
        fn(*args)
        with torch.cuda.graph(graph):
            replayed = fn(*args)
        torch._dynamo.reset()
        with (
            mock.patch.object(pdl, "with_pdl", lambda source: source),
            inductor_config.patch(force_disable_caches=True),
        ):
            unchained = torch.compile(layers)
            for _ in range(50):
                args[0].copy_(q(16, 1024))
                graph.replay()
                torch.testing.assert_close(replayed, unchained(*args), rtol=0, atol=0)
