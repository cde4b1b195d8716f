"""The text of one kernel for each strategy. After a deliberate change, run with EXPECTTEST_ACCEPT=1."""

import torch.nn.functional as F
from expecttest import assert_expected_inline
from helpers.support import bf16, f32, kernel_text, meta


def kernel(only, m=1000, dtype=bf16):
    """Of linear and hardshrink."""

    def fn(x, w, bias):
        return F.hardshrink(F.linear(x, w, bias))

    shapes = (m, 768), (3072, 768), (3072,)
    return kernel_text(only, fn, *(meta(*shape, dtype=dtype) for shape in shapes))


def test_simple():
    assert_expected_inline(
        kernel("simple .*x128$", m=3),
        """\
def kernel(arg_Bias, arg_A, arg_B, out_ptr1):
    BLOCK_M: tl.constexpr = 4
    BLOCK_N: tl.constexpr = 8
    BLOCK_K: tl.constexpr = 128
    INDEX: tl.constexpr = tl.int32

    BATCHES, M, N, K = 1, 3, 3072, 768
    batch, top, left = tiles.locate(tl.program_id(0).to(INDEX), M, N, BLOCK_M, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    # Every position in a block of K has its own sum, so that threads share out K as well as the tile.
    sums = tl.zeros((BLOCK_M, BLOCK_K, BLOCK_N), tl.float32)
    ms, ns = rows[:, :, None], cols[:, None, :]
    for k0 in range(0, K, BLOCK_K):
        ks = (k0 + tl.arange(0, BLOCK_K)[None, :, None]).to(INDEX)
        a = tl.load(arg_A + ms * (768) + ks * (1), (ms < 3), other=0.0)
        b = tl.load(arg_B + ks * (1) + ns * (768))
        sums += a.to(tl.float32) * b.to(tl.float32)
    result = (tl.sum(sums, 1) + tl.load(arg_Bias + (cols)).to(tl.float32))
    tmp0 = result.to(tl.bfloat16).to(tl.float32)
    tmp1 = tmp0.to(tl.bfloat16)
    tmp2 = tmp1.to(tl.float32)
    tmp3 = tl_math.abs(tmp2)
    tmp4 = tl.full([], 0.5, tl.float32)
    tmp5 = tmp3 <= tmp4
    tmp6 = tl.full([], 0.0, tl.float32)
    tmp7 = tl.where(tmp5, tmp6, tmp0)
    tl.store(out_ptr1 + (cols + 3072*rows), tmp7, (rows < 3))
""",
    )


def test_tiled():
    assert_expected_inline(
        kernel("tiled 64x64", dtype=f32),
        """\
def kernel(arg_A, arg_B, in_ptr2, out_ptr1):
    BLOCK_M: tl.constexpr = 64
    BLOCK_N: tl.constexpr = 64
    BLOCK_K: tl.constexpr = 16
    INDEX: tl.constexpr = tl.int32

    BATCHES, M, N, K = 1, 1000, 3072, 768
    batch, top, left = tiles.locate(tl.program_id(0).to(INDEX), M, N, BLOCK_M, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    # Rounding error grows with the length of a sum, so a long one is made of short runs.
    for first in range(0, K, 256):
        part = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k0 in range(first, tl.minimum(first + 256, K), BLOCK_K):
            ks = (k0 + tl.arange(0, BLOCK_K)).to(INDEX)
            a = tl.load(arg_A + rows * (768) + ks[None, :] * (1), (rows < 1000), other=0.0)
            b = tl.load(arg_B + ks[:, None] * (1) + cols * (768))
            part = tl.dot(a.to(tl.float32), b.to(tl.float32), part, input_precision="ieee")
        acc += part
    result = (acc)
    tmp1 = tl.load(in_ptr2 + (cols))
    tmp0 = result
    tmp2 = tmp1 + tmp0
    tmp3 = tl_math.abs(tmp2)
    tmp4 = tl.full([], 0.5, tl.float32)
    tmp5 = tmp3 <= tmp4
    tmp6 = tl.full([], 0.0, tl.float32)
    tmp7 = tl.where(tmp5, tmp6, tmp2)
    tl.store(out_ptr1 + (cols + 3072*rows), tmp7, (rows < 1000))
""",
    )


