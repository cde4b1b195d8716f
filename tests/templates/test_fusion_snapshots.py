"""The text of a long epilogue, of merged kernels, and of the dispatch by size. See `test_snapshots.py`."""

import re

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from helpers.support import kernel_text, meta

from inductor_ext import config, testing


def digamma(x, w):
    return F.linear(x, w).digamma()


def gated_mlp(x, gate, up):
    return F.linear(x, gate).relu() * F.linear(x, up)


def narrow_mlp(x, up, down):
    return F.linear(F.linear(x, up).relu(), down)


def centred(x, w):
    y = F.linear(x, w)
    return y - y.sum(-1, keepdim=True, dtype=torch.float32)


def branches(fn, *args):
    """The wrapper's tests of the size, and what each branch calls."""
    with config.patch(effort="none"), torch.no_grad():
        code = testing.generated_code(fn, *args, dynamic=True)
    steps = re.findall(
        r"^ {12}((?:if|elif|else).*:$| +(?:triton_(?:tem|poi)|extern_kernels\.\w+))", code, re.M
    )
    return re.sub(r"\bs\d+", "rows", "\n".join(steps))


def test_the_digamma_epilogue():
    assert_expected_inline(
        kernel_text("tensor_core 64x64x64", digamma, meta(1024, 256), meta(512, 256)),
        """\
def kernel(arg_A, arg_B, out_ptr1):
    BLOCK_M: tl.constexpr = 64
    BLOCK_N: tl.constexpr = 64
    BLOCK_K: tl.constexpr = 64
    INDEX: tl.constexpr = tl.int32

    BATCHES, M, N, K = 1, 1024, 512, 256
    tile = tl.program_id(0).to(INDEX)
    batch, top, left = tiles.locate(tile, M, N, BLOCK_M, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    tmp3 = tl.full([], 0.0, tl.float32)
    tmp5 = tl.full([], 256.0, tl.float32)
    tmp7 = tl.full([], 3221225472.0, tl.float32)
    tmp16 = tl.full([], -1.0938800131264994e-21, tl.float32)
    tmp17 = tl.full([], -1.1222200160717788e-17, tl.float32)
    tmp19 = tl.full([], -2.0255973723860263e-12, tl.float32)
    tmp21 = tl.full([], -1.2822125374205106e-07, tl.float32)
    tmp23 = tl.full([], -0.012852305599119684, tl.float32)
    tmp28 = tl.full([], 1.125, tl.float32)
    tmp32 = tl.full([], 0.03291559313543333, tl.float32)
    tmp33 = tl.full([], 0.039911316121916285, tl.float32)
    tmp35 = tl.full([], 0.5001377883892822, tl.float32)
    tmp41 = tl.full([], 0.6931471805599453, tl.float32)
    tmp43 = tl.full([], -256.0, tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in range(0, K, BLOCK_K):
        ks = (k0 + tl.arange(0, BLOCK_K)).to(INDEX)
        a = tl.load(arg_A + rows * (256) + ks[None, :] * (1))
        b = tl.load(arg_B + ks[:, None] * (1) + cols * (256))
        acc = tl.dot(a, b, acc)
    result = (acc)
    tmp0 = result.to(tl.bfloat16).to(tl.float32)
    tmp1 = tmp0.to(tl.bfloat16)
    tmp2 = tmp1.to(tl.float32)
    tmp4 = tmp2 < tmp3
    tmp6 = tmp2 * tmp5
    tmp8 = tmp6 + tmp7
    tmp9 = tmp8 - tmp7
    tmp10 = tl.where(tmp4, tmp9, tmp3)
    tmp11 = tmp6 - tmp10
    tmp12 = tmp11.to(tl.float32)
    tmp13 = tl.inline_asm_elementwise('rcp.approx.ftz.f32 $0, $1;', '=f,f', [tmp12], dtype=tl.float32, is_pure=True, pack=1)
    tmp14 = tmp11 * tmp11
    tmp15 = tmp14 * tmp13
    tmp18 = tl.fma(tmp16, tmp14, tmp17)
    tmp20 = tl.fma(tmp18, tmp14, tmp19)
    tmp22 = tl.fma(tmp20, tmp14, tmp21)
    tmp24 = tl.fma(tmp22, tmp14, tmp23)
    tmp25 = tmp15 * tmp24
    tmp26 = tl.where(tmp4, tmp25, tmp3)
    tmp27 = tl_math.abs(tmp2)
    tmp29 = tmp27 + tmp28
    tmp30 = tmp29.to(tl.float32)
    tmp31 = tl.inline_asm_elementwise('rcp.approx.ftz.f32 $0, $1;', '=f,f', [tmp30], dtype=tl.float32, is_pure=True, pack=1)
    tmp34 = tl.fma(tmp32, tmp31, tmp33)
    tmp36 = tl.fma(tmp34, tmp31, tmp35)
    tmp37 = tmp27 + tmp36
    tmp38 = tmp37.to(tl.float32)
    tmp39 = tl.inline_asm_elementwise('lg2.approx.ftz.f32 $0, $1;', '=f,f', [tmp38], dtype=tl.float32, is_pure=True, pack=1)
    tmp40 = -tmp26
    tmp42 = tl.fma(tmp39, tmp41, tmp40)
    tmp44 = tl.fma(tmp13, tmp43, tmp42)
    tl.store(out_ptr1 + (cols + 512*rows), tmp44)
""",
    )


