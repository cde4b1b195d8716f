"""A kernel that was chosen for one call is right at every size, and as lean as at static sizes."""

import itertools
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from helpers import offline
from helpers.convolutions import Conv, channels_last
from helpers.dynamic import exact_at_each_size, first_calls_kernels
from helpers.rehearsal import Rehearsal
from helpers.support import DEVICE, decisions, forced, meta
from helpers.support import quarters as q

from inductor_ext import config, testing
from inductor_ext.codegen.jinja import JINJA
from inductor_ext.templates.parts import tiles

gpu = pytest.mark.gpu
MANY = 1 if DEVICE == "cpu" else 40  # a GPU takes so many times the tiles to fill


def check(only, fn, make, sizes):
    with decisions() as made:
        exact_at_each_size(fn, make, sizes, only)
    (decision,) = made
    if "sm_" in (reason := decision.refusals.get(re.match(r"\w+", only)[0], "")):
        pytest.skip(reason)
    assert decision.ours and re.search(only, decision.winner), decision


def dynamic(x, *dimensions):
    torch._dynamo.mark_dynamic(x, dimensions)
    return x


def linear(x, w):
    return F.linear(x, w).relu()


def test_no_template_takes_a_name_that_inductor_may_need():
    """A local `ks2` would hide the third dynamic size, and so do harm only where there are three."""
    taken = re.compile(r"\b(?:ks|tmp|(?:in_|out_)+ptr)(?:\d|\{\{)")
    sources = {name: JINJA.loader.get_source(JINJA, name)[0] for name in JINJA.list_templates(["jinja"])}
    assert sources and [name for name, text in sources.items() if taken.search(text)] == []


