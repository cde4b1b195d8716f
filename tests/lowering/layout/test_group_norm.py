import pytest
import torch
import torch.nn.functional as F
from helpers.convolutions import channels_last
from helpers.dynamic import at_each_size
from helpers.support import (
    DEVICE,
    assert_within_contract,
    compiled,
    f16,
    f32,
    forced,
    kernel_sources,
    launches,
    meta,
    rewrites,
)

from inductor_ext import config, testing
from inductor_ext.lowering.layout import group_norm


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(group_norm, "_LEAST_ELEMENTS", 0)
    monkeypatch.setattr(group_norm._users, "feeds_channels_last", lambda *_: True)


def normalised(x, *affine):
    return F.group_norm(x, 4, *affine)


def random(*shape, dtype=f16):
    return torch.randn(shape, device=DEVICE).to(dtype)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    ("shape", "affine"),
    [
        ((2, 12, 30, 20), 2),
        ((2, 8, 3, 300), 1),
        ((1, 8, 7, 9), 0),
        ((1, 4, 2, group_norm._LONGEST_RUN), 0),
    ],
)
def test_a_large_mean_and_an_outlier_cost_no_accuracy(shape, affine):
    x = random(*shape) + 100
    x[(0, 0, *[0] * (len(shape) - 2))] = 3000
    args = channels_last(x), *(random(shape[1]) for _ in range(affine))
    with torch.no_grad():
        got = compiled(normalised, *args)
    assert got.is_contiguous() or DEVICE == "cpu"  # as eager's is on a GPU
    assert_within_contract(normalised, args, got)


@pytest.mark.usefixtures("any_size")
def test_one_that_was_kept_whole_for_nothing_is_as_accurate():
    args = random(2, 8, 8, 8) + 100, random(8), random(8), random(8, 8, 1, 1)

    def fn(x, scale, shift, w):
        return F.conv2d(normalised(x, scale, shift), w)

    with torch.no_grad():
        assert_within_contract(fn, args, compiled(fn, *args, by="template"))


def convolved(x, w):
    return F.conv2d(normalised(x), w, padding=1)


@torch.no_grad()
def test_a_large_tensor_takes_four_kernels_and_is_never_widened():
    def fn(x, other, weight, bias, w):
        return F.conv2d(F.silu(F.group_norm(x + other + bias[:, None, None], 32, weight, bias)), w, padding=1)

    x, w = map(channels_last, (meta(16, 256, 64, 64), meta(256, 256, 3, 3)))
    code = testing.generated_code(fn, x, x.clone(), meta(256), meta(256), w)
    assert launches(code)[:-1] == ["reduction", "reduction", "pointwise", "pointwise"]
    assert not [line for line in code.splitlines() if "(1048576, " in line and "float32" in line]


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (convolved, channels_last(meta(1, 256, 32, 32))),
        (convolved, channels_last(meta(16, 256, 64, 64, dtype=f32))),
        (convolved, channels_last(meta(32768, 256, 2, 2))),
        (convolved, meta(16, 256, 64, 64)),
        (lambda x, w: normalised(x), channels_last(meta(16, 256, 64, 64))),
        (lambda x, w: (y := normalised(x), F.conv2d(y, w)), channels_last(meta(16, 256, 64, 64))),
    ],
    ids=["small", "exact float32", "few pixels", "channels first", "returned", "also returned"],
)
@torch.no_grad()
def test_what_could_be_slower_gets_stock_code(fn, x, monkeypatch):
    monkeypatch.setattr(group_norm, "_pixels_in_a_patch", lambda *_: 0)  # those apply only if timed
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def code():
        text = testing.generated_code(fn, x, channels_last(meta(256, 256, 3, 3, dtype=x.dtype)))
        return [line for line in text.splitlines() if line.lstrip().startswith("tmp")]

    with config.patch(mode="off"):
        stock = code()
    with config.patch(_only="none of our templates"):
        assert code() == stock


@torch.no_grad()
def test_a_convolution_that_inductor_turns_channels_last_counts_as_such():
    def fn(x, w):
        return F.conv2d(normalised(F.conv2d(x, w, padding=1)), w)

    code = testing.generated_code(fn, meta(16, 256, 64, 64), meta(256, 256, 3, 3))
    assert ", 65536, 256, stream" in code  # runs of 256 pixels