def test_a_gated_mlp():
    assert_expected_inline(
        kernel_text("tensor_core 128x64x64", gated_mlp, meta(1024, 256), meta(512, 256), meta(512, 256)),
        """\
def kernel(arg_A, arg_B, arg_B1, out_ptr2):
    BLOCK_M: tl.constexpr = 128
    BLOCK_N: tl.constexpr = 64
    BLOCK_K: tl.constexpr = 64
    INDEX: tl.constexpr = tl.int32

    BATCHES, M, N, K = 1, 1024, 512, 256
    tile = tl.program_id(0).to(INDEX)
    batch, top, left = tiles.locate(tile, M, N, BLOCK_M, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    other = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in range(0, K, BLOCK_K):
        ks = (k0 + tl.arange(0, BLOCK_K)).to(INDEX)
        a = tl.load(arg_A + rows * (256) + ks[None, :] * (1))
        b = tl.load(arg_B + ks[:, None] * (1) + cols * (256))
        b1 = tl.load(arg_B1 + ks[:, None] * (1) + cols * (256))
        acc = tl.dot(a, b, acc)
        other = tl.dot(a, b1, other)
    second = (other)
    result = (acc)
    tmp0 = result.to(tl.bfloat16).to(tl.float32)
    tmp1 = second.to(tl.bfloat16).to(tl.float32)
    tmp2 = tl.full([], 0, tl.int32)
    tmp3 = tl.maximum(tmp2, tmp1, tl.PropagateNan.ALL)
    tmp4 = tmp3 * tmp0
    tl.store(out_ptr2 + (cols + 512*rows), tmp4)
""",
    )


def test_two_products_back_to_back():
    assert_expected_inline(
        kernel_text(
            "^(back_to_back 64x128x64|tensor_core 64x64x64)",
            narrow_mlp,
            meta(8192, 96),
            meta(384, 96),
            meta(96, 384),
        ),
        """\
def kernel(arg_A, arg_B, arg_B2, out_ptr0):
    BLOCK_M: tl.constexpr = 64
    BLOCK_N: tl.constexpr = 128
    BLOCK_K: tl.constexpr = 64
    INDEX: tl.constexpr = tl.int32

    BATCHES, M, N, K = 1, 8192, 96, 384
    batch, top, left = tiles.locate(tl.program_id(0).to(INDEX), M, N, BLOCK_M, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    run0 = 0 + tl.arange(0, 64)
    x0 = tl.load(arg_A + rows * (96) + run0[None, :] * (1))
    run1 = 64 + tl.arange(0, 32)
    x1 = tl.load(arg_A + rows * (96) + run1[None, :] * (1))
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in range(0, K, BLOCK_K):
        ks = (k0 + tl.arange(0, BLOCK_K)).to(INDEX)
        hidden = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
        w = tl.load(arg_B + run0[:, None] * (1) + ks[None, :] * (96))
        hidden = tl.dot(x0, w, hidden)
        w = tl.load(arg_B + run1[:, None] * (1) + ks[None, :] * (96))
        hidden = tl.dot(x1, w, hidden)
        tmp0 = hidden.to(tl.bfloat16).to(tl.float32)
        tmp1 = tl.full([], 0, tl.int32)
        tmp2 = tl.maximum(tmp1, tmp0, tl.PropagateNan.ALL)
        a = tmp2.to(tl.bfloat16)
        b = tl.load(arg_B2 + ks[:, None] * (1) + cols * (384), (cols < 96), other=0.0)
        acc = tl.dot(a, b, acc)
    result = (acc)
    tmp3 = result.to(tl.bfloat16).to(tl.float32)
    tl.store(out_ptr0 + (cols + 96*rows), tmp3, (cols < 96))
""",
    )


