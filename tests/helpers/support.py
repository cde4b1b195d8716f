"""Operands, ways to compile with our code, and comparisons with eager."""

import contextlib
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch._inductor.graph import GraphLowering
from torch.utils._pytree import tree_leaves, tree_map_only

import inductor_ext
from inductor_ext import _compat, _target, config, testing
from inductor_ext.autotune import cache, tuning
from inductor_ext.autotune.benchmark import tf32, verify

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
NAN, INF = float("nan"), float("inf")


def slow(*values):
    """Parameters of a test that run only with --slow."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def quarters(*shape, dtype=f16):
    """Random multiples of 1/4 in [-1, 1], whose sums of products are exact in float32 and TF32."""
    return torch.randint(-4, 5, shape, device=DEVICE, dtype=dtype).mul_(0.25)


def meta(*shape, dtype=bf16):
    return torch.empty(shape, dtype=dtype, device="meta")


@contextlib.contextmanager
def decisions():
    """Gives a list that, after the block, holds the decisions made in it."""
    made, before = [], len(inductor_ext.report())
    yield made
    made += inductor_ext.report()[before:]


@contextlib.contextmanager
def rewrites(without=None):
    """As `decisions`, for the rows of the other optimisations, apart from the one named `without`."""
    made, before = [], len(inductor_ext.report().rewrites)
    yield made
    made += [row for row in inductor_ext.report().rewrites[before:] if row.winner != without]


@contextlib.contextmanager
def forced(only=""):
    """Compile with our kernels, those whose name matches `only` if it is given. Gives the decisions."""
    if only in ("depthwise", "implicit_gemm"):  # the names of other strategies start with these
        only = rf"^{only}\b"
    backend = testing.interpreter() if DEVICE == "cpu" else contextlib.nullcontext()
    with backend, config.patch(mode="force", effort="none", _only=only), decisions() as made:
        yield made


class _Generated(BaseException):
    """Stops a compile before its code runs."""


@contextlib.contextmanager
def _collecting_code(stop=False):
    """Gives a list that gets the statements which compute or launch something, of each graph."""
    statements = []

    def collect(code):
        statements.extend(re.findall(r"^ +(?:tmp\d+ = |tl\.store|buf\d+ = |\w+\.run).*", code, re.M))
        if stop:
            raise _Generated

    with mock.patch.object(GraphLowering, "save_output_code", collect), contextlib.suppress(_Generated):
        yield statements


def _run_and_prove(by, run, only="", stop=False):
    """What `run()` gives, and the decisions. Asserts that our code took the part that `by` names.

    That is "template" if a kernel of ours must run, "lowering" if the code must at least differ from stock's,
    and "stock" if we must have left the ops alone, with a reason.
    """
    with forced(only) as made, _collecting_code() as code:
        result = run()
    templates = any(decision.ours for decision in made)
    if by == "lowering" and not templates:
        torch._dynamo.reset()
        with forced(), config.patch(mode="off"), _collecting_code(stop) as stocks_code:
            run()
        torch._dynamo.reset()
        assert code != stocks_code, "the code is stock's"
    else:
        assert made and templates == (by != "stock"), made
    return result, made


def compiled(fn, *args, by="lowering", **options):
    """The result of `fn` through our code."""
    options = {"fullgraph": True, "dynamic": False, **options}
    return _run_and_prove(by, lambda: torch.compile(fn, **options)(*args), stop=True)[0]


def assert_same(got, wanted, **tolerance):
    """Values, dtypes, and the strides of dimensions longer than 1."""
    torch.testing.assert_close(got, wanted, equal_nan=True, **tolerance)
    for left, right in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
        if isinstance(left, torch.Tensor) and left.numel():
            assert significant_strides(left) == significant_strides(right)


def significant_strides(x):
    return [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def matches_eager(fn, make_calls, only="", backward=False, strides=True, by="template", **options):
    """Compare results, arguments afterwards and gradients, call by call on one compiled function.

    `make_calls()` gives a tuple of arguments or a list of such tuples. Returns the decisions.
    """

    def run(fn):
        torch.manual_seed(0)
        calls, seen = make_calls(), []
        for args in calls if isinstance(calls, list) else [calls]:
            result = fn(*args)
            if backward:
                result.backward(torch.ones_like(result))
            seen.append((result, args, [arg.grad for arg in args if backward]))
        return seen

    wanted = run(fn)
    got, made = _run_and_prove(by, lambda: run(torch.compile(fn, **{"fullgraph": True, **options})), only)
    (assert_same if strides else torch.testing.assert_close)(got, wanted)
    return made


def merged(rewrite, fn, *args, only="", **options):
    """Checks that the rewrite is kept, and that the result is within the contract. Returns the decisions."""
    with forced(only) as made:
        got = torch.compile(fn, **{"fullgraph": True, **options})(*args)
    assert rewrite in made[-1].winner, made[-1]
    assert_within_contract(fn, args, got)
    return made


def run_with_region(name, fn, *calls, **options):
    """The results of the calls, and the number of regions in which the candidate of that name was applied."""
    with forced(), rewrites() as made:
        compiled = torch.compile(fn, fullgraph=True, **options)
        results = [compiled(*args) for args in calls]
    return results, sum(row.winner == name for row in made)


def exact_with_region(name, fn, *calls, **options):
    """That number, after checking that the results equal eager's."""
    results, count = run_with_region(name, fn, *calls, **options)
    assert_same(results, [fn(*args) for args in calls], rtol=0, atol=0)
    return count