def test_tensor_core():
    assert_expected_inline(
        kernel("tensor_core 128x128x64"),
        """\
def kernel(arg_Bias, arg_A, arg_B, out_ptr1):
    BLOCK_M: tl.constexpr = 128
    BLOCK_N: tl.constexpr = 128
    BLOCK_K: tl.constexpr = 64
    INDEX: tl.constexpr = tl.int32

    BATCHES, M, N, K = 1, 1000, 3072, 768
    tile = tl.program_id(0).to(INDEX)
    batch, top, left = tiles.locate(tile, M, N, BLOCK_M, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in range(0, K, BLOCK_K):
        ks = (k0 + tl.arange(0, BLOCK_K)).to(INDEX)
        a = tl.load(arg_A + rows * (768) + ks[None, :] * (1), (rows < 1000), other=0.0)
        b = tl.load(arg_B + ks[:, None] * (1) + cols * (768))
        acc = tl.dot(a, b, acc)
    result = (acc + tl.load(arg_Bias + (cols)).to(tl.float32))
    tmp0 = result.to(tl.bfloat16).to(tl.float32)
    tmp1 = tmp0.to(tl.bfloat16)
    tmp2 = tmp1.to(tl.float32)
    tmp3 = tl_math.abs(tmp2)
    tmp4 = tl.full([], 0.5, tl.float32)
    tmp5 = tmp3 <= tmp4
    tmp6 = tl.full([], 0.0, tl.float32)
    tmp7 = tl.where(tmp5, tmp6, tmp0)
    tl.store(out_ptr1 + (cols + 3072*rows), tmp7, (rows < 1000))
""",
    )


def test_persistent():
    assert_expected_inline(
        kernel("persistent 128x256x64"),
        """\
def kernel(arg_Bias, arg_A, arg_B, out_ptr0):
    BLOCK_M: tl.constexpr = 128
    BLOCK_N: tl.constexpr = 256
    BLOCK_K: tl.constexpr = 64
    PIECE_N: tl.constexpr = 64
    INDEX: tl.constexpr = tl.int32

    BATCHES, M, N, K = 1, 1000, 3072, 768
    a_blocks = tl.make_tensor_descriptor(arg_A, [1000, 768], [768, 1], [BLOCK_M, BLOCK_K])
    b_blocks = tl.make_tensor_descriptor(arg_B, [3072, 768], [768, 1], [BLOCK_N, BLOCK_K])
    out0 = tl.make_tensor_descriptor(out_ptr0, [1000, 3072], [3072, 1], [BLOCK_M, PIECE_N])
    # The epilogue counts tiles for itself. That lets the next tile's loads start before it.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles.count(BATCHES, M, N, BLOCK_M, BLOCK_N), tl.num_programs(0), flatten=True):
        batch, top, left = tiles.locate(tile, M, N, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range((K + BLOCK_K - 1) // BLOCK_K):
            a = a_blocks.load([top, step * BLOCK_K])
            b = b_blocks.load([left, step * BLOCK_K]).T
            acc = tl.dot(a, b, acc)

        finished += tl.num_programs(0)
        batch, top, left = tiles.locate(finished, M, N, BLOCK_M, BLOCK_N)
        rows = (top + tl.arange(0, BLOCK_M)[:, None]).to(INDEX)
        # Narrow pieces need fewer registers, and less shared memory on their way out.
        first, second = tiles.halves(acc)
        pieces = tiles.halves(first) + tiles.halves(second)
        for piece in tl.static_range(BLOCK_N // PIECE_N):
            edge = left + piece * PIECE_N
            cols = (edge + tl.arange(0, PIECE_N)[None, :]).to(INDEX)
            result = (pieces[piece] + tl.load(arg_Bias + (cols)).to(tl.float32))
            tmp0 = result.to(tl.bfloat16).to(tl.float32)
            tmp1 = tmp0.to(tl.bfloat16)
            tmp2 = tmp1.to(tl.float32)
            tmp3 = tl_math.abs(tmp2)
            tmp4 = tl.full([], 0.5, tl.float32)
            tmp5 = tmp3 <= tmp4
            tmp6 = tl.full([], 0.0, tl.float32)
            tmp7 = tl.where(tmp5, tmp6, tmp0)
            out0.store([top, edge], tmp7.to(tl.bfloat16))
""",
    )


