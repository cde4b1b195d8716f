"""A norm inside the product that reads it: one of a few tokens, or a narrow MLP."""

import tempfile

import pytest
import torch
import torch.nn.functional as F
from helpers import offline
from helpers import transformers_parts as parts
from helpers.clock import verified
from helpers.dynamic import at_each_size
from helpers.support import (
    assert_within_contract,
    decisions,
    kernel_sources,
    launches,
    matches_eager,
    merged,
    meta,
    verify_every_config,
)
from helpers.support import quarters as q

from inductor_ext import config, testing
from inductor_ext.autotune.benchmark.timer import Timing
from inductor_ext.codegen.template_kernel import TemplateKernel
from inductor_ext.problem.device import MODELS

ONLY = ["tensor_core", pytest.param("skinny", marks=pytest.mark.gpu)]


def mlp_input(residual, y, scale, gate, up):
    h = residual + y
    return h, parts.gated(parts.rms_norm(h, scale), gate, up)


@pytest.mark.parametrize("only", ONLY)
@pytest.mark.parametrize("rows", [1, 3])
def test_the_residual_stream_is_stored_and_its_norm_is_not(rows, only):
    merged("input_norm", mlp_input, q(rows, 48), q(rows, 48), q(48), q(80, 48), q(80, 48), only=only)


@pytest.mark.parametrize("only", ONLY)
def test_a_layer_norm_whose_result_is_needed_elsewhere(only):
    def fn(x, scale, shift, w):
        normed = F.layer_norm(x, (32,), scale, shift)
        return normed, F.linear(normed, w)

    merged("input_norm", fn, q(2, 2, 32) + 50, q(32), q(32), q(40, 32), only=only)


def test_what_it_stores_for_others_is_verified(clock, monkeypatch, tmp_path):
    completed = TemplateKernel.completed

    def tuned():
        torch._dynamo.reset()
        args = q(2, 48), q(2, 48), q(48), q(32, 48)
        with config.patch(mode="auto", effort="quick", _only="tensor_core"), decisions() as made:
            assert_within_contract(fn, args, torch.compile(fn)(*args))
        return made[0].winner

    def fn(residual, y, scale, w):
        return (h := residual + y), F.linear(parts.rms_norm(h, scale), w)

    clock.times = lambda name: Timing(*[10 if "with" in name else 50] * 2, 5)
    assert "input_norm" in tuned()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(
        TemplateKernel, "completed", lambda *args: completed(*args).replace("(0) == 0", "(0) < 0")
    )
    with pytest.warns(UserWarning, match="dropped .* with input_norm"):
        assert "input_norm" not in tuned()


def centred(x, dimension=1):
    return x - x.sum(dimension, keepdim=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: centred(x[:4], 0) @ w,
        lambda x, w: centred(x[:4].view(8, 16)).view(4, 32) @ w,
        lambda x, w: centred(x)[:2] @ w,
        lambda x, w: centred(x[:4])[:, :16] @ w[:16],
        lambda x, w: ((y := centred(x[:4])) @ w) + y,
        lambda x, w: centred(x) @ w,
    ],
    ids=["columns", "half rows", "some rows", "some columns", "read by the epilogue", "many rows"],
)
def test_lookalikes_are_not_merged(fn):
    (decision,) = matches_eager(fn, lambda: (q(8, 32).sign(), q(32, 32)))
    assert "input_norm" not in decision.winner


def test_dynamic_rows_stay_apart():
    with decisions() as made, config.patch(mode="force"):
        testing.generated_code(lambda x, w: centred(x) @ w, meta(3, 32), meta(32, 32), dynamic=True)
    assert "dynamic" in made[0].refusals["input_norm"]


def test_at_full_size_it_is_one_kernel_that_waits_for_all_before_the_graph():
    args = meta(3, 1536), meta(3, 1536), meta(1536), meta(8192, 1536), meta(8192, 1536)
    with config.patch(mode="force", effort="none", _only="skinny"):
        code = testing.generated_code(mlp_input, *args)
    assert launches(code) == ["template"]
    assert code.count("= empty_strided_cuda(") == 2
    assert code.index("await_earlier") < code.index("async_copy.async")
    (build,) = offline.build_all("sm_90", kernel_sources(code))
    assert "error" not in build
    assert build["spilled"] <= offline.SPILL_LIMIT
    assert MODELS["sm_90"].programs_per_sm(build["shared"]) >= 2


def normed_mlp(x, scale, shift, up, down):
    return x + F.linear(F.gelu(F.linear(F.layer_norm(x, scale.shape, scale, shift), up)), down)


def mlp_operands(rows, width, make=q):
    return make(rows, width), make(width), make(width), make(256, width), make(width, 256)


@pytest.mark.parametrize("width", [32, 40, 96, 224])
def test_before_a_narrow_mlp_with_any_count_of_rows(width):
    x, *others = mlp_operands(70, width)
    merged("back_to_back, input_norm", normed_mlp, x + 50, *others)


def test_before_a_narrow_mlp_with_dynamic_rows():
    with decisions() as made:
        results = at_each_size(normed_mlp, lambda rows: mlp_operands(rows, 48), [(70,), (3,), (130,)])
    assert "input_norm" in made[-1].winner
    for args, got in results:
        assert_within_contract(normed_mlp, args, got)


@pytest.mark.parametrize(
    "rest",
    [
        lambda normed, hidden, down: (normed, F.linear(hidden.relu(), down)),
        lambda normed, hidden, down: normed + F.linear(hidden.relu(), down),
        lambda normed, hidden, down: F.linear(hidden * normed[:, :1], down),
    ],
    ids=["returned", "added", "between the products"],
)
def test_a_norm_that_is_needed_elsewhere_stays_out_of_the_mlp(rest):
    def fn(x, scale, shift, up, down):
        normed = F.layer_norm(x, scale.shape, scale, shift)
        return rest(normed, F.linear(normed, up), down)

    assert "input_norm" not in merged("back_to_back", fn, *mlp_operands(70, 32))[-1].winner


@pytest.mark.gpu
@pytest.mark.parametrize("width", [96, 192])
def test_every_config_of_the_mlp_agrees_with_stock(width):
    assert verify_every_config(normed_mlp, *mlp_operands(9000, width), only="input_norm")


def test_a_normed_mlp_at_full_size_is_one_kernel_without_spills():
    with config.patch(mode="force", effort="none"):
        code = testing.generated_code(normed_mlp, *mlp_operands(200704, 96, meta))
    assert launches(code) == ["template"]
    (build,) = offline.build_all("sm_90", kernel_sources(code))
    assert (build["spilled"], build["warnings"]) == (0, [])


def test_a_normed_mlp_passes_verification(clock):
    assert verified("input_norm", normed_mlp, *mlp_operands(70, 96), only="(back_to_back|tensor_core) 64x")