def verify_every_config(fn, *args, only=""):
    """Runs those whose name holds `only` against stock, with outputs that start as NaN. Returns their names.

    Needs a GPU.
    """
    verdicts = {}

    class Everyone(tuning.GroupTuner):
        def __init__(self, *args):
            super().__init__(*args)
            self._all = [name for name in self.choices if only in name]

        @property
        def sources(self):  # untimed, they would be built one by one
            return super().sources + [source for name in self._all for source in self.request(name).sources]

        def run(self):
            for name in self._all:
                assert self.build(name), name
                check = verify.Check.of(self.choices[name], self.requests)
                verdicts[name] = check.passes(self.built)
            return super().run()

    with (
        mock.patch.object(tf32, "_vendor_rounds", lambda group: True),
        mock.patch.object(tuning, "GroupTuner", Everyone),
        forced(),
        config.patch(effort="full"),
        mock.patch.object(cache, "recall", lambda *_: None),
        mock.patch.object(_target, "may_time", lambda: False),
    ):
        torch.compile(fn)(*args)
    assert [name for name, agreed in verdicts.items() if not agreed] == []
    return list(verdicts)


def assert_within_contract(fn, args, got):
    """Against float64, our error is at most twice eager's."""
    exact = fn(*tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args))
    for ours, eager, true in zip(*map(tree_leaves, (got, fn(*args), exact)), strict=True):
        assert ours.dtype == eager.dtype
        assert (ours.double() - true).norm() <= 2 * (eager.double() - true).norm()


def ulps(got, exact, dtype):
    """The distance from float64 values, in units of the spacing of `dtype` there."""
    info = torch.finfo(dtype)
    spacing = info.eps * torch.exp2(torch.floor(torch.log2(exact.abs().clamp_min(info.tiny))))
    return (got.double() - exact).abs() / spacing


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(dtype)


def launches(code):
    """What the wrapper calls, in order: "template", "pointwise", "reduction" or the name of an ATen op."""
    kinds = {"tem": "template", "poi": "pointwise", "per": "reduction", "red": "reduction"}
    pattern = (
        r"^ +(?:\w+ = )?(?:triton_(\w{3})_\w+\.run|extern_kernels\.(\w+)|torch\.ops\.aten\.(\w+)\.\w+)\("
    )
    return [kinds.get(kind) or extern or op for kind, extern, op in re.findall(pattern, code, re.M)]


def kernel_sources(code, kind=""):
    """The module of each kernel whose name starts with `triton_<kind>`. Torch 2.16 does not quote them."""
    quoted = re.findall(r"async_compile\.triton\('\w+', '''(.*?)'''", code, re.S)
    bare = re.findall(
        r"^# kernel path.*?^(import .*?)(?=^# kernel path|^async_compile\.wait)", code, re.M | re.S
    )
    return [source for source in quoted or bare if f"\ndef triton_{kind}" in source]


def kernel_text(only, fn, *args):
    """Of the one template, without the name and the decorator, which differ between torch versions."""
    with config.patch(mode="force", effort="full", _only=only), torch.no_grad():
        code = testing.generated_code(fn, *args)
    body = re.search(r"^def triton_tem\w+(.*?\n)\n\ntriton_tem\w+ = ", code, re.M | re.S)[1]
    for new, old in _compat.GLUON_NAMES.items():
        body = body.replace(old, new)
    return "def kernel" + re.sub(r"(?<=\w)_triton_tem\w+", "", body)  # 2.16 adds that to each helper's name


def python(*arguments, **environment):
    """Run a new Python process, and give what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
