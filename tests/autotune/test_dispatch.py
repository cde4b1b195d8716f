"""With dynamic sizes, each call runs the kernel that won at its size."""

import dataclasses
import re
import tempfile

import pytest
import torch
import torch.nn.functional as F
from helpers.clock import sabotage
from helpers.convolutions import channels_last
from helpers.support import assert_same, decisions, f32
from helpers.support import quarters as q
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.utils import run_and_get_code

from inductor_ext import _sizes, config
from inductor_ext.autotune import dispatch, shape_buckets, task
from inductor_ext.autotune.benchmark import tf32
from inductor_ext.autotune.benchmark.timer import Timing
from inductor_ext.autotune.group_tuner import GroupTuner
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


SMALL, MIDDLE, LARGE = "small", "middle", "large"


def size_of(group):
    """The rows of a matmul, or the images of a convolution."""
    return _sizes.hint(group.buffer.layout.size[0])


class Script:
    """Scripted estimates and times, as shares of stock's, and a record of the tuner's work.

    By default stock is fastest up to 8 rows or images, `SMALL` at 16, and `LARGE` from there on.
    """

    def __init__(self):
        self.estimate = lambda size, name: 0.5 if size > 8 and name == (SMALL, LARGE)[size > 16] else 1.2
        self.time = lambda size, name: self.estimate(size, name)
        self.timed, self.verified = [], []

    @property
    def sizes(self):
        return sorted(size for size, _ in self.timed)

    def run(self, fn, make, sizes, only="tensor_core", bounds=(2, 64), **settings):
        calls = [make(size) for size in sizes]
        for tensor in calls[0]:
            if tensor.shape[0] == sizes[0]:
                torch._dynamo.mark_dynamic(tensor, 0, min=bounds[0], max=bounds[1])
        compiled, copies = torch.compile(fn), [[tensor.clone() for tensor in args] for args in calls]
        with config.patch({"mode": "auto", "effort": "quick", "_only": only} | settings), decisions() as made:
            first, (code,) = run_and_get_code(compiled, *calls[0])
            with torch._dynamo.config.patch(error_on_recompile=True):
                got = [first, *(compiled(*args) for args in calls[1:])]
        assert_same((got, calls), ([fn(*args) for args in copies], list(map(tuple, copies))))
        return made, code


@pytest.fixture
def script(clock, monkeypatch):
    script, rank, time, verify = Script(), task.rank, GroupTuner.time, GroupTuner.verify

    def scripted_rank(group):
        choices, refusals = rank(group)
        stock = group.problem.stock_cycles(group.epilogue)
        choices = sorted(choices, key=str)[:3]
        for name, choice in zip((SMALL, MIDDLE, LARGE), choices, strict=True):
            cycles = stock * script.estimate(size_of(group), name)
            choice.name, choice.config = name, dataclasses.replace(choice.config, name=name, cycles=cycles)
        return sorted(choices, key=lambda choice: choice.config.cycles), refusals

    def scripted_time(self, names):
        script.timed.append((size := size_of(self.group), sorted(names)))
        clock.times = lambda name: Timing(*[100 * (script.time(size, name) if name in names else 1)] * 2, 10)
        return time(self, names)

    def noted_verify(self, name):
        script.verified.append((size_of(self.group), name))
        return verify(self, name)

    monkeypatch.setattr(task, "rank", scripted_rank)
    monkeypatch.setattr(GroupTuner, "time", scripted_time)
    monkeypatch.setattr(GroupTuner, "verify", noted_verify)
    return script


def relu_of_product(a, b):
    return (a @ b).relu()


def operands(rows):
    return q(rows, 48), q(48, 40)


def kernels(decision):
    """By rising size. None stands for stock."""
    names = list(decision.by_size.values()) or [decision.winner]
    return [None if name.startswith("cuBLAS") else name for name in names]


SIZES = [16, 4, 2, 15, 32, 33, 64]
EPILOGUES = {
    "in place": lambda y, r: y.relu(),
    "none": lambda y, r: y,
    "product kept": lambda y, r: (y, y.relu()),
    "wider": lambda y, r: y.float() * 3,
    "residual that stock would overwrite": lambda y, r: (y, y + r.cummax(1).values),
    "update": lambda y, r: r.add_(y),
}


