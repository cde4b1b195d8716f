"""At the sizes at which a merged kernel loses, its members run as they would have without it."""

import pytest
import torch
import torch.nn.functional as F
from helpers import transformers_parts as parts
from helpers.convolutions import channels_last
from helpers.support import assert_same, f32, forced, slow
from helpers.support import quarters as q
from torch._inductor.utils import run_and_get_code

from inductor_ext import config
from inductor_ext.autotune import extrapolation
from inductor_ext.autotune.benchmark import tf32
from inductor_ext.autotune.outcome import Outcome
from inductor_ext.lowering.kernel import common

SIZES = [16, 3, 40]


def rows(size):
    return q(size, 32), q(64, 32), q(64, 32)


def quantised(size):
    return q(size, 32), (q(64, 32) * 4).to(torch.int8), q(64)


def images(size):
    return tuple(map(channels_last, (q(size, 24, 4, 4), q(16, 24, 1, 1), q(16, 24, 1, 1))))


def rotated(x, w, v):
    return parts.rotate(F.linear(x, w).unflatten(-1, (-1, 16)), w[0, :16], v[0, :16]), F.linear(x, v)


def of_some_channels(x, w, v):
    return F.conv2d(channels_last(x[:, :16]), channels_last(w[:, :16].repeat(1, 1, 3, 3))).relu()


def narrow_mlp(x, w, v):
    return F.linear(x, w).relu() @ v


def separable(x, w, v):
    filters = channels_last(w[:9].reshape(3, 3, 24, 1).permute(2, 3, 0, 1))
    return F.conv2d(F.conv2d(x, filters, padding=1, groups=24).relu(), v).relu()


def centred_mlp(x, w, v):
    return narrow_mlp(x - x.sum(-1, keepdim=True).sign(), w, v)


CASES = {
    "conv_pair": (separable, images),
    "input_norm": (centred_mlp, rows),
    "gated_mlp": (lambda x, w, v: F.linear(x, w).relu() * F.linear(x, v), rows),
    "shared_input": (lambda x, w, v: (F.linear(x, w).relu(), F.linear(x, v)), rows),
    "back_to_back": (narrow_mlp, rows),
    "norm": (lambda x, w, v: (y := F.linear(x, w) + v[:, 0], y - y.sum(-1, keepdim=True)), rows),
    "dequant": (parts.int8_weights, quantised),
    "rotary shared_input": (rotated, rows),
    "two_products": (lambda x, w, v: (F.conv2d(x, w) * 2 + F.conv2d(x.flip(0).cumsum(0), v)).relu(), images),
    "strided_input": (of_some_channels, images),
}


@pytest.fixture(params=["stock", *slow("ours")])
def members(request, monkeypatch):
    """Merged kernels win only at the first call's size. Elsewhere their members run this."""
    outcome = extrapolation._outcome

    def scripted(bucket, timed, used):
        loses = bucket.group.members or request.param == "stock"
        return Outcome(None, "it loses") if loses else outcome(bucket, timed, used)

    monkeypatch.setattr(extrapolation, "_outcome", scripted)
    return request.param


@pytest.mark.filterwarnings("error:inductor_ext")
@pytest.mark.parametrize("patterns", CASES)
def test_each_branch_gives_eagers_result(members, patterns):
    fn, make = CASES[patterns]
    calls, compiled = list(map(make, SIZES)), torch.compile(fn, fullgraph=True, options=parts.AS_ON_A_GPU)
    torch._dynamo.mark_dynamic(calls[0][0], 0, min=2, max=64)
    with forced() as made, config.patch(effort="quick"), torch._dynamo.config.patch(error_on_recompile=True):
        got = [compiled(*args) for args in calls]
    assert_same(got, [fn(*args) for args in calls])
    (smallest, *_, largest) = kernels = list(made[-1].by_size.values())
    assert [all(name in it for name in patterns.split()) for it in kernels].count(True) == 1
    for apart in (smallest, largest):
        assert " with " not in apart and apart.startswith(("cuBLAS", "cuDNN")) == (members == "stock")


@pytest.mark.interpreter
@pytest.mark.parametrize("members", ["ours"], indirect=True)
def test_a_merge_is_dropped_if_only_its_member_checks_the_tf32_switch(members, monkeypatch):
    """The merged kernel is exact, so its branches would keep TF32 after the switch is turned off."""
    monkeypatch.setattr(common, "takes_tf32", lambda output, *_: output.get_dtype() == f32)
    monkeypatch.setattr(tf32, "_vendor_rounds", lambda group: True)

    def fn(x, w, v):
        return F.conv2d(x.float().cumsum(0), v.float()) + F.conv2d(x, w)

    x, w, v = images(16)
    torch._dynamo.mark_dynamic(x, 0, min=16, max=64)
    with forced() as made:
        _, (code,) = run_and_get_code(torch.compile(fn), x, w, v)
    assert made[-1].refusals["two_products"] == "it loses" and code.count("if not (") == 1
