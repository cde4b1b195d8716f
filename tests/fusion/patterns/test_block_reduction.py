"""A loss takes its row maxima and sums by blocks of the logits, in the epilogue of the output head."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import offline
from helpers.support import DEVICE, INF, NAN, decisions, forced, launches, meta, quarters, rewrites
from torch._inductor import inductor_prims

from inductor_ext import config, testing
from inductor_ext.autotune.benchmark.timer import Timing
from inductor_ext.lowering.kernel import log_softmax
from inductor_ext.problem.device import MODELS


def picked(logits, labels):
    """What stock makes of `log_softmax` and `gather` on a GPU. It does not on the CPU."""
    logits = logits.float()
    maxima, sums = inductor_prims.prepare_softmax_online(logits, -1)
    return (logits - maxima - sums.log()).gather(-1, labels[..., None])


def capped(x, weight, bias, labels):
    logits = torch.tanh(F.linear(x, weight, bias).float() / 4) * 4
    return picked(logits, labels), logits


def plain(x, weight, bias, labels):
    return picked(F.linear(x, weight, bias), labels)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(log_softmax, "_LARGE", 1)
    monkeypatch.setattr(log_softmax, "_LONG_ROW", 1)


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(("fn", "words", "dynamic"), [(plain, 256, False), (capped, 192, True)])
def test_the_result_is_eagers(fn, words, dynamic):
    x, weight, bias = quarters(2, 3, 32), quarters(words, 32), quarters(words)
    labels = torch.randint(128, words, (2, 3), device=DEVICE)
    bias[:128], x[0, 1, 5] = -INF, NAN  # whole blocks of masked words, and a row of NaN
    if dynamic:
        for rows in (x, labels):
            torch._dynamo.mark_dynamic(rows, 1)
    with forced("^tensor_core" if DEVICE == "cpu" else "") as made, rewrites() as rows:
        got = torch.compile(fn, fullgraph=True)(x, weight, bias, labels)
    assert "log_softmax" in [row.winner for row in rows] and "block_reduction" in made[-1].winner
    torch.testing.assert_close(got, fn(x, weight, bias, labels), equal_nan=True)


@pytest.mark.usefixtures("small")
@pytest.mark.filterwarnings("error:inductor_ext")
def test_it_is_kept_only_if_it_is_timed_and_verified(clock):
    args = quarters(6, 32), quarters(192, 32), quarters(192), torch.arange(6, device=DEVICE)
    clock.times = lambda name: Timing(
        *[40 if "block_reduction" in name or name == "log_softmax" else 100] * 2, 10
    )
    for effort in ("none", "quick"):
        torch._dynamo.reset()
        with (
            config.patch(mode="auto", effort=effort, _only="^tensor_core .*block_reduction"),
            decisions() as made,
        ):
            torch.testing.assert_close(torch.compile(plain)(*args), plain(*args))
        assert ("block_reduction" in made[-1].winner) == (effort == "quick")


@pytest.mark.parametrize("width", [64, 96])
def test_the_maxima_of_blocks_keep_a_nan(width):
    def fn(x, weight, other):
        return (F.linear(x, weight) + other).view(5, -1, width).amax(-1)

    args = quarters(5, 32), quarters(192, 32), quarters(5, 192).float()
    args[2][3, 100] = NAN
    with forced() as made:
        got = torch.compile(fn)(*args)
    assert ("block_reduction" in made[-1].winner) == (width == 64)
    torch.testing.assert_close(got, fn(*args), equal_nan=True)


def test_blocks_that_do_not_lie_along_a_row_stay_outside():
    def fn(x, weight):
        return F.linear(x, weight).float().view(4096, 64, -1).amax(1)

    with config.patch(mode="force"):
        assert launches(testing.generated_code(fn, meta(4096, 256), meta(8192, 256))) == [
            "template",
            "reduction",
        ]


def head(words=128256):
    return meta(4, 1024, 2048), meta(words, 2048), meta(4096, dtype=torch.int64)


def loss(x, weight, labels, **options):
    return F.cross_entropy(F.linear(x, weight).float().flatten(0, 1), labels, **options)


def test_blocks_stay_in_registers_however_many_a_row_has():
    args = meta(4096, 2048), meta(1187 * 128, 2048), None, meta(4096, dtype=torch.int64)
    with config.patch(disable=["block_reduction"]):
        assert re.search(r"triton_per_\w+\.run\(.*, 128, stream", testing.generated_code(plain, *args))


def test_a_cross_entropy_reads_one_logit_of_each_row_and_checks_its_label():
    with config.patch(mode="force"):
        code = testing.generated_code(loss, *head())
    assert "with_block_reduction" in code and "r0_numel = 128256" not in code
    assert code.count("(4096, 128256), (128256, 1), torch.") == 1
    assert "index out of bounds" in code


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (loss, 50257),
        (lambda *args: loss(*args, label_smoothing=0.1), 8192),
        (lambda x, weight, _: F.linear(x, weight).float().log_softmax(-1), 8192),
    ],
)
def test_other_rows_stay_with_stock(fn, words):
    with rewrites() as made:
        testing.generated_code(fn, *head(words))
    assert "log_softmax" not in [row.winner for row in made]


@pytest.mark.slow
def test_the_kernel_for_hopper_builds_without_spills():
    with config.patch(mode="force", _only="^pingpong 128x128.* block_reduction"):
        built = offline.build_choices("sm_90", loss, *head(), most=1)
    (figures,) = built.values()
    assert figures["spilled"] <= offline.SPILL_LIMIT and not figures["warnings"]
    assert figures["shared"] <= MODELS["sm_90"].shared_per_program
