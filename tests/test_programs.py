"""Seeded whole programs agree with eager wherever stock's compile does. `--programs N` sets how many."""

import contextlib
import os
import random

import programs
import pytest
import torch
from helpers.gpu_attention import as_on_a_gpu
from helpers.support import DEVICE, forced, significant_strides
from programs.readers import with_readers
from torch._inductor import config as inductor_config
from torch.utils._pytree import tree_leaves

from inductor_ext import _target, config
from inductor_ext.autotune import region_tuner
from inductor_ext.lowering.fx_passes.post_grad import combine, loss_gradient, max_pool_gradient
from inductor_ext.lowering.fx_passes.pre_grad import conv1d, upsample_conv
from inductor_ext.lowering.kernel import log_softmax
from inductor_ext.lowering.layout import (
    cat,
    group_norm,
    pooling,
    realize,
    separable_pool,
    upsample,
)

# A wrong index or a lost update is an error of about 1, and a chain of 16-bit ops in eager one of a few ulps.
ULPS, LEAST_TOLERANCE = 8, 1e-4


def pytest_generate_tests(metafunc):
    first, _, last = metafunc.config.getoption("programs").rpartition(":")
    share = 6 if metafunc.function is test_attention_through_a_gpus_ops else 1
    metafunc.parametrize("seed", range(int(first or 0) // share, int(last) // share))


@pytest.fixture(autouse=True)
def rules_for_any_size(monkeypatch):
    for rule in (
        cat,
        combine,
        log_softmax,
        loss_gradient,
        max_pool_gradient,
        pooling,
        realize,
        separable_pool,
        upsample,
    ):
        monkeypatch.setattr(rule, "_LARGE", 1)
    monkeypatch.setattr(upsample, "_TWO_KERNELS", 1000)
    monkeypatch.setattr(pooling, "_LONGEST_RUN", 16)
    monkeypatch.setattr(upsample_conv, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(log_softmax, "_LONG_ROW", 1)
    monkeypatch.setattr(group_norm, "_LEAST_ELEMENTS", 1)
    monkeypatch.setattr(region_tuner, "_TARGETS", list(_target.Target))  # so that each is built and verified
    monkeypatch.setattr(conv1d, "_LEAST_PIXELS", 1)
    with inductor_config.patch(force_layout_optimization=True, compile_threads=1):
        yield


@pytest.fixture(autouse=True)
def usable_gpu():
    """After a CUDA error, eager would reject every later program. xdist starts a new worker."""
    yield
    try:
        torch.ones(1, device=DEVICE).item()
    except RuntimeError:
        os._exit(1)


def run(program, fn):
    """The results, the arguments afterwards and the gradients, of each call."""
    torch.manual_seed(0)
    seen = []
    for args in program.calls():
        leaves = [x.requires_grad_() for x in args if program.backward and x.is_floating_point()]
        with contextlib.ExitStack() as stack:
            for mode in program.modes:
                stack.enter_context(mode())
            result = fn(*args)
        if program.backward:
            mix = torch.randint(-2, 3, result.shape, device=DEVICE).to(result.dtype)
            result = (
                result,
                [x for x in torch.autograd.grad(result, leaves, mix, allow_unused=True) if x is not None],
            )
        seen += [x.detach() for x in tree_leaves([result, args])]
    return seen


def faults(program, wanted):
    """Of a compile in the current mode, by kind."""
    torch._dynamo.reset()
    try:
        got = run(program, torch.compile(program.fn, fullgraph=True, dynamic=program.dynamic))
    except Exception as error:
        return {"error": error}
    rounded = [x.dtype for x in wanted if x.is_floating_point()]
    rounded += [torch.bfloat16] * ("autocast" in program.name) + [torch.float16] * (DEVICE == "cuda")  # TF32
    tolerance = max(
        LEAST_TOLERANCE, *(ULPS * torch.finfo(dtype).eps for dtype in rounded if dtype.itemsize > 1)
    )
    found = {}
    for i, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        if significant_strides(ours) != significant_strides(theirs):
            found[f"strides of {i}"] = AssertionError(f"{ours.stride()} and {theirs.stride()}")
        try:
            assert ours.dtype == theirs.dtype
            size = theirs.double().nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num().item()
            torch.testing.assert_close(
                ours.double(), theirs.double(), rtol=tolerance, atol=tolerance * size, equal_nan=True
            )
        except AssertionError as error:
            found[f"values of {i}"] = error
    return found


@pytest.mark.filterwarnings("error:inductor_ext")
def test_a_program(seed):
    check(programs.program(seed))


@pytest.mark.filterwarnings("error:inductor_ext")
@pytest.mark.slow
def test_a_program_with_further_readers(seed):
    # Dynamo cannot trace its own graph of an autocast block, and a failure in it would leave autocast on.
    families = [it for it in programs.FAMILIES if it is not programs.language.under_autocast]
    try:
        program = programs.program(seed, families, wrap=with_readers)
    except torch._dynamo.exc.TorchRuntimeError as error:
        pytest.skip(f"its ops reject their operands: {str(error)[:80]}")
    check(program)


@pytest.mark.filterwarnings("error:inductor_ext")
def test_attention_through_a_gpus_ops(seed):
    draw = random.Random(seed)
    only = draw.choice(["^attention", "^attention", r"^attention(_backward)? \d"])
    with as_on_a_gpu(draw.choice(["cudnn", "efficient", "flash"])):
        check(programs.program(seed, programs.attention.ON_A_GPU), only)


def check(program, only=""):
    try:
        wanted = run(program, program.fn)
    except Exception as error:
        pytest.skip(f"eager rejects {program.name}: {str(error)[:80]}")
    with forced(only):
        if not (ours := faults(program, wanted)):
            return
        with config.patch(mode="off"):
            stock = faults(program, wanted)
    if "error" in stock and "error" in ours:
        pytest.skip(f"stock fails on {program.name} too: {str(stock['error'])[:80]}")
    if only_ours := ours.keys() - stock.keys():
        raise AssertionError(f"{program.name}: {sorted(only_ours)}") from ours[min(only_ours)]
    if any(kind.startswith("values") for kind in ours):
        pytest.skip(f"stock differs from eager on {program.name} too")
