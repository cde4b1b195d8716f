"""With dynamic sizes, each call runs the kernel that won at its size."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers.convolutions import channels_last
from helpers.support import assert_same, decisions, f32
from helpers.support import quarters as q
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.utils import run_and_get_code

from inductor_ext import _sizes, config
from inductor_ext.autotune import dispatch, shape_buckets, tuning
from inductor_ext.autotune.benchmark import tf32
from inductor_ext.autotune.benchmark.timer import Timing
from inductor_ext.lowering.kernel import common


@pytest.mark.parametrize(
    ("winners", "starts"),
    [
        (["a", "a", "a"], {0: 0}),
        (["a", "b", "b"], {0: 0, 1: 9}),
        ([None, None, "a"], {0: 0, 2: 64}),
        (["a", None, "b"], {0: 0, 1: 5, 2: 64}),
    ],
)
def test_ours_runs_only_between_sizes_at_which_it_won(winners, starts):
    assert dispatch.thresholds(list(zip([4, 16, 64], winners, strict=True))) == starts


@pytest.fixture
def by_size(clock, monkeypatch):
    """Stock wins up to 8 rows or images, the first choice at 16, and the last choice from there on."""
    tuned, time = [], tuning.GroupTuner.time

    def scripted(self, names):
        (symbol,) = self.group.work.free_symbols
        tuned.append(size := _sizes.hint(symbol))
        best = self.group.stock_name if size <= 8 else names[0] if size == 16 else names[-1]
        clock.times = lambda name: Timing(*[50 if name == best else 100] * 2, 10)
        return time(self, names)

    def run(fn, make, sizes, only="tensor_core", bounds=(2, 64)):
        calls = [make(size) for size in sizes]
        for tensor in calls[0]:
            if tensor.shape[0] == sizes[0]:
                torch._dynamo.mark_dynamic(tensor, 0, min=bounds[0], max=bounds[1])
        compiled, copies = torch.compile(fn), [[tensor.clone() for tensor in args] for args in calls]
        with config.patch(mode="auto", effort="quick", _only=only), decisions() as made:
            first, (code,) = run_and_get_code(compiled, *calls[0])
            with torch._dynamo.config.patch(error_on_recompile=True):
                got = [first, *(compiled(*args) for args in calls[1:])]
        assert_same((got, calls), ([fn(*args) for args in copies], list(map(tuple, copies))))
        return made, code, tuned

    monkeypatch.setattr(tuning.GroupTuner, "time", scripted)
    return run


SIZES = [4, 2, 15, 16, 32, 33, 64]
EPILOGUES = {
    "in place": lambda y, r: y.relu(),
    "none": lambda y, r: y,
    "product kept": lambda y, r: (y, y.relu()),
    "wider": lambda y, r: y.float() * 3,
    "residual that stock would overwrite": lambda y, r: (y, y + r.cummax(1).values),
    "update": lambda y, r: r.add_(y),
}


@pytest.mark.parametrize("epilogue", EPILOGUES.values(), ids=list(EPILOGUES))
def test_matmul(by_size, epilogue):
    (decision,), code, tuned = by_size(
        lambda a, b, r: epilogue(a @ b, r), lambda m: (q(m, 48), q(48, 40), q(m, 40)), SIZES
    )
    assert tuned == [2, 4, 16, 64]
    assert re.findall(r"if s\d+ >= (\d+):", code) == ["33", "16"]
    assert [name.split()[0] for name in decision.by_size.values()] == ["cuBLAS", "tensor_core", "tensor_core"]
    assert not decision.ours


@pytest.mark.parametrize("name", ["in place", "none", "product kept", "wider"])
def test_convolution(by_size, name):
    def fn(x, w):
        return EPILOGUES[name](F.conv2d(x, w, padding=1), None)

    def make(images):
        return channels_last(q(images, 8, 3, 3)), channels_last(q(24, 8, 3, 3))

    _, code, _ = by_size(fn, make, SIZES, only="implicit_gemm")
    assert re.search(r"else:\n( +(del|#).*\n)* +buf\d+ = extern_kernels.convolution", code)


def test_equal_groups_share_their_outcomes(by_size):
    made, code, tuned = by_size(
        lambda a, b: ((a @ b).relu() @ b).relu(), lambda m: (q(m, 48), q(48, 48)), SIZES
    )
    assert (tuned, code.count(">= 33:")) == ([2, 4, 16, 64], 2)
    assert made[0].by_size == made[1].by_size


def test_no_size_is_tried_that_a_guard_rules_out(by_size):
    def fn(a, b):
        torch._check(a.shape[0] % 3 == 0)
        return (a @ b).relu()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch._dynamo, "mark_dynamic", lambda x, dim, **_: torch._dynamo.maybe_mark_dynamic(x, dim)
        )
        patch.setattr(shape_buckets, "_MOST_STEPS", 3)
        _, _, tuned = by_size(fn, lambda m: (q(m, 48), q(48, 40)), [12, 6, 51])
    assert tuned == [3, 12, 48, 192]


def test_sizes_that_the_library_rejects_stay_with_stock(by_size, monkeypatch, recwarn):
    def fussy(a, b, out):
        if len(a) < 3:
            raise RuntimeError("too few rows")
        torch.mm(a, b, out=out)

    monkeypatch.setattr(extern_kernels, "mm", fussy)
    (decision,), _, tuned = by_size(lambda a, b: (a @ b).relu(), lambda m: (q(m, 48), q(48, 40)), [4, 16, 64])
    assert (tuned, len(decision.by_size)) == ([4, 16, 64], 3)
    assert not [warning for warning in recwarn if "inductor_ext" in str(warning.message)]


def test_tf32_is_used_only_at_sizes_at_which_the_vendor_uses_it(by_size, monkeypatch):
    monkeypatch.setattr(common, "takes_tf32", lambda *_: True)
    monkeypatch.setattr(tf32, "_vendor_rounds", lambda group: _sizes.hint(group.work) < 64)
    _, _, tuned = by_size(torch.mm, lambda m: (q(m, 48, dtype=f32), q(48, 40, dtype=f32)), [4, 64])
    assert tuned == [2, 4, 16]