@pytest.mark.parametrize("epilogue", EPILOGUES.values(), ids=list(EPILOGUES))
def test_matmul(script, epilogue):
    (decision,), code = script.run(
        lambda a, b, r: epilogue(a @ b, r), lambda m: (*operands(m), q(m, 40)), SIZES
    )
    assert re.findall(r"if s\d+ >= (\d+):", code) == ["33", "16"]
    assert kernels(decision) == [None, SMALL, LARGE]


@pytest.mark.parametrize("name", ["in place", "none", "product kept", "wider"])
def test_convolution(script, name):
    def fn(x, w):
        return EPILOGUES[name](F.conv2d(x, w, padding=1), None)

    def make(images):
        return channels_last(q(images, 8, 3, 3)), channels_last(q(24, 8, 3, 3))

    _, code = script.run(fn, make, SIZES, only="implicit_gemm")
    assert re.search(r"else:\n( +(del|#).*\n)* +buf\d+ = extern_kernels.convolution", code)


def test_equal_groups_share_their_outcomes(script):
    made, code = script.run(lambda a, b: ((a @ b).relu() @ b).relu(), lambda m: (q(m, 48), q(48, 48)), SIZES)
    assert (script.sizes, len(script.verified), code.count(">= 33:")) == ([16], 2, 2)
    assert made[0].by_size == made[1].by_size


@pytest.mark.parametrize(("effort", "timed"), [("none", []), ("quick", [16]), ("full", [4, 16, 64])])
def test_nothing_runs_far_above_the_size_that_was_seen(script, effort, timed):
    (decision,), _ = script.run(relu_of_product, operands, [16, 300], bounds=(2, 4096), effort=effort)
    assert (script.sizes, kernels(decision)) == (timed, [None, SMALL, LARGE])
    assert script.verified == [(16, SMALL), (max([16, *timed]), LARGE)]


def test_a_second_compile_times_and_verifies_nothing(script):
    first, _ = script.run(relu_of_product, operands, [16])
    torch._dynamo.reset()
    script.timed, script.verified = [], []
    second, _ = script.run(relu_of_product, operands, [16])
    assert (script.timed, script.verified, second[0].by_size) == ([], [], first[0].by_size)


@pytest.mark.parametrize(("large", "wanted"), [(0.48, [SMALL]), (0.4, [SMALL, LARGE])])
def test_another_kernel_is_built_only_for_a_clear_gain(script, large, wanted):
    script.estimate = lambda size, name: {SMALL: 0.5, LARGE: large if size > 16 else 0.9}.get(name, 1.2)
    (decision,), _ = script.run(relu_of_product, operands, [16, 64])
    assert kernels(decision) == wanted


@pytest.mark.parametrize(
    ("estimates", "time", "wanted"),
    [
        pytest.param((0.5, 0.8), 0.9, {"s < 17": SMALL, "s >= 17": None}, id="slower holds at every size"),
        pytest.param((1.1, 1.1), 0.6, {"s < 65": SMALL, "s >= 65": None}, id="faster holds only nearby"),
        pytest.param((0.5, 0.5), 0.98, {}, id="a loss holds"),
    ],
)
def test_times_correct_the_estimates(script, estimates, time, wanted):
    script.estimate = lambda size, name: estimates[size > 16] if name == SMALL else 3
    script.time = lambda size, name: time if name == SMALL else 3
    (decision,), _ = script.run(relu_of_product, operands, [16], bounds=(4, 1024))
    ranges = [re.sub(r"s\d+", "s", sizes) for sizes in decision.by_size]
    assert (dict(zip(ranges, kernels(decision), strict=False)), decision.ours) == (wanted, bool(wanted))


