import re

import pytest
import torch
import torch.nn.functional as F
from helpers import offline
from helpers.convolutions import channels_last
from helpers.dynamic import at_each_size
from helpers.support import (
    DEVICE,
    INF,
    NAN,
    assert_same,
    bf16,
    f16,
    f32,
    f64,
    forced,
    kernel_sources,
    launches,
    meta,
    quarters,
    rewrites,
)

from inductor_ext import config, testing
from inductor_ext.lowering.layout import separable_pool


def image(*size, dtype=bf16):
    return channels_last(meta(*size, dtype=dtype))


def applied(rows):
    return [row.winner for row in rows].count("separable_pool")


POOLS = {
    "max": lambda x: F.max_pool2d(x, 5, 1, 2),
    "max ceil": lambda x: F.max_pool2d(x, (7, 4), (3, 2), (3, 1), ceil_mode=True),
    "max dilated": lambda x: F.max_pool2d(x, (5, 6), (1, 2), (2, 0), (2, 1)),
    "max tiles": lambda x: F.max_pool2d(x, 5),
    "average": lambda x: F.avg_pool2d(x, 5, 1, 2),
    "average inside": lambda x: F.avg_pool2d(x, (7, 4), (3, 2), (3, 1), True, count_include_pad=False),
    "average ceil": lambda x: F.avg_pool2d(x, (6, 5), (4, 2), (1, 0), True),
    "average divisor": lambda x: F.avg_pool2d(x, 6, 2, 1, divisor_override=3),
}


@pytest.mark.parametrize(("name", "dtype"), list(zip(POOLS, [f16, bf16, f32] * 3, strict=False)))
def test_matches_eager(name, dtype, monkeypatch):
    monkeypatch.setattr(separable_pool, "_LARGE", 1)
    x = channels_last(torch.randn(1, 8, 11, 12, device=DEVICE, dtype=dtype) - 3)
    x[0, 0, 4, 5], x[0, 1], x[0, 2, 0, 0], x[0, 2, 2, 3] = NAN, -INF, INF, -INF
    with forced(), rewrites() as rows:
        got = torch.compile(POOLS[name], fullgraph=True)(x)
    assert applied(rows) == 1
    assert_same(got, POOLS[name](x), **({"atol": 0, "rtol": 0} if name.startswith("max") else {}))


def test_dynamic_sizes_need_no_recompile(monkeypatch):
    """PyTorch itself guards on each side's remainder by the stride."""
    monkeypatch.setattr(separable_pool, "_LARGE", 1)

    def fn(x):
        return F.max_pool2d(x, 5, 2, 2), F.avg_pool2d(x, 7, 1, 3, count_include_pad=False)

    with rewrites() as rows:
        results = at_each_size(
            fn, lambda n, *sides: (channels_last(quarters(n, 8, *sides)),), [(2, 9, 6), (3, 5, 10)]
        )
    assert applied(rows) == 2
    for args, got in results:
        assert_same(got, fn(*args))


@pytest.mark.slow
def test_a_pyramid_stays_channels_last_and_loads_vectors():
    def fn(x, first, scale, last):
        levels = [F.silu(F.conv2d(x, first) * scale)]
        for _ in range(3):
            levels.append(F.max_pool2d(levels[-1], 5, 1, 2))
        return F.conv2d(torch.cat(levels, 1), last)

    args = image(16, 512, 20, 20), image(256, 512, 1, 1), meta(256, 1, 1), image(512, 1024, 1, 1)
    with config.patch(mode="force", disable="prologue"):
        code = testing.generated_code(fn, *args)
    assert launches(code) == ["template", *["pointwise"] * 6, "template"]
    for build in offline.build_all("sm_90", kernel_sources(code, "poi")[:2]):
        assert all(load.endswith(".v4.b32") for load in re.findall(r"ld\.global\S*", build["ptx"]))


@pytest.mark.parametrize("name", ["max", "average"])
def test_the_code_before_and_after_it_gets_no_kernel_of_its_own(name):
    code = testing.generated_code(lambda x: POOLS[name](x.relu()) - x, image(16, 256, 20, 20))
    assert launches(code) == ["pointwise"] * 2


def test_the_code_before_an_average_is_stored_where_stock_stores_it():
    """Stock stores it for ATen's kernel. Each of a row's seven loads would otherwise compute it again."""
    code = testing.generated_code(lambda x: F.avg_pool2d(x.exp(), 7, 1, 3), image(16, 256, 20, 20))
    assert (launches(code), code.count(".exp(")) == (["pointwise"] * 3, 1)


X = image(16, 256, 20, 20)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: F.max_pool2d(x, 3, 1, 1), X),
        (lambda x: F.max_pool2d(x, 5, 1, 2, return_indices=True), X),
        (lambda x: F.max_pool2d(x, 25, 1, 12), X),
        (lambda x: F.max_pool2d(x, 5, 6), image(256, 256, 20, 20)),
        (POOLS["max"], meta(*X.shape)),
        (POOLS["max"], image(1, 64, 20, 20)),
        (POOLS["average"], image(*X.shape, dtype=f64)),
    ],
    ids=["small window", "indices", "long side", "gaps", "channels first", "small image", "float64"],
)
@pytest.mark.filterwarnings("error:inductor_ext")
def test_what_is_left_to_stock(fn, x):
    with rewrites() as rows:
        testing.generated_code(fn, x)
    assert not applied(rows)


@pytest.mark.parametrize(("dynamic", "ours"), [([0], 1), ([2, 3], 0)])
def test_an_average_in_ceil_mode_needs_static_sides(dynamic, ours):
    torch._dynamo.mark_dynamic(x := image(64, 256, 21, 20), dynamic)
    with rewrites() as rows:
        testing.generated_code(POOLS["average ceil"], x)
    assert applied(rows) == ours