def test_pingpong():
    assert_expected_inline(
        kernel("pingpong 128x128x64 2 unrolled"),
        """\
def kernel(arg_Bias, arg_A, arg_B, out_ptr0):
    BLOCK_M: tl.constexpr = 128
    BLOCK_N: tl.constexpr = 128
    BLOCK_K: tl.constexpr = 64
    PIECE_N: tl.constexpr = 128
    CONSUMERS: tl.constexpr = 2
    M64_TILES: tl.constexpr = 2
    STAGES: tl.constexpr = 6
    INDEX: tl.constexpr = tl.int32

    a_ring = gl.allocate_shared_memory(tl.bfloat16, [STAGES * BLOCK_M // 64, 64, BLOCK_K], gl.NVMMASharedLayout.get_default_for([64, BLOCK_K], tl.bfloat16))
    b_ring = gl.allocate_shared_memory(tl.bfloat16, [STAGES, BLOCK_N, BLOCK_K], gl.NVMMASharedLayout.get_default_for([BLOCK_N, BLOCK_K], tl.bfloat16))
    full = barriers(STAGES, 2)
    empty = barriers(STAGES, 1)
    turn = barriers(CONSUMERS, 1)
    gl.warp_specialize(
        [
            (consume, (arg_Bias, arg_A, arg_B, out_ptr0, a_ring, b_ring, full, empty, turn, gl.constexpr(0))),
            (consume, (arg_Bias, arg_A, arg_B, out_ptr0, a_ring, b_ring, full, empty, turn, gl.constexpr(1))),
            (produce, (arg_Bias, arg_A, arg_B, out_ptr0, a_ring, full, empty, gl.constexpr(0))),
            (produce, (arg_Bias, arg_A, arg_B, out_ptr0, b_ring, full, empty, gl.constexpr(1))),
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
def produce(arg_Bias, arg_A, arg_B, out_ptr0, ring, full, empty, OPERAND: gl.constexpr):
    FIRST: gl.constexpr = OPERAND == 0
    BLOCK_M: tl.constexpr = 128
    BLOCK_N: tl.constexpr = 128
    BLOCK_K: tl.constexpr = 64
    PIECE_N: tl.constexpr = 128
    CONSUMERS: tl.constexpr = 2
    M64_TILES: tl.constexpr = 2
    STAGES: tl.constexpr = 6
    INDEX: tl.constexpr = tl.int32
    BATCHES, M, N, K = 1, 1000, 3072, 768
    # A descriptor takes a microsecond to build, so each operand has a warp of its own.
    if FIRST:
        blocks = tma.make_tensor_descriptor(arg_A, [1000, 768], [768, 1], [64, BLOCK_K], gl.NVMMASharedLayout.get_default_for([64, BLOCK_K], tl.bfloat16))
    else:
        blocks = tma.make_tensor_descriptor(arg_B, [3072, 768], [768, 1], [BLOCK_N, BLOCK_K], gl.NVMMASharedLayout.get_default_for([BLOCK_N, BLOCK_K], tl.bfloat16))
    stage = 0
    phase = 1  # a new barrier counts as having completed this phase: every stage starts empty
    for tile in range(gl.program_id(0), tiles.count(BATCHES, M, N, BLOCK_M, BLOCK_N), gl.num_programs(0)):
        batch, top, left = tiles.locate(tile, M, N, BLOCK_M, BLOCK_N)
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
def consume(arg_Bias, arg_A, arg_B, out_ptr0, a_ring, b_ring, full, empty, turn, ME: gl.constexpr):
    BLOCK_M: tl.constexpr = 128
    BLOCK_N: tl.constexpr = 128
    BLOCK_K: tl.constexpr = 64
    PIECE_N: tl.constexpr = 128
    CONSUMERS: tl.constexpr = 2
    M64_TILES: tl.constexpr = 2
    STAGES: tl.constexpr = 6
    INDEX: tl.constexpr = tl.int32
    BATCHES, M, N, K = 1, 1000, 3072, 768
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    out0 = tma.make_tensor_descriptor(out_ptr0, [1000, 3072], [3072, 1], [64, PIECE_N], gl.NVMMASharedLayout.get_default_for([64, PIECE_N], tl.bfloat16))
    staging = gl.allocate_shared_memory(tl.bfloat16, [1, 64, PIECE_N], gl.NVMMASharedLayout.get_default_for([64, PIECE_N], tl.bfloat16))
    OUT: gl.constexpr = MMA
    steps = (K + BLOCK_K - 1) // BLOCK_K
    # The consumers take the tiles in turn, so that one's epilogue runs under another's MMAs.
    FIRST_M64: gl.constexpr = 0
    position = ME * steps
    turn_phase = 1 if ME == 0 else 0
    for tile in range(gl.program_id(0) + ME * gl.num_programs(0), tiles.count(BATCHES, M, N, BLOCK_M, BLOCK_N), CONSUMERS * gl.num_programs(0)):
        batch, top, left = tiles.locate(tile, M, N, BLOCK_M, BLOCK_N)
        top += 64 * FIRST_M64
        cols = (left + gl.arange(0, BLOCK_N, gl.SliceLayout(0, MMA))[None, :]).to(INDEX)
        down = gl.arange(0, 64, gl.SliceLayout(1, MMA))[:, None]
        acc0 = gl.zeros((64, BLOCK_N), tl.float32, MMA)
        row = top + 64 * 0
        rows = (row + down).to(INDEX)
        acc0 = gl.broadcast(acc0, tl.load(arg_Bias + (cols)).to(tl.float32))[1]
        acc1 = gl.zeros((64, BLOCK_N), tl.float32, MMA)
        row = top + 64 * 1
        rows = (row + down).to(INDEX)
        acc1 = gl.broadcast(acc1, tl.load(arg_Bias + (cols)).to(tl.float32))[1]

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
            a = a_ring.index(stage * (BLOCK_M // 64) + FIRST_M64 + 1)
            issued1 = hopper.warpgroup_mma(a, b, acc1, is_async=True)
            # These MMAs stay in flight. The last step's are done, so its stage can be refilled.
            acc0, acc1 = hopper.warpgroup_mma_wait(M64_TILES, (issued0, issued1,))
            mbarrier.arrive(empty.index(before(stage, STAGES)), pred=step > 0)
            phase ^= (stage == STAGES - 1).to(gl.int32)
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)
        mbarrier.arrive(turn.index((ME + 1) % CONSUMERS))
        acc0, acc1 = hopper.warpgroup_mma_wait(0, (acc0, acc1,))
        mbarrier.arrive(empty.index(before(stage, STAGES)))

        rounded = (tiles.round_now(acc0, tl.bfloat16), tiles.round_now(acc1, tl.bfloat16),)
        edge = left
        for m64 in gl.static_range(M64_TILES):
            row = top + 64 * m64
            result = gl.convert_layout(rounded[m64], OUT)
            rows = (row + gl.arange(0, 64, gl.SliceLayout(1, OUT))[:, None]).to(INDEX)
            cols = (edge + gl.arange(0, 128, gl.SliceLayout(0, OUT))[None, :]).to(INDEX)
            tmp0 = result.to(tl.bfloat16).to(tl.float32)
            tmp1 = tmp0.to(tl.bfloat16)
            tmp2 = tmp1.to(tl.float32)
            tmp3 = tl_math.abs(tmp2)
            tmp4 = tl.full([], 0.5, tl.float32)
            tmp5 = tmp3 <= tmp4
            tmp6 = tl.full([], 0.0, tl.float32)
            tmp7 = tl.where(tmp5, tmp6, tmp0)
            pieces = (tmp7.to(tl.bfloat16),)
            tma.store_wait(0)
            gl.barrier()
            staging.index(0).store(pieces[0])
            hopper.fence_async_shared()
            gl.barrier()
            tma.async_store(out0, [row, edge], staging.index(0))
    tma.store_wait(0)
""",
    )