def test_a_wrong_kernel_for_larger_sizes_is_dropped(script, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sabotage(monkeypatch, LARGE, "(cols < 40)", "(cols < 39)")
    with pytest.warns(UserWarning, match=f"dropped {LARGE}"):
        (decision,), _ = script.run(relu_of_product, operands, SIZES)
    assert kernels(decision) == [None, SMALL, None]
    assert "differs" in decision.refusals[LARGE]


@pytest.mark.parametrize("first", [16, 64])
def test_one_kernel_serves_on_both_sides_of_another(script, first):
    script.estimate = lambda size, name: 0.5 if name == (LARGE, SMALL)[size == 16] else 1.2
    (decision,), _ = script.run(relu_of_product, operands, [first, *SIZES])
    assert kernels(decision) == [LARGE, SMALL, LARGE]


def test_a_kernel_that_was_wrong_when_timed_is_not_tried_at_other_sizes(script, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sabotage(monkeypatch, SMALL, "(cols < 40)", "(cols < 39)")
    script.estimate = lambda size, name: {SMALL: 0.3, LARGE: 0.5}.get(name, 1.2)
    with pytest.warns(UserWarning, match=f"dropped {SMALL}"):
        (decision,), _ = script.run(relu_of_product, operands, SIZES)
    assert kernels(decision) == [LARGE]
    assert [size for size, name in script.verified if name == SMALL] == [16]


@pytest.fixture
def merging(script, monkeypatch):
    """Runs a gated MLP. `merged` and `single` give the estimates by size, as shares of stock's time.

    At the call's size, the merged kernel takes `time` times as long as stock, and the others as estimated.
    """

    def run(merged, single=lambda size, name: 5, time=0.9, **settings):
        def rank(group, scripted=task.rank):
            choices, refusals = scripted(group)
            parts = sum(op.problem.stock_cycles(op.epilogue) for op in group.ops) + group.cycles_around
            for choice in choices:
                share = merged(size_of(group)) if group.members else single(size_of(group), choice.name)
                choice.config = dataclasses.replace(choice.config, cycles=share * parts)
            return sorted(choices, key=lambda choice: choice.config.cycles), refusals

        def timed(self, names, scripted=GroupTuner.time):
            script.time = (lambda size, name: time) if self.group.members else single
            return scripted(self, names)

        monkeypatch.setattr(task, "rank", rank)
        monkeypatch.setattr(GroupTuner, "time", timed)
        made, _ = script.run(
            lambda x, g, u: F.linear(x, g).relu() * F.linear(x, u),
            lambda m: (q(m, 48), q(72, 48), q(72, 48)),
            [16, 2, 17, 64, 200],
            bounds=(2, 256),
            **settings,
        )
        return made[-1]

    return run


def test_a_merged_kernel_that_was_faster_than_estimated_serves_all_sizes(merging):
    decision = merging(lambda size: 1.1)
    assert ("gated_mlp" in decision.optimisations, decision.by_size) == (True, {})


def test_where_a_merged_kernel_is_expected_to_lose_its_members_run(merging):
    decision = merging(lambda size: 2 if size > 16 else 1.1)
    assert ("gated_mlp" in decision.optimisations, kernels(decision)) == (True, [SMALL, None])


def test_the_members_change_their_kernels_where_they_would_have(merging):
    def single(size, name):
        return 0.6 if name == (MIDDLE, LARGE)[size > 64] and size > 16 else 5

    decision = merging(lambda size: 2 if size > 16 else 1.1, single)
    assert re.findall(r">= (\d+)", " ".join(decision.by_size)) == ["17", "64", "129"]
    assert kernels(decision) == [SMALL, None, f"{MIDDLE} then {MIDDLE}", f"{LARGE} then {LARGE}"]


@pytest.mark.parametrize("why", ["it lost when timed", "its members are not verified", "no branches"])
def test_a_merged_kernel_that_loses_somewhere_is_dropped(merging, request, why):
    if why == "no branches":
        request.getfixturevalue("without_branches")
    decision = merging(
        lambda size: 2 if size > 16 else 0.5,
        time=1.1 if why == "it lost when timed" else 0.5,
        effort="none" if why == "its members are not verified" else "quick",
    )
    assert "gated_mlp" in decision.refusals and "gated_mlp" not in decision.optimisations


def recompiled(sizes, columns=(40, 40, 40)):
    """Calls one function at each size, and leaves it to Dynamo to make sizes dynamic."""
    compiled = torch.compile(relu_of_product)
    with config.patch(mode="auto", effort="quick", _only="tensor_core"), decisions() as made:
        for rows, width in zip(sizes, columns, strict=False):
            args = q(rows, 48), q(48, width)
            assert_same(compiled(*args), relu_of_product(*args))
    return made


ALL = sorted([SMALL, MIDDLE, LARGE])


@pytest.mark.parametrize(
    ("second", "timed"),
    [
        (100, [(100, [LARGE, MIDDLE])]),
        (256, [(64, [MIDDLE]), (256, [LARGE, MIDDLE])]),
        (2, [(2, ALL), (64, [MIDDLE])]),
    ],
)
def test_a_recompile_starts_from_the_winner_of_the_static_graph(script, second, timed):
    script.time = lambda size, name: 0.4 if name == MIDDLE else 0.9
    made = recompiled([64, second])
    assert (script.timed[0], sorted(script.timed[1:])) == ((64, ALL), timed)
    assert made[-1].winner == MIDDLE


def test_a_third_graph_starts_from_both_earlier_ones(script):
    script.time = lambda size, name: 0.4 if name == (MIDDLE, SMALL)[size < 64] else 0.9
    recompiled([64, 4, 400], columns=[40, 40, 48])
    # The earlier sizes have the same work in fewer, wider rows.
    assert sorted(script.timed[3:]) == [(3, [SMALL]), (53, [MIDDLE]), (400, ALL)]


def test_no_size_is_tried_that_a_guard_rules_out(script):
    def fn(a, b):
        torch._check(a.shape[0] % 3 == 0)
        return (a @ b).relu()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch._dynamo, "mark_dynamic", lambda x, dim, **_: torch._dynamo.maybe_mark_dynamic(x, dim)
        )
        patch.setattr(shape_buckets, "_MOST_STEPS", 3)
        script.estimate = lambda size, name: 0.5
        script.run(fn, operands, [12, 6, 51], effort="full")
    assert script.sizes == [3, 12, 48]


def test_sizes_that_the_library_rejects_stay_with_stock(script, monkeypatch, recwarn):
    def fussy(a, b, out):
        if len(a) < 3:
            raise RuntimeError("too few rows")
        torch.mm(a, b, out=out)

    monkeypatch.setattr(extern_kernels, "mm", fussy)
    script.estimate = lambda size, name: 0.5 if name == SMALL else 1.2
    (decision,), code = script.run(relu_of_product, operands, [16, 4, 64])
    assert (kernels(decision), re.findall(r"if s\d+ >= (\d+):", code)) == ([None, SMALL], ["4"])
    assert not [warning for warning in recwarn if "inductor_ext" in str(warning.message)]


def test_tf32_is_not_used_at_small_sizes_at_which_the_vendor_does_not_use_it(script, monkeypatch):
    monkeypatch.setattr(common, "takes_tf32", lambda *_: True)
    monkeypatch.setattr(tf32, "_vendor_rounds", lambda group: size_of(group) > 4)
    script.estimate = lambda size, name: 0.5 if name == SMALL else 1.2
    (decision,), code = script.run(torch.mm, lambda m: (q(m, 48, dtype=f32), q(48, 40, dtype=f32)), [64, 4])
    assert (kernels(decision), re.findall(r"if s\d+ >= (\d+):", code)) == ([None, SMALL], ["16"])


@pytest.fixture
def without_branches(monkeypatch):
    """Chooses as for the C++ wrapper. The code is Python's, since the interpreter has no other."""
    monkeypatch.setattr(shape_buckets, "one_kernel_for_all", lambda: True)


@pytest.mark.parametrize("effort", ["none", "quick"])
def test_the_cpp_wrapper_gets_a_kernel_that_loses_at_no_size(script, without_branches, effort):
    default = script.estimate
    script.estimate = lambda size, name: (0.8 if size > 4 else 1) if name == MIDDLE else default(size, name)
    made, code = script.run(
        lambda a, b: ((a @ b).relu() @ b).relu(), lambda m: (q(m, 48), q(48, 48)), SIZES, effort=effort
    )
    assert list(map(kernels, made)) == [[MIDDLE]] * 2
    assert script.timed == [(16, [MIDDLE])] * (effort == "quick")
    assert "extern_kernels.mm" not in code


@pytest.mark.parametrize("mode", ["auto", "force"])
def test_the_cpp_wrapper_keeps_stock_if_each_kernel_loses_somewhere(script, without_branches, mode):
    script.estimate = lambda size, name: 0.5 if size > 2 else 1.2
    (decision,), _ = script.run(relu_of_product, operands, SIZES, mode=mode)
    assert (decision.ours, decision.by_size) == (mode == "force", {})
    assert decision.ours or re.search(r"one kernel at all sizes, and at s\d+=2", decision.reason)
