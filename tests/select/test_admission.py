"""Which of stock's kernels let the next kernel start under them."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers_parts as parts
from support import assert_within_contract, forced, meta
from support import quarters as q
from torch._inductor import config as inductor_config

from inductor_ext import config, testing


def between_norms(x, scale, w):
    return parts.rms_norm(F.linear(parts.rms_norm(x, scale), w), scale)


def admitting(only):
    """For each norm, whether it does."""
    with config.patch(mode="force", _only=only):
        code = testing.generated_code(between_norms, meta(16, 1024), meta(1024), meta(1024, 1024))
    kernels = dict(re.findall(r"^def (triton_(?:per|red)\w+)\(.*\n(.*)", code, re.M))
    return [
        "gdc_launch_dependents" in kernels[name] for name in re.findall(r"(triton_(?:per|red)\w+)\.run", code)
    ]


def test_only_the_one_before_a_kernel_that_overlaps():
    assert admitting("streaming") == [True, False]
    assert admitting("tensor_core 16x32x64$") == [False, False]


def test_none_if_stock_has_dependent_launches_of_its_own():
    with inductor_config.patch({"triton.enable_pdl": True}):
        assert admitting("streaming") == [False, False]


@pytest.mark.gpu
def test_the_product_waits_for_the_norm():
    scale, w = q(1024), q(1024, 1024)
    calls = [(q(16, 1024), scale, w) for _ in range(20)]
    with forced("streaming"):
        fn = torch.compile(between_norms)
        results = [fn(*args) for args in calls]
    for args, got in zip(calls, results, strict=True):
        assert_within_contract(between_norms, args, got)