@triton.jit
def _divide(numbers, divisor, inverse, COUNT: tl.constexpr):
    at = numbers + tl.arange(0, COUNT)
    tl.store(at, tiles.quotient(tl.load(at), divisor, inverse))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_quotient_is_exact_up_to_the_largest_index(dtype):
    largest = torch.iinfo(dtype).max
    for divisor in (1, 2, 3, 7, 56, 12544, 46341, 2**30 + 1, 2**31 - 1):
        multiples = np.linspace(0, 2**31 // divisor, 85).astype(int) * divisor
        near = [min(max(int(n) + step, 0), largest) for n in multiples for step in (-1, 0, 1)]
        numbers = torch.tensor([*near, largest], dtype=dtype, device=DEVICE)
        wanted = numbers // divisor
        with forced():
            _divide[(1,)](numbers, divisor, (2**31 - 1) // divisor, 256)
        assert torch.equal(numbers, wanted), divisor


@pytest.mark.parametrize(
    ("only", "weight", "stride"),
    [
        ("weight_stationary .* stages", (16, 3, 7, 7), 2),
        ("weight_stationary .* stages", (16, 8, 1, 1), 1),
        pytest.param("weight_stationary 64.* in registers", (64, 3, 7, 7), 2, marks=gpu),
        pytest.param("implicit_gemm_tma", (72, 64, 3, 3), 2, marks=gpu),
        pytest.param("implicit_gemm_tma", (72, 40, 3, 3), (1, 2), marks=gpu),
    ],
)
def test_even_and_odd_sides(only, weight, stride):
    check(
        only,
        lambda x, w: F.conv2d(x, w, None, stride, weight[2] // 2).relu(),
        lambda n, *sides: (channels_last(q(n, weight[1], *sides)), channels_last(q(*weight))),
        [(2, 12, 14), (3, 3, 5), (2, 9, 8), (2 * MANY, 22, 19)],
    )


@pytest.mark.parametrize("only", ["split_k", pytest.param("skinny .* split", marks=gpu)])
def test_split_k_with_dynamic_rows(only):
    """The programs of a tile become fewer as the tiles become more, down to one."""
    rows = [9, 2, 17, 40, 100 * MANY**0.5, 130 * MANY]
    check(only, linear, lambda m: (q(int(m), 4112), q(24, 4112)), [(m,) for m in rows])


def test_split_k_with_a_dynamic_k():
    """The shortest K leaves some slices empty."""
    check("split_k", lambda g, x: g.t() @ x, lambda k: (q(k, 16), q(k, 24)), [(1100,), (2,), (257,), (9001,)])


def test_split_k_with_dynamic_rows_and_k():
    check("split_k", linear, lambda m, k: (q(m, k), q(24, k)), [(9, 1100), (40, 3), (150, 300), (2, 3001)])


def test_a_convolution_on_a_small_dynamic_map_is_split():
    check(
        "implicit_gemm .* split",
        lambda x, w: F.conv2d(x, w, padding=1).relu(),
        lambda *sides: (channels_last(q(1, 128, *sides)), channels_last(q(24, 128, 3, 3))),
        [(3, 5), (2, 2), (7, 5), (11 * MANY, 13)],
    )


@pytest.mark.parametrize("only", ["split_k", "skinny .* split"])
def test_the_workspace_does_not_grow_with_the_rows(only):
    with config.patch(mode="force", _only=only), first_calls_kernels():
        code = testing.generated_code(linear, dynamic(meta(16, 8192), 0), meta(512, 8192))
    (length,) = re.findall(r"workspace_\w+ = empty_strided_cuda\(\((.*), \), \(1, \)", code)
    (rows,) = set(re.findall(r"\bs\d+", length))
    assert eval(length, {rows: 10**3}) == eval(length, {rows: 10**6}) <= 2 * 132 * (128 * 128 + 2)


@pytest.mark.parametrize(
    ("only", "conv"),
    [
        ("wgrad .* split", Conv((0, 8, 0, 0), (16, 8, 1, 3), stride=(2, 1), padding=(0, 1))),
        ("wgrad .* split", Conv((0, 8, 0, 0), (16, 8, 1, 1), last=False)),
        ("wgrad_depthwise", Conv((0, 8, 0, 0), (8, 1, 3, 3), padding=1)),
    ],
)
def test_a_weight_gradient(only, conv):
    def operands(images, *sides):
        x, weight = Conv((images, 8, *sides), conv.weight, last=conv.last).operands()
        result = conv(x, weight)
        return torch.empty_like(result).copy_(q(*result.shape)), x, weight

    def fn(grad, x, weight):
        return conv.gradient(1, grad, x, weight)

    check(only, fn, operands, [(5, 13, 17), (2, 3, 2), (7, 19, 23)])


def build(only, fn, *args):
    with config.patch(effort="full", mode="force", _only=only), first_calls_kernels():
        return next(iter(offline.build_choices("sm_90", fn, *args, most=1).values()))


def test_a_stem_keeps_its_wide_loads_and_its_registers_with_a_dynamic_width():
    x, w = channels_last(meta(64, 3, 224, 220)), channels_last(meta(64, 3, 7, 7))
    built = build("64x64x32 in registers 4", lambda x, w: F.conv2d(x, w, None, 2, 3), dynamic(x, 2, 3), w)
    assert "ld.global.b32" in built["ptx"] and not built["spilled"]
    assert not re.search(r"\b(div|rem)\.[su]", built["ptx"])


@pytest.mark.parametrize(
    ("only", "fn", "args"),
    [
        ("split_k", linear, lambda: (dynamic(meta(100, 8192), 0), meta(512, 8192))),
        ("skinny .* split", linear, lambda: (dynamic(meta(16, 8192), 0), meta(512, 8192))),
        (
            "implicit_gemm_tma",
            lambda x, w: F.conv2d(x, w, None, 2, 1),
            lambda: (
                dynamic(channels_last(meta(64, 128, 56, 60)), 0, 2, 3),
                channels_last(meta(128, 128, 3, 3)),
            ),
        ),
    ],
)
@pytest.mark.slow
def test_the_dynamic_forms_build(only, fn, args):
    built = build(only, fn, *args())
    assert built.get("spilled") == 0 and built["shared"] <= 232448 and not built["warnings"], built


def test_with_odd_sides_each_tap_reads_through_the_descriptor_of_its_phase():
    x, w = channels_last(meta(1, 64, 15, 13)), channels_last(meta(128, 64, 3, 3))

    def fn(x, w):
        return F.conv2d(x, w, None, 2, 1)

    only = "implicit_gemm_tma 64x128x64"
    with config.patch(effort="full", mode="force", _only=only):
        described = re.findall(r"descriptor\(arg_X(.*?), (\[.*?\]), ", testing.generated_code(fn, x, w))
    assert [(eval(f"0{offset}"), eval(size)) for offset, size in described] == [
        (64 * (13 * row + column), [1, 8 - row, 7 - column, 64]) for row in (0, 1) for column in (0, 1)
    ]
    played = Rehearsal(build(only, fn, x, w)["ttgir"], 0, 1)
    taps = list(itertools.product((-1, 0, 1), repeat=2))
    assert [a for a, _ in played.products] == [(0, r // 2, s // 2, 0) for r, s in taps]
    assert [a for a, _ in played.descriptors] == [2 * (r % 2) + s % 2 for r, s in taps]
