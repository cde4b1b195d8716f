"""Channels last where stock has none: under dynamic sizes, and for 3-D convolutions."""

import itertools

import pytest
import sympy
import torch
import torch.nn.functional as F
from helpers.support import DEVICE, assert_same, f16, f32, forced, meta, quarters, rewrites
from torch._inductor import config as inductor_config
from torch._inductor.graph import GraphLowering

from inductor_ext import config, testing


def dense_block(x, w, v):
    y = F.max_pool2d(F.conv2d(x, w, stride=2, padding=1).relu(), 2)
    return F.conv2d(torch.cat([y, F.conv2d(y, w, padding=1).relu()], 1), v)


def any_size(x):
    torch._dynamo.mark_dynamic(x, [0, *range(2, x.dim())])
    return x


def applied(fn, *args):
    with torch.no_grad(), rewrites() as rows:
        code = testing.generated_code(fn, *args)
    return [row.winner for row in rows if row.winner in ("channels_last", "conv3d", "cat")], code


def test_dynamic_sizes_keep_channels_last_and_cat_and_recompile_no_more_than_stock(monkeypatch):
    guards, codegen = [], GraphLowering.codegen

    def watched(graph):
        code = codegen(graph)
        guards.append([guard.expr for guard in graph.sizevars.shape_env.guards])
        return code

    monkeypatch.setattr(GraphLowering, "codegen", watched)
    args = any_size(meta(16, 64, 224, 256)), meta(64, 64, 3, 3), meta(64, 128, 1, 1)
    assert applied(dense_block, *args)[0] == ["channels_last", "cat"]
    with config.patch(mode="off"):
        assert applied(dense_block, *args)[0] == []
    ours, stocks = guards
    symbols = sorted(set().union(*(guard.free_symbols for guard in (*ours, *stocks))), key=str)
    sides = map(sympy.Integer, (2, 3, 4, 7, 8, 9, 16, 33, 250))
    calls = [dict(zip(symbols, sizes, strict=True)) for sizes in itertools.product(sides, repeat=3)]
    served = [call for call in calls if all(guard.xreplace(call) for guard in stocks)]
    assert (
        served and [(guard, call) for call in served for guard in ours if not guard.xreplace(call)][:3] == []
    )


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.slow
def test_autocast_and_odd_strides_get_it_too(rank):
    def fn(x, w):
        with torch.autocast("cuda", f16):
            return (F.conv2d if rank == 2 else F.conv3d)(x, w).relu()

    x = meta(4, 65, *[41] * rank, dtype=f32)[:, 1:, ::2, 3:]
    names, _ = applied(fn, any_size(x), meta(64, 64, *[3] * rank, dtype=f32))
    assert names == ["channels_last", "conv3d"][: rank - 1]


@pytest.mark.parametrize("case", ["static", "exact float32", "grouped", "switched off"])
def test_stocks_own_reasons_stand(case, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    dtype, groups = f32 if case == "exact float32" else f16, 4 if case == "grouped" else 1
    x, w = meta(8, 128, 28, 32, dtype=dtype), meta(128, 128 // groups, 3, 3, dtype=dtype)
    with inductor_config.patch(layout_optimization=case != "switched off"):
        names, _ = applied(
            lambda x, w: F.conv2d(x, w, groups=groups), x if case == "static" else any_size(x), w
        )
    assert names == []


def residual_block(x, w):
    def layer(y):
        return F.conv3d(F.pad(F.silu(F.normalize(y, dim=1)), (1, 1, 1, 1, 2, 0)), w)

    return x + layer(layer(x))


def test_a_volume_stays_channels_last_between_convolutions():
    names, code = applied(residual_block, meta(1, 96, 4, 48, 64), meta(96, 96, 3, 3, 3))
    assert names == ["conv3d"] * 2
    assert "(1, 96, 6, 50, 66), (1900800, 1, 316800, 6336, 96)" in code
    assert "(1, 96, 6, 50, 66), (1900800, 19800," not in code


@pytest.mark.parametrize(
    ("after", "names"),
    [
        (lambda y: F.group_norm(y, 4), []),
        (F.instance_norm, []),
        (lambda y: F.max_pool3d(y, 3), []),
        (lambda y: F.max_pool3d(y, (1, 5, 5)), []),
        (lambda y: F.max_pool3d(y, 2), ["conv3d"]),
        (lambda y: F.layer_norm(y.movedim(1, -1), (64,)), ["conv3d"]),
    ],
    ids=["group norm", "instance norm", "large pool", "flat pool", "small pool", "layer norm"],
)
def test_a_reduction_over_pixels_keeps_a_volume_channels_first(after, names):
    x, w = meta(2, 64, 8, 8, 8), meta(64, 64, 3, 3, 3)
    assert applied(lambda x, w: after(F.conv3d(x, w)), x, w)[0] == names


def test_a_weight_of_one_tap_does_not_pass_for_channels_last():
    assert applied(F.conv3d, meta(2, 64, 8, 8, 8), meta(64, 64, 1, 1, 1))[0] == ["conv3d"]


@pytest.mark.parametrize(
    ("options", "x", "w"),
    [
        ({"groups": 64}, meta(2, 64, 8, 8, 8), meta(64, 1, 3, 3, 3)),
        ({"stride": (2, 4, 4)}, meta(2, 3, 8, 16, 16), meta(64, 3, 2, 4, 4)),
        ({}, meta(2, 8, 8, 8, 64).permute(0, 4, 1, 2, 3), meta(64, 64, 3, 3, 3)),
    ],
    ids=["depthwise", "patches", "already"],
)
def test_other_3d_convolutions_keep_their_layout(options, x, w):
    assert applied(lambda x, w: F.conv3d(x, w, **options), x, w)[0] == []


def two_layers(x, w):
    convolve = F.conv2d if x.dim() == 4 else F.conv3d
    y = convolve(x, w, padding=1)
    z = convolve((y / 8).round().clamp(-1, 1), w, padding=1)
    return y, z + x, z.flatten(1), z.as_strided((4,), (3,))


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("rank", [2, 3])
@torch.no_grad()
def test_results_have_eagers_values_and_strides_at_every_size(rank, freezing):
    w = torch.nn.Parameter(quarters(8, 8, *[3] * rank))
    first, *others = (quarters(images, 8, *sides[:rank]) for images, *sides in [(2, 5, 6, 4), (3, 4, 2, 3)])
    fn = torch.compile(lambda x: two_layers(x, w), fullgraph=True, options={"freezing": freezing})
    with forced(), rewrites() as rows:
        results = [fn(any_size(first))]
        with torch.compiler.set_stance("fail_on_recompile"):
            results += map(fn, others)
    for x, result in zip((first, *others), results, strict=True):
        for got, wanted in zip(result, two_layers(x, w), strict=True):
            assert_same(got, wanted)
            assert got.stride() == wanted.stride()
    names = {row.winner for row in rows}
    assert ("conv3d" in names) == (rank == 3)
    assert "channels_last" in names or DEVICE == "cpu"  # where stock keeps that layout itself