def test_a_norm_over_several_tiles():
    assert_expected_inline(
        kernel_text("pingpong 64x128x64 2 unrolled", centred, meta(4096, 256), meta(512, 256)),
        """\
def kernel(arg_A, arg_B, out_ptr2, ws_ptr):
    BLOCK_M: tl.constexpr = 64
    BLOCK_N: tl.constexpr = 128
    BLOCK_K: tl.constexpr = 64
    PIECE_N: tl.constexpr = 128
    CONSUMERS: tl.constexpr = 2
    M64_TILES: tl.constexpr = 1
    STAGES: tl.constexpr = 8
    CTAS_PER_ROW: tl.constexpr = 4
    INDEX: tl.constexpr = tl.int32

    a_ring = gl.allocate_shared_memory(tl.bfloat16, [STAGES * BLOCK_M // 64, 64, BLOCK_K], gl.NVMMASharedLayout.get_default_for([64, BLOCK_K], tl.bfloat16))
    b_ring = gl.allocate_shared_memory(tl.bfloat16, [STAGES, BLOCK_N, BLOCK_K], gl.NVMMASharedLayout.get_default_for([BLOCK_N, BLOCK_K], tl.bfloat16))
    full = barriers(STAGES, 2)
    empty = barriers(STAGES, 1)
    turn = barriers(CONSUMERS, 1)
    gl.warp_specialize(
        [
            (consume, (arg_A, arg_B, out_ptr2, ws_ptr, a_ring, b_ring, full, empty, turn, gl.constexpr(0))),
            (consume, (arg_A, arg_B, out_ptr2, ws_ptr, a_ring, b_ring, full, empty, turn, gl.constexpr(1))),
            (produce, (arg_A, arg_B, out_ptr2, ws_ptr, a_ring, full, empty, gl.constexpr(0))),
            (produce, (arg_A, arg_B, out_ptr2, ws_ptr, b_ring, full, empty, gl.constexpr(1))),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    ring = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(ring.index(i), count=ARRIVALS)
    return ring


@gluon.jit
def before(stage, STAGES: gl.constexpr):
    return gl.where(stage == 0, STAGES - 1, stage - 1)


@gluon.jit
def produce(arg_A, arg_B, out_ptr2, ws_ptr, ring, full, empty, OPERAND: gl.constexpr):
    FIRST: gl.constexpr = OPERAND == 0
    BLOCK_M: tl.constexpr = 64
    BLOCK_N: tl.constexpr = 128
    BLOCK_K: tl.constexpr = 64
    PIECE_N: tl.constexpr = 128
    CONSUMERS: tl.constexpr = 2
    M64_TILES: tl.constexpr = 1
    STAGES: tl.constexpr = 8
    CTAS_PER_ROW: tl.constexpr = 4
    INDEX: tl.constexpr = tl.int32
    BATCHES, M, N, K = 1, 4096, 512, 256
    # A descriptor takes a microsecond to build, so each operand has a warp of its own.
    if FIRST:
        blocks = tma.make_tensor_descriptor(arg_A, [4096, 256], [256, 1], [64, BLOCK_K], gl.NVMMASharedLayout.get_default_for([64, BLOCK_K], tl.bfloat16))
    else:
        blocks = tma.make_tensor_descriptor(arg_B, [512, 256], [256, 1], [BLOCK_N, BLOCK_K], gl.NVMMASharedLayout.get_default_for([BLOCK_N, BLOCK_K], tl.bfloat16))
    stage = 0
    phase = 1  # a new barrier counts as having completed this phase: every stage starts empty
    for tile in range(gl.program_id(0), tiles.count(BATCHES, M, N, BLOCK_M, BLOCK_N), gl.num_programs(0)):
        batch, top, left = tiles.locate(tile, M, N, BLOCK_M, BLOCK_N, BAND=1)
        for k0 in range(0, K, BLOCK_K):
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.expect(full.index(stage), (BLOCK_M if FIRST else BLOCK_N) * BLOCK_K * 2)
            if FIRST:
                for m64 in gl.static_range(BLOCK_M // 64):
                    row = top + 64 * m64
                    tma.async_load(blocks, [row, k0], full.index(stage), ring.index(stage * (BLOCK_M // 64) + m64))
            else:
                tma.async_load(blocks, [left, k0], full.index(stage), ring.index(stage))
            phase ^= (stage == STAGES - 1).to(gl.int32)
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)


@gluon.jit
def consume(arg_A, arg_B, out_ptr2, ws_ptr, a_ring, b_ring, full, empty, turn, ME: gl.constexpr):
    BLOCK_M: tl.constexpr = 64
    BLOCK_N: tl.constexpr = 128
    BLOCK_K: tl.constexpr = 64
    PIECE_N: tl.constexpr = 128
    CONSUMERS: tl.constexpr = 2
    M64_TILES: tl.constexpr = 1
    STAGES: tl.constexpr = 8
    CTAS_PER_ROW: tl.constexpr = 4
    INDEX: tl.constexpr = tl.int32
    BATCHES, M, N, K = 1, 4096, 512, 256
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    OUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    MAILBOX: gl.constexpr = team.layout(CTAS_PER_ROW, BLOCK_N)
    peers = gl.arange(0, MAILBOX.shape[1], gl.SliceLayout(0, MAILBOX))[None, :]
    mailbox = team.mailboxes(ws_ptr, gl.arange(0, 64, gl.SliceLayout(1, MAILBOX))[:, None], peers, ME, CONSUMERS, CTAS_PER_ROW)
    message = 0
    steps = (K + BLOCK_K - 1) // BLOCK_K
    # The consumers take the tiles in turn, so that one's epilogue runs under another's MMAs.
    FIRST_M64: gl.constexpr = 0
    position = ME * steps
    turn_phase = 1 if ME == 0 else 0
    for tile in range(gl.program_id(0) + ME * gl.num_programs(0), tiles.count(BATCHES, M, N, BLOCK_M, BLOCK_N), CONSUMERS * gl.num_programs(0)):
        batch, top, left = tiles.locate(tile, M, N, BLOCK_M, BLOCK_N, BAND=1)
        top += 64 * FIRST_M64
        acc0 = gl.zeros((64, BLOCK_N), tl.float32, MMA)
        cols = (left + gl.arange(0, BLOCK_N, gl.SliceLayout(0, OUT))[None, :]).to(INDEX)

        stage = position % STAGES
        phase = position // STAGES & 1
        position = (position + CONSUMERS * steps) % (2 * STAGES)
        mbarrier.wait(turn.index(ME), turn_phase)
        turn_phase ^= 1
        for step in range(steps):
            mbarrier.wait(full.index(stage), phase)
            b = b_ring.index(stage).permute((1, 0))
            a = a_ring.index(stage * (BLOCK_M // 64) + FIRST_M64 + 0)
            issued0 = hopper.warpgroup_mma(a, b, acc0, is_async=True)
            # These MMAs stay in flight. The last step's are done, so its stage can be refilled.
            acc0 = hopper.warpgroup_mma_wait(M64_TILES, (issued0,))
            mbarrier.arrive(empty.index(before(stage, STAGES)), pred=step > 0)
            phase ^= (stage == STAGES - 1).to(gl.int32)
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)
        mbarrier.arrive(turn.index((ME + 1) % CONSUMERS))
        acc0 = hopper.warpgroup_mma_wait(0, (acc0,))
        mbarrier.arrive(empty.index(before(stage, STAGES)))

        rounded = (tiles.round_now(acc0, tl.bfloat16),)
        edge = left
        for m64 in gl.static_range(M64_TILES):
            row = top + 64 * m64
            result = gl.convert_layout(rounded[m64], OUT)
            rows = (row + gl.arange(0, 64, gl.SliceLayout(1, OUT))[:, None]).to(INDEX)
            cols = (edge + gl.arange(0, 128, gl.SliceLayout(0, OUT))[None, :]).to(INDEX)
            tmp0 = result.to(tl.bfloat16).to(tl.float32)
            tmp1 = tmp0.to(tl.float32)
            tmp2 = tl.sum(tmp1.to(tl.float32), 1, keep_dims=True)
            tmp3, tmp4 = team.pool(tmp2, tmp2, mailbox, message, CTAS_PER_ROW, BLOCK_N)
            message += 1
            tmp5 = tmp3 / 512
            tmp6 = tmp3 * 0 + 512
            tmp7 = tmp1 - tmp3
            tl.store(out_ptr2 + (cols + 512*rows), tmp7)
    team.leave(mailbox, CTAS_PER_ROW)
""",
    )


def test_the_dispatch_by_size():
    assert_expected_inline(
        branches(torch.nn.Linear(2048, 2048, False, "meta", torch.bfloat16), meta(256, 2048)),
        """\
if rows >= 17:
    extern_kernels.mm
else:
    triton_tem""",
    )
