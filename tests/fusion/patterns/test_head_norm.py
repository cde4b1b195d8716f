"""A norm over each head, in the kernel that makes the heads."""

import pytest
import torch.nn.functional as F
from helpers import offline
from helpers import transformers_parts as parts
from helpers.support import kernel_sources, launches, matches_eager, merged, meta
from helpers.support import quarters as q

from inductor_ext import config, testing


def normed_and_turned(x, w, scale, cos, sin):
    return parts.rotate(parts.rms_norm(parts.heads(x, w, len(scale)), scale), cos, sin)


def test_an_rms_norm_with_its_rotary_embedding():
    args = q(2, 19, 40), q(96, 40), q(32), q(19, 32), q(19, 32)
    merged("head_norm", normed_and_turned, *args, options=parts.AS_ON_A_GPU)


def test_a_layer_norm_whose_mean_is_large():
    def fn(x, w, bias, scale, shift):
        return F.layer_norm(F.linear(x, w, bias).unflatten(-1, (-1, 16)), (16,), scale, shift)

    merged("head_norm", fn, q(21, 40), q(48, 40), q(48) + 100, q(16), q(16))


def test_dynamic_rows_and_statistics_that_are_kept():
    def fn(x, w):
        y = F.linear(x, w).view(-1, 2, 16).float()
        mean = y.mean(-1, keepdim=True)
        return y - mean, mean

    made = matches_eager(fn, lambda: [(q(m, 24), q(32, 24)) for m in (5, 70)])
    assert ["head_norm" in decision.winner for decision in made] == [True, True]


@pytest.mark.parametrize(
    "summed",
    [lambda y: y.view(16, 16, 3).mT, lambda y: y.T, lambda y: y.view(16, 2, 24), lambda y: y.view(-1, 32)],
    ids=["every third column", "down the columns", "heads of 24", "across the ends of rows"],
)
def test_other_sums_are_refused(summed):
    def fn(x, w):
        y = summed(F.linear(x, w).float())
        return y - y.sum(-1, keepdim=True)

    (decision,) = matches_eager(fn, lambda: (q(16, 40), q(48, 40)), strides=False)
    assert "head_norm" not in decision.winner


@pytest.mark.parametrize("form", ["unrolled", "2 looped"])
@pytest.mark.slow
def test_it_builds_at_full_size(form):
    args = meta(4, 1024, 2048), meta(4096, 2048), meta(128), meta(1024, 128), meta(1024, 128)
    with config.patch(mode="force", effort="none", _only=f"pingpong .* {form}"):
        code = testing.generated_code(normed_and_turned, *args)
    assert launches(code) == ["template"]
    (build,) = offline.build_all("sm_90", kernel_sources(code))
    assert "error" not in build
    assert (build["spilled"] <= offline.SPILL_LIMIT, build["warnings"]) == (True, [])
