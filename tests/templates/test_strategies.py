"""Every strategy computes the product, whatever the operands' layout."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from helpers.support import (
    DEVICE,
    assert_within_contract,
    bf16,
    f16,
    f32,
    forced,
    matches_eager,
    verify_every_config,
)
from helpers.support import quarters as q

STRATEGIES = [("simple", f16), ("tiled", f32), ("tensor_core", bf16), ("persistent", f16)]
STRATEGIES += [
    pytest.param(f"pingpong .* {form}", bf16, marks=pytest.mark.gpu) for form in ("unrolled", "looped")
]


def assert_won(made, pattern):
    strategy = pattern.split()[0]
    if DEVICE == "cuda" and "sm_" in made[0].refusals.get(strategy, ""):
        pytest.skip(made[0].refusals[strategy])
    assert [decision.winner.split()[0] for decision in made] == [strategy], made


def laid_out(tensor, column_major):
    return tensor.mT.contiguous().mT if column_major else tensor


@pytest.mark.parametrize("b_transposed", [False, True])
@pytest.mark.parametrize("a_transposed", [False, True])
@pytest.mark.parametrize(("strategy", "dtype"), STRATEGIES)
def test_ragged_batches_in_each_layout(strategy, dtype, a_transposed, b_transposed):
    m = 24 if strategy == "simple" else 200

    def operands():
        a, b = q(2, m, 88, dtype=dtype), q(2, 88, 136, dtype=dtype)
        return q(2, 1, 136, dtype=dtype), laid_out(a, a_transposed), laid_out(b, b_transposed)

    def fn(bias, a, b):
        return torch.baddbmm(bias, a, b, alpha=0.5, beta=2).relu()

    assert_won(matches_eager(fn, operands, only=strategy), strategy)


@pytest.mark.parametrize(("strategy", "dtype"), STRATEGIES)
def test_error_against_float64(strategy, dtype):
    def fn(x, w, bias):
        return F.gelu(F.linear(x, w, bias))

    shapes = (24 if strategy == "simple" else 150, 1104), (72, 1104), (72,)
    args = tuple((torch.randn(shape, device=DEVICE) / 5).to(dtype) for shape in shapes)
    with forced(strategy) as made:
        got = torch.compile(fn)(*args)
    assert_won(made, strategy)
    assert_within_contract(fn, args, got)


@pytest.mark.parametrize(("strategy", "dtype"), STRATEGIES)
def test_a_dynamic_batch_behind_a_view(strategy, dtype):
    def calls():
        w, bias = q(24, 72, dtype=dtype), q(24, dtype=dtype)
        inputs = [(q(batch, 9, 72, dtype=dtype), q(batch, 9, 24, dtype=dtype)) for batch in (4, 31, 2)]
        for tensor in inputs[0]:
            torch._dynamo.mark_dynamic(tensor, 0)
        return [(x, w, bias, residual) for x, residual in inputs]

    made = matches_eager(
        lambda x, w, bias, residual: F.linear(x, w, bias).relu() + residual, calls, only=strategy
    )
    assert_won(made, strategy)
    assert sorted(made[0].fused) == ["add", "relu"]


@pytest.mark.parametrize(("strategy", "dtype"), STRATEGIES)
def test_an_epilogue_with_every_kind_of_access(strategy, dtype):
    def fn(a, b, scalar, column, row, keep):
        product = a @ b
        scaled = torch.where(keep, product.float() * scalar + column, row)
        return product, scaled, scaled > 0, product + torch.arange(24, device=a.device, dtype=a.dtype)

    def operands():
        small = [q(*shape, dtype=f32) for shape in ((), (72, 1), (24,))]
        return q(72, 40, dtype=dtype), q(40, 24, dtype=dtype), *small, q(72, 24) > 0

    made = matches_eager(fn, operands, only=strategy)
    assert_won(made, strategy)
    assert {"where", "gt", "arange"} <= set(made[0].fused)


@pytest.mark.parametrize(("strategy", "dtype"), STRATEGIES)
def test_a_result_split_by_columns(strategy, dtype):
    unit = 128 if "looped" in strategy else 64  # the width of its narrowest tile

    def fn(x, w, bias, other):
        first, _, second, third = (x @ w).add(bias[None, None])[0].split([2 * unit, unit, unit, 2 * unit], -1)
        heads = third.unflatten(-1, (4, -1)).transpose(0, 1).contiguous()
        return first.relu(), second * other, heads

    def operands():
        return tuple(
            q(*shape, dtype=dtype) for shape in ((200, 24), (24, 6 * unit), (6 * unit,), (200, unit))
        )

    made = matches_eager(fn, operands, only=strategy)
    assert_won(made, strategy)
    assert not [reason for reason in made[0].refusals if reason.startswith("fusing")]


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["128x128x64 3 looped", "192x128x64 2 unrolled", "128x256x64 2 cooperative"])
def test_several_outputs_leave_by_tma_through_one_block(form):
    def fn(x, w):
        product = x @ w
        return product.relu(), *(half * 2 for half in product.chunk(2, -1))

    made = matches_eager(fn, lambda: (q(20001, 40), q(40, 512)), only=f"pingpong {form}")
    assert_won(made, "pingpong")


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 64, 100])
@pytest.mark.parametrize("tile", ["192x128x64", "128x256x64", "128x128x64 3 looped"])
def test_short_batches_that_share_a_tile_are_each_written_once(tile, rows):
    def fn(total, scale, x, w):
        product = torch.bmm(x.transpose(0, 1), w.T.expand(7, -1, -1))
        return total.add_(product * scale) if tile == "192x128x64" else product * scale

    def operands():
        return q(7, rows, 136), q(7, 1, 1), q(rows, 7, 72), q(136, 72)

    assert_won(matches_eager(fn, operands, only=f"pingpong {tile}"), "pingpong")


def test_one_row_streams_the_weights():
    made = matches_eager(
        lambda x, w: F.linear(x, w).relu(), lambda: (q(1, 5000), q(9, 5000)), only="streamed"
    )
    assert_won(made, "simple")


@pytest.mark.parametrize(("strategy", "dtype"), STRATEGIES[:3])
def test_operands_with_no_unit_stride(strategy, dtype):
    def operands():
        return q(31, 3 * 45, dtype=dtype)[:, 1::3], q(2 * 45, 2 * 37, dtype=dtype)[::2, ::2]

    # The slices are taken inside, or Inductor would copy them for cuBLAS.
    assert_won(matches_eager(lambda a, b: a[1:] @ b[:, 2:], operands, only=strategy), strategy)


@contextlib.contextmanager
def tf32(allowed):
    previous = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = previous


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("strategy", "draw", "along_k"),
    [
        *((name, torch.randn, False) for name in ("tensor_core", "persistent")),
        *((name, torch.rand, True) for name in ("tensor_core", "persistent", "pingpong")),
    ],
)
def test_tf32_is_as_accurate_as_cublas(strategy, draw, along_k):
    """Tensor cores truncate, which on positive operands would add up to a bias."""
    a = draw(520, 1024, device=DEVICE)
    args = a, draw(264, 1024, device=DEVICE).T if along_k else draw(1024, 264, device=DEVICE)
    with tf32(True):
        with forced(strategy) as made:
            got = torch.compile(torch.mm)(*args)
        assert_won(made, strategy)
        assert_within_contract(torch.mm, args, got)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bf16, f32])
@pytest.mark.parametrize("residual", [False, True])
def test_every_config_agrees_with_cublas(residual, dtype):
    """Enough tiles that every persistent program takes several."""

    def fn(x, w, bias, other):
        return F.linear(x, w, bias).relu() + (other if residual else 1)

    args = [q(*shape, dtype=dtype) for shape in ((20001, 328), (1000, 328), (1000,), (20001, 1000))]
    assert len(verify_every_config(fn, *args)) >= 7


@pytest.mark.gpu
def test_every_ping_pong_config_agrees_with_cublas_in_tf32():
    args = [q(*shape, dtype=f32) for shape in ((20001, 328), (1000, 328), (1000,), (20001, 1000))]
    with tf32(True):
        names = verify_every_config(lambda x, w, b, y: F.linear(x, w, b).relu() + y, *args, only="pingpong")
    assert len(names) >= 3 or torch.cuda.get_device_capability() != (9, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [200, 17500])
def test_a_split_last_wave_agrees_with_cublas(rows):
    args = [q(*shape, dtype=bf16) for shape in ((rows, 4104), (248, 4104), (248,), (rows, 248))]
    names = verify_every_config(lambda x, w, b, y: F.linear(x, w, b).relu() + y, *args, only="2 split")
    assert names or torch.cuda.get_device_capability() != (9, 0)


def test_a_graph_may_end_with_a_kernel_that_has_a_workspace():
    """Its operands are saved for the backward pass, so nothing is freed after the workspace."""
    a, b = (q(*size).requires_grad_() for size in ((8, 2048), (2048, 16)))
    with forced("split_k") as made:
        got = torch.compile(torch.mm)(a, b)
    assert_won(made, "split_k")
    assert torch.equal(got, (a.double() @ b.double()).half())