@pytest.mark.parametrize("form", ["autocast", "tf32", "dynamic"])
@torch.no_grad()
@pytest.mark.slow
def test_other_dtypes_and_dynamic_sizes_get_it_too(form):
    def fn(x, w):
        with torch.autocast("cuda", f16, enabled=form == "autocast"):
            return F.conv2d(normalised(F.conv2d(x, w, padding=1).float() if form == "autocast" else x), w)

    dtype = f16 if form == "dynamic" else f32
    x, w = channels_last(meta(16, 256, 64, 72, dtype=dtype)), meta(256, 256, 3, 3, dtype=dtype)
    if form == "dynamic":
        torch._dynamo.mark_dynamic(x, [0, 2, 3])
    with rewrites() as rows:
        testing.generated_code(fn, x, w)
    assert "group_norm" in [row.winner for row in rows]


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("dtype", [f16, f32])
@torch.no_grad()
def test_one_compile_serves_every_size(dtype):
    fn, affine = torch.compile(normalised, fullgraph=True), [random(8, dtype=dtype) for _ in range(2)]
    first, *others = (
        channels_last(random(images, 8, height, width, dtype=dtype) + 10)
        for images, height, width in [(2, 6, 40), (3, 7, 5), (2, 2, 301)]
    )
    torch._dynamo.mark_dynamic(first, [0, 2, 3])
    with forced(), rewrites(without="index_division") as rows:
        assert_within_contract(normalised, (first, *affine), fn(first, *affine))
        with torch.compiler.set_stance("fail_on_recompile"):
            for x in others:
                assert_within_contract(normalised, (x, *affine), fn(x, *affine))
    assert [row.winner for row in rows] == ["group_norm"]


def with_an_outlier(width):
    """An outlier in a row's first pixel is the worst case for cancellation."""
    x = random(1, 4, 2, width, dtype=f32) / 100
    x[..., 0] = 100 + random(4, 2, dtype=f32)
    return channels_last(x)


def assert_keeps_11_bits(x, got):
    torch.testing.assert_close(got[..., 0].double(), normalised(x.double())[..., 0], rtol=2**-11, atol=0)


def test_a_very_long_row_is_as_accurate():
    x = with_an_outlier(64 * group_norm._LONGEST_RUN + 1)
    assert_keeps_11_bits(x, group_norm._by_runs(x, None, None, 4, 1e-5, rows=1)[0])


@pytest.mark.usefixtures("any_size")
@torch.no_grad()
def test_a_dynamic_width_may_pass_the_longest_run():
    widths = [(group_norm._LONGEST_RUN + 3,), (2,), (40,)]
    with rewrites() as rows:
        results = at_each_size(normalised, lambda width: (with_an_outlier(width),), widths)
    assert [row.winner for row in rows] == ["group_norm"]
    for (x,), got in results:
        assert_keeps_11_bits(x, got)


def pooled(x, weight, bias, w):
    y = F.group_norm(F.conv2d(x, w, bias, padding=1), 1, weight, bias)
    return F.conv2d(F.avg_pool2d(y, 3, 1, 1) - y, w)


POOLED = meta(64, 64, 56, 56), meta(64), meta(64), meta(64, 64, 3, 3)


@torch.no_grad()
def test_patches_take_two_reductions_and_leave_the_channels_last():
    code = testing.generated_code(pooled, *POOLED)
    assert launches(code).count("reduction") == 2
    assert " + 896*x0)" in kernel_sources(code, "per")[0]
    assert "(200704, 3136, 56, 1), torch" not in code


@torch.no_grad()
def test_a_norm_whose_patches_lose_gets_stock_code(monkeypatch):
    def code():
        text = testing.generated_code(pooled, *POOLED)
        return [line for line in text.splitlines() if line.lstrip().startswith(("tmp", "tl.store"))]

    monkeypatch.setattr(group_norm.region_tuner, "choose", lambda region: None)
    with config.patch(_only="none of our templates"):
        lost = code()
        with config.patch(disable="group_norm"):
            assert lost == code()


@pytest.mark.parametrize(
    ("groups", "affine", "dtype", "sizes"),
    [(1, 2, f16, [(2, 3, 38)]), (4, 0, f32, [(1, 2, 6)]), (1, 1, f32, [(2, 3, 5), (3, 4, 2)])],
)
@torch.no_grad()
def test_patches_are_as_accurate_as_eager(groups, affine, dtype, sizes, monkeypatch):
    monkeypatch.setattr(group_norm, "_LEAST_FOR_PATCHES", 0)

    def make(images, height, width):
        x = random(images, 64, height, width, dtype=dtype) + 100
        x[0, 0, 0, 0] = 3000
        return channels_last(x), *(random(64, dtype=dtype) for _ in range(affine))

    def fn(x, *affine):
        return F.group_norm(x, groups, *affine)

    with rewrites(without="index_division") as rows:
        results = at_each_size(fn, make, sizes)
    assert [row.winner for row in rows] == ["group_norm"]
    for args, got in results:
        assert_within_contract(fn, args, got)