def test_pingpong_with_a_looped_epilogue():
    assert_expected_inline(
        kernel("pingpong 128x128x64 2 looped"),
        """\
def kernel(arg_Bias, arg_A, arg_B, out_ptr0):
    BLOCK_M: tl.constexpr = 128
    BLOCK_N: tl.constexpr = 128
    BLOCK_K: tl.constexpr = 64
    PIECE_N: tl.constexpr = 64
    CONSUMERS: tl.constexpr = 2
    M64_TILES: tl.constexpr = 2
    STAGES: tl.constexpr = 5
    INDEX: tl.constexpr = tl.int32

    a_ring = gl.allocate_shared_memory(tl.bfloat16, [STAGES * BLOCK_M // 64, 64, BLOCK_K], gl.NVMMASharedLayout.get_default_for([64, BLOCK_K], tl.bfloat16))
    b_ring = gl.allocate_shared_memory(tl.bfloat16, [STAGES, BLOCK_N, BLOCK_K], gl.NVMMASharedLayout.get_default_for([BLOCK_N, BLOCK_K], tl.bfloat16))
    full = barriers(STAGES, 2)
    empty = barriers(STAGES, 1)
    turn = barriers(CONSUMERS, 1)
    gl.warp_specialize(
        [
            (consume, (arg_Bias, arg_A, arg_B, out_ptr0, a_ring, b_ring, full, empty, turn, gl.constexpr(0))),
            (consume, (arg_Bias, arg_A, arg_B, out_ptr0, a_ring, b_ring, full, empty, turn, gl.constexpr(1))),
            (produce, (arg_Bias, arg_A, arg_B, out_ptr0, a_ring, full, empty, gl.constexpr(0))),
            (produce, (arg_Bias, arg_A, arg_B, out_ptr0, b_ring, full, empty, gl.constexpr(1))),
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
def produce(arg_Bias, arg_A, arg_B, out_ptr0, ring, full, empty, OPERAND: gl.constexpr):
    FIRST: gl.constexpr = OPERAND == 0
    BLOCK_M: tl.constexpr = 128
    BLOCK_N: tl.constexpr = 128
    BLOCK_K: tl.constexpr = 64
    PIECE_N: tl.constexpr = 64
    CONSUMERS: tl.constexpr = 2
    M64_TILES: tl.constexpr = 2
    STAGES: tl.constexpr = 5
    INDEX: tl.constexpr = tl.int32
    BATCHES, M, N, K = 1, 1000, 3072, 768
    # A descriptor takes a microsecond to build, so each operand has a warp of its own.
    if FIRST:
        blocks = tma.make_tensor_descriptor(arg_A, [1000, 768], [768, 1], [64, BLOCK_K], gl.NVMMASharedLayout.get_default_for([64, BLOCK_K], tl.bfloat16))
    else:
        blocks = tma.make_tensor_descriptor(arg_B, [3072, 768], [768, 1], [BLOCK_N, BLOCK_K], gl.NVMMASharedLayout.get_default_for([BLOCK_N, BLOCK_K], tl.bfloat16))
    stage = 0
    phase = 1  # a new barrier counts as having completed this phase: every stage starts empty
    for tile in range(gl.program_id(0), tiles.count(BATCHES, M, N, BLOCK_M, BLOCK_N), gl.num_programs(0)):
        batch, top, left = tiles.locate(tile, M, N, BLOCK_M, BLOCK_N)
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
def consume(arg_Bias, arg_A, arg_B, out_ptr0, a_ring, b_ring, full, empty, turn, ME: gl.constexpr):
    BLOCK_M: tl.constexpr = 128
    BLOCK_N: tl.constexpr = 128
    BLOCK_K: tl.constexpr = 64
    PIECE_N: tl.constexpr = 64
    CONSUMERS: tl.constexpr = 2
    M64_TILES: tl.constexpr = 2
    STAGES: tl.constexpr = 5
    INDEX: tl.constexpr = tl.int32
    BATCHES, M, N, K = 1, 1000, 3072, 768
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    out0 = tma.make_tensor_descriptor(out_ptr0, [1000, 3072], [3072, 1], [64, PIECE_N], gl.NVMMASharedLayout.get_default_for([64, PIECE_N], tl.bfloat16))
    staging = gl.allocate_shared_memory(tl.bfloat16, [2 * M64_TILES, 64, PIECE_N], gl.NVMMASharedLayout.get_default_for([64, PIECE_N], tl.bfloat16))
    OUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    steps = (K + BLOCK_K - 1) // BLOCK_K
    # The consumers take the tiles in turn, so that one's epilogue runs under another's MMAs.
    FIRST_M64: gl.constexpr = 0
    position = ME * steps
    turn_phase = 1 if ME == 0 else 0
    for tile in range(gl.program_id(0) + ME * gl.num_programs(0), tiles.count(BATCHES, M, N, BLOCK_M, BLOCK_N), CONSUMERS * gl.num_programs(0)):
        batch, top, left = tiles.locate(tile, M, N, BLOCK_M, BLOCK_N)
        top += 64 * FIRST_M64
        cols = (left + gl.arange(0, BLOCK_N, gl.SliceLayout(0, MMA))[None, :]).to(INDEX)
        down = gl.arange(0, 64, gl.SliceLayout(1, MMA))[:, None]
        acc0 = gl.zeros((64, BLOCK_N), tl.float32, MMA)
        row = top + 64 * 0
        rows = (row + down).to(INDEX)
        acc0 = gl.broadcast(acc0, tl.load(arg_Bias + (cols)).to(tl.float32))[1]
        acc1 = gl.zeros((64, BLOCK_N), tl.float32, MMA)
        row = top + 64 * 1
        rows = (row + down).to(INDEX)
        acc1 = gl.broadcast(acc1, tl.load(arg_Bias + (cols)).to(tl.float32))[1]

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
            a = a_ring.index(stage * (BLOCK_M // 64) + FIRST_M64 + 1)
            issued1 = hopper.warpgroup_mma(a, b, acc1, is_async=True)
            # These MMAs stay in flight. The last step's are done, so its stage can be refilled.
            acc0, acc1 = hopper.warpgroup_mma_wait(M64_TILES, (issued0, issued1,))
            mbarrier.arrive(empty.index(before(stage, STAGES)), pred=step > 0)
            phase ^= (stage == STAGES - 1).to(gl.int32)
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)
        mbarrier.arrive(turn.index((ME + 1) % CONSUMERS))
        acc0, acc1 = hopper.warpgroup_mma_wait(0, (acc0, acc1,))
        mbarrier.arrive(empty.index(before(stage, STAGES)))

        tma.store_wait(0)
        gl.barrier()
        both = tiles.halves(acc0.to(tl.bfloat16))
        staging.index(0).store(both[0])
        staging.index(1).store(both[1])
        both = tiles.halves(acc1.to(tl.bfloat16))
        staging.index(2).store(both[0])
        staging.index(3).store(both[1])
        gl.barrier()
        rows = (top + gl.arange(0, 64, gl.SliceLayout(1, OUT))[:, None]).to(INDEX)
        cols = (left + gl.arange(0, 64, gl.SliceLayout(0, OUT))[None, :]).to(INDEX)
        for piece in range(2 * M64_TILES):
            row = top + 64 * (piece // 2)
            edge = left + PIECE_N * (piece % 2)
            result = staging.index(piece).load(OUT)
            rows = (row + gl.arange(0, 64, gl.SliceLayout(1, OUT))[:, None]).to(INDEX)
            cols = (edge + gl.arange(0, 64, gl.SliceLayout(0, OUT))[None, :]).to(INDEX)
            tmp0 = result.to(tl.bfloat16).to(tl.float32)
            tmp1 = tmp0.to(tl.bfloat16)
            tmp2 = tmp1.to(tl.float32)
            tmp3 = tl_math.abs(tmp2)
            tmp4 = tl.full([], 0.5, tl.float32)
            tmp5 = tmp3 <= tmp4
            tmp6 = tl.full([], 0.0, tl.float32)
            tmp7 = tl.where(tmp5, tmp6, tmp0)
            pieces = (tmp7.to(tl.bfloat16),)
            tma.store_wait(0)
            gl.barrier()
            staging.index(piece).store(pieces[0])
            hopper.fence_async_shared()
            gl.barrier()
            tma.async_store(out0, [row, edge], staging.index(piece))
    tma.store_wait(0)
""",
    )


def test_streaming():
    assert_expected_inline(
        kernel("skinny 16x32x256$", m=5),
        """\
def kernel(arg_Bias, arg_A, arg_B, out_ptr1):
    BLOCK_M: tl.constexpr = 16
    BLOCK_N: tl.constexpr = 32
    BLOCK_K: tl.constexpr = 256
    STAGES: tl.constexpr = 3
    RUN: tl.constexpr = 32
    INDEX: tl.constexpr = tl.int32

    BATCHES, M, N, K = 1, 5, 3072, 768
    # Each warp multiplies a run of K. Blocks have the run as their first dimension.
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [8, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 8)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, MMA, 8)
    COPY: gl.constexpr = gl.BlockedLayout([1, 1, 8], [8, 1, 4], [1, 8, 1], [2, 0, 1])
    RING: gl.constexpr = gl.SwizzledSharedLayout(32, 1, 1, [2, 1, 0])
    SUMS: gl.constexpr = gl.BlockedLayout([8, 1, 1], [1, 1, 32], [1, 8, 1], [2, 1, 0])
    OUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [8, 1], [1, 0])
    tile, k0 = gl.program_id(0), 0
    batch, top, left = tiles.locate(tile.to(INDEX), M, N, BLOCK_M, BLOCK_N)
    across = left + gl.arange(0, BLOCK_N, gl.SliceLayout(0, gl.SliceLayout(2, COPY)))[None, :, None]
    along = k0 + gl.arange(0, 8, gl.SliceLayout(1, gl.SliceLayout(2, COPY)))[:, None, None] * RUN + gl.arange(0, RUN, gl.SliceLayout(0, gl.SliceLayout(1, COPY)))[None, None, :]
    weights0 = arg_B + across * (768) + along
    ring0 = gl.allocate_shared_memory(tl.bfloat16, [STAGES, 8, BLOCK_N, RUN], RING)
    down = top + gl.arange(0, BLOCK_M, gl.SliceLayout(0, gl.SliceLayout(2, LEFT)))[None, :, None]
    ks = k0 + gl.arange(0, 8, gl.SliceLayout(1, gl.SliceLayout(2, LEFT)))[:, None, None] * RUN + gl.arange(0, RUN, gl.SliceLayout(0, gl.SliceLayout(1, LEFT)))[None, None, :]
    first = arg_A + down * (768) + ks

    overlap.await_earlier()
    overlap.admit_next()
    for stage in gl.static_range(STAGES):
        ampere.async_copy.async_load(ring0.index(stage % STAGES), weights0 + stage * BLOCK_K, cache_modifier=".cg")

        ampere.async_copy.commit_group()
    a0 = gl.load(first + 0 * BLOCK_K, (down < M) & (0 < 3), other=0.0)
    a1 = gl.load(first + 1 * BLOCK_K, (down < M) & (1 < 3), other=0.0)
    rows = top + gl.arange(0, BLOCK_M, gl.SliceLayout(1, OUT))[:, None]
    cols = left + gl.arange(0, BLOCK_N, gl.SliceLayout(0, OUT))[None, :]
    tmp4 = tl.full([], 0.5, tl.float32)
    tmp6 = tl.full([], 0.0, tl.float32)
    bias0 = tl.load(arg_Bias + (cols)).to(tl.float32)
    acc0 = gl.zeros((8, BLOCK_M, BLOCK_N), gl.float32, MMA)
    ampere.async_copy.wait_group(STAGES - 1)
    gl.barrier()
    b = ring0.index(0 % STAGES).permute((0, 2, 1)).load(RIGHT)
    acc0 = ampere.mma_v2(a0, b.to(tl.bfloat16), acc0)
    a0 = gl.load(first + (0 + 2) * BLOCK_K, (down < M) & ((0 + 2) < 3), other=0.0)
    ampere.async_copy.commit_group()
    ampere.async_copy.wait_group(STAGES - 1)
    gl.barrier()
    b = ring0.index(1 % STAGES).permute((0, 2, 1)).load(RIGHT)
    acc0 = ampere.mma_v2(a1, b.to(tl.bfloat16), acc0)
    ampere.async_copy.commit_group()
    ampere.async_copy.wait_group(STAGES - 1)
    gl.barrier()
    b = ring0.index(2 % STAGES).permute((0, 2, 1)).load(RIGHT)
    acc0 = ampere.mma_v2(a0, b.to(tl.bfloat16), acc0)
    ampere.async_copy.commit_group()

    sums0 = gl.convert_layout(gl.sum(gl.convert_layout(acc0, SUMS), 0), OUT)
    result = sums0 + bias0
    tmp0 = result.to(tl.bfloat16).to(tl.float32)
    tmp1 = tmp0.to(tl.bfloat16)
    tmp2 = tmp1.to(tl.float32)
    tmp3 = tl_math.abs(tmp2)
    tmp5 = tmp3 <= tmp4
    tmp7 = tl.where(tmp5, tmp6, tmp0)
    tl.store(out_ptr1 + (cols + 3072*rows), tmp7, (rows < 5))
""",
    )
