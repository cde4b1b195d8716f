"""The text of each reader of a convolution. After a deliberate change, run with EXPECTTEST_ACCEPT=1."""

import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from helpers.convolutions import Conv
from helpers.support import bf16, kernel_text, meta


def kernel(only, *shapes, **options):
    conv = Conv(*shapes, **options, dtype=bf16)

    def fn(x, w, scale):
        return F.hardtanh(conv(x, w) * scale[:, None, None])

    with torch._inductor.config.patch(layout_optimization=False):
        return kernel_text(only, fn, *conv.operands(meta), meta(conv.weight[0]))


def test_gather_with_a_split():
    assert_expected_inline(
        kernel("64x64x64 split 8", (1, 512, 7, 7), (512, 512, 3, 3), padding=1),
        """\
def kernel(arg_X, arg_W, in_ptr2, out_ptr1, ws_ptr):
    BLOCK_M: tl.constexpr = 64
    BLOCK_N: tl.constexpr = 64
    BLOCK_K: tl.constexpr = 64
    SPLITS: tl.constexpr = 8
    SPAN: tl.constexpr = 576
    INDEX: tl.constexpr = tl.int32

    tile, k_slice = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    counter = split_k.counter(ws_ptr, tile, SPLITS, BLOCK_M * BLOCK_N)
    seen = tl.load(counter, volatile=True)
    BATCHES, M, N, K = 1, 49, 512, 4608
    batch, top, left = tiles.locate(tile.to(INDEX), M, 512, BLOCK_M, BLOCK_N)
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    origin = rows // (49) * (0)
    at0 = rows // (7) % (7) * 1 - 1
    origin += at0 * (3584)
    at1 = rows % (7) * 1 - 1
    origin += at1 * (512)
    tmp1 = tl.load(in_ptr2 + (cols)).to(tl.float32)
    tmp4 = tl.full([], -1.0, tl.float32)
    tmp6 = tl.full([], 1.0, tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in range(k_slice * SPAN, tl.minimum(k_slice * SPAN + SPAN, K), BLOCK_K):
        ks = (k0 + tl.arange(0, BLOCK_K)).to(INDEX)
        tap, j = tl.cast(k0 // 512, INDEX), ks[None, :] % 512
        a = tl.load(arg_X + (origin + j * (1) + tap // (3) * (3584) + tap % (3) * (512)), (rows < M) & tiles.inside(at0 + tap // (3) * 1, 7) & tiles.inside(at1 + tap % (3) * 1, 7), other=0.0)
        b = tl.load(arg_W + (cols * (4608) + ks[:, None]))
        acc = tl.dot(a, b, acc)
    if not split_k.hand_in(ws_ptr, tile, k_slice, acc, counter, seen, SPLITS):
        return
    acc = split_k.total(ws_ptr, tile, SPLITS, BLOCK_M, BLOCK_N)
    result = (acc)
    tmp0 = result.to(tl.bfloat16).to(tl.float32)
    tmp2 = tmp0 * tmp1
    tmp3 = tmp2.to(tl.float32)
    tmp5 = tl.maximum(tmp3, tmp4, tl.PropagateNan.ALL)
    tmp7 = tl.minimum(tmp5, tmp6, tl.PropagateNan.ALL)
    tmp8 = tmp7.to(tl.float32)
    tl.store(out_ptr1 + (cols + 512*rows), tmp8, (rows < 49))
""",
    )


def test_resident_stem():
    assert_expected_inline(
        kernel("weight_stationary 64x64x32 1 stages", (8, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
        """\
def kernel(arg_X, arg_W, in_ptr2, out_ptr1):
    BLOCK_M: tl.constexpr = 64
    BLOCK_N: tl.constexpr = 64
    BLOCK_K: tl.constexpr = 32
    ACROSS: tl.constexpr = 1
    STEPS: tl.constexpr = 5
    STAGES: tl.constexpr = 1
    INDEX: tl.constexpr = tl.int32

    BATCHES, M, N, K = 1, 100352, 64, 154
    down = (M + BLOCK_M - 1) // BLOCK_M
    left = (tl.program_id(0) % ACROSS * BLOCK_N).to(INDEX)
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    filters = ()
    for step in tl.static_range(STEPS):
        k0 = step * BLOCK_K
        depths = tl.arange(0, BLOCK_K)
        depths = (k0 + depths).to(INDEX)
        b_tap, i = depths[:, None] // 22, depths[:, None] % 22
        b = tl.load(arg_W + (cols * (147) + ((i - 1) % 3 * (1) + (i - 1) // 3 * (3) + b_tap * (21))), (depths[:, None] < K) & tiles.inside(i - 1, 21), other=0.0)
        filters += (b,)
    tmp1 = tl.load(in_ptr2 + (cols)).to(tl.float32)
    tmp4 = tl.full([], -1.0, tl.float32)
    tmp6 = tl.full([], 1.0, tl.float32)
    for tile in tl.range(tl.program_id(0) // ACROSS, BATCHES * down, tl.num_programs(0) // ACROSS, num_stages=STAGES):
        batch, top = tl.cast(tile // down, INDEX), tl.cast(tile % down, INDEX) * BLOCK_M
        pixels = top + tl.arange(0, BLOCK_M)[:, None]
        origin = pixels // (12544) * (150528)
        at0 = pixels // (112) % (112) * 2 - 3
        origin += at0 * (672)
        start = pixels % (112) * 6 - 10
        origin += start
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in tl.static_range(STEPS):
            k0 = step * BLOCK_K
            ks = (k0 + tl.arange(0, BLOCK_K)).to(INDEX)
            tap, j = ks[None, :] // 22, ks[None, :] % 22
            a = tl.load(arg_X + (origin + j * (1) + tap * (672)), (ks[None, :] < K) & tiles.inside(at0 + tap * 1, 224) & tiles.inside(start + j, 672), other=0.0)
            a = tl.where(tiles.inside(j - 1, 21), a, 0.0)  # a weight of 0 would not hide a NaN
            b = filters[step]
            acc = tl.dot(a, b, acc)
        result = acc
        rows = tl.cast(tile % down, INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        tmp0 = result.to(tl.bfloat16).to(tl.float32)
        tmp2 = tmp0 * tmp1
        tmp3 = tmp2.to(tl.float32)
        tmp5 = tl.maximum(tmp3, tmp4, tl.PropagateNan.ALL)
        tmp7 = tl.minimum(tmp5, tmp6, tl.PropagateNan.ALL)
        tmp8 = tmp7.to(tl.float32)
        tl.store(out_ptr1 + (cols + 64*rows), tmp8)
""",
    )


def test_sliding():
    assert_expected_inline(
        kernel("depthwise_nhwc 7x7x2", (64, 384, 14, 14), (384, 1, 3, 3), padding=1),
        """\
def kernel(arg_X, arg_W, in_ptr2, out_ptr1):
    BLOCK_M: tl.constexpr = 4
    BLOCK_N: tl.constexpr = 64
    STRIP: tl.constexpr = 7
    BAND: tl.constexpr = 7
    SPAN: tl.constexpr = 9
    OPEN: tl.constexpr = 3
    INDEX: tl.constexpr = tl.int32

    P, Q = tl.cast(14, INDEX), tl.cast(14, INDEX)
    bands, strips = (P + BAND - 1) // BAND, (Q + STRIP - 1) // STRIP
    program = tl.program_id(0).to(INDEX)
    left, program = program % 6 * BLOCK_N, program // 6
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    first = program % bands * BAND
    stop = tl.minimum(first + BAND, P) + OPEN - 1
    strip = program // bands * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    image, q0 = strip // strips, strip % strips * STRIP
    x0 = q0 * 1 - 1
    live = (image < 64)
    corner = arg_X + (image * (75264) + x0 * (384) + cols * (1))
    # Steps that lie wholly in the padding add nothing.
    begin = tl.maximum(first, 1)
    end = stop
    ahead = ()
    for u in tl.static_range(1):
        y = (begin) * 1 - 1 + u
        wanted = live & tiles.inside(y, 14) & (begin < end)
        line = corner + y * (5376)
        for s in tl.static_range(SPAN):
            ahead += (tl.load(line + s * tl.cast(384, INDEX), wanted & tiles.inside(x0 + s, 14), other=0.0),)

    taps = ()
    for t in tl.static_range(9):
        taps += (tl.load(arg_W + (cols * (9) + t // 3 * (3) + t % 3 * (1))).to(tl.float32),)
    zero = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    tmp1 = tl.load(in_ptr2 + (cols)).to(tl.float32)
    tmp4 = tl.full([], -1.0, tl.float32)
    tmp6 = tl.full([], 1.0, tl.float32)

    # After each step, sums[age * STRIP + q] belongs to output row `step - age`. The oldest row is complete.
    sums = (zero,) * (OPEN * STRIP)
    window = ()
    for s in tl.static_range(1 * SPAN):
        window += (ahead[s].to(tl.float32),)
    for step in range(begin, end):
        ahead = ()
        for u in tl.static_range(1):
            y = (step + 1) * 1 - 1 + u
            wanted = live & tiles.inside(y, 14) & (step + 1 < end)
            line = corner + y * (5376)
            for s in tl.static_range(SPAN):
                ahead += (tl.load(line + s * tl.cast(384, INDEX), wanted & tiles.inside(x0 + s, 14), other=0.0),)
        aged, sums = (zero,) * STRIP + sums[: (OPEN - 1) * STRIP], ()
        for slot in tl.static_range(OPEN * STRIP):
            total = aged[slot]
            for u in tl.static_range(1):
                if slot // STRIP * 1 + u < 3:
                    for s in tl.static_range(3):
                        value = window[u * SPAN + slot % STRIP * 1 + s * 1]
                        total += value * taps[(slot // STRIP * 1 + u) * 3 + s]
            sums += (total,)
        for q in tl.static_range(STRIP):
            rows = (image * P + step - (OPEN - 1)) * Q + q0 + q
            row_exists = (step - (OPEN - 1) >= first) & (image < 64)
            result = sums[(OPEN - 1) * STRIP + q]
            tmp0 = result.to(tl.bfloat16).to(tl.float32)
            tmp2 = tmp0 * tmp1
            tmp3 = tmp2.to(tl.float32)
            tmp5 = tl.maximum(tmp3, tmp4, tl.PropagateNan.ALL)
            tmp7 = tl.minimum(tmp5, tmp6, tl.PropagateNan.ALL)
            tmp8 = tmp7.to(tl.float32)
            tl.store(out_ptr1 + (cols + 384*rows), tmp8, row_exists)
        window = ()
        for s in tl.static_range(1 * SPAN):
            window += (ahead[s].to(tl.float32),)
""",
    )


def test_direct():
    assert_expected_inline(
        kernel("depthwise 256x2", (8, 32, 20, 20), (32, 1, 5, 5), padding=2, last=False),
        """\
def kernel(arg_X, arg_W, in_ptr2, out_ptr1):
    BLOCK_M: tl.constexpr = 256
    BLOCK_N: tl.constexpr = 2
    BLOCK_K: tl.constexpr = 1
    INDEX: tl.constexpr = tl.int32

    M = tl.cast(400, INDEX)
    tile = tl.program_id(0).to(INDEX)
    batch, top, left = tiles.locate(tile, M, 32, BLOCK_M, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    origin = batch * (12800)
    at0 = rows // (20) % (20) * 1 - 2
    origin += at0 * (20)
    at1 = rows % (20) * 1 - 2
    origin += at1 * (1)
    origin += cols * (400)
    result = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(25):
        tap = tl.cast(step, INDEX)
        value = tl.load(arg_X + (origin + tap // (5) * (20) + tap % (5) * (1)), (rows < M) & tiles.inside(at0 + tap // (5) * 1, 20) & tiles.inside(at1 + tap % (5) * 1, 20), other=0.0)
        weight = tl.load(arg_W + (cols * (25) + tap // (5) * (5) + tap % (5) * (1)))
        result += value.to(tl.float32) * weight.to(tl.float32)
    tmp1 = tl.load(in_ptr2 + (cols)).to(tl.float32)
    tmp0 = result.to(tl.bfloat16).to(tl.float32)
    tmp2 = tmp0 * tmp1
    tmp3 = tmp2.to(tl.float32)
    tmp4 = tl.full([], -1.0, tl.float32)
    tmp5 = tl.maximum(tmp3, tmp4, tl.PropagateNan.ALL)
    tmp6 = tl.full([], 1.0, tl.float32)
    tmp7 = tl.minimum(tmp5, tmp6, tl.PropagateNan.ALL)
    tmp8 = tmp7.to(tl.float32)
    tl.store(out_ptr1 + (rows + 400*cols + 12800*batch), tmp8, (rows < 400))
""",
    )


def test_boxes():
    assert_expected_inline(
        kernel("implicit_gemm_tma 128x64x64 2 unrolled", (64, 64, 28, 28), (64, 64, 3, 3), padding=1),
        """\
def kernel(arg_X, arg_W, in_ptr2, out_ptr1):
    BLOCK_M: tl.constexpr = 128
    BLOCK_N: tl.constexpr = 64
    BLOCK_K: tl.constexpr = 64
    PIECE_N: tl.constexpr = 64
    CONSUMERS: tl.constexpr = 2
    M64_TILES: tl.constexpr = 2
    STAGES: tl.constexpr = 8
    INDEX: tl.constexpr = tl.int32

    a_ring = gl.allocate_shared_memory(tl.bfloat16, [STAGES * BLOCK_M // 64, 4, 4, 4, BLOCK_K], gl.NVMMASharedLayout.get_default_for([4, 4, 4, BLOCK_K], tl.bfloat16))
    b_ring = gl.allocate_shared_memory(tl.bfloat16, [STAGES, 1, BLOCK_N, BLOCK_K], gl.NVMMASharedLayout.get_default_for([1, BLOCK_N, BLOCK_K], tl.bfloat16))
    full = barriers(STAGES, 2)
    empty = barriers(STAGES, 1)
    turn = barriers(CONSUMERS, 1)
    gl.warp_specialize(
        [
            (consume, (arg_X, arg_W, in_ptr2, out_ptr1, a_ring, b_ring, full, empty, turn, gl.constexpr(0))),
            (consume, (arg_X, arg_W, in_ptr2, out_ptr1, a_ring, b_ring, full, empty, turn, gl.constexpr(1))),
            (produce, (arg_X, arg_W, in_ptr2, out_ptr1, a_ring, full, empty, gl.constexpr(0))),
            (produce, (arg_X, arg_W, in_ptr2, out_ptr1, b_ring, full, empty, gl.constexpr(1))),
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
def produce(arg_X, arg_W, in_ptr2, out_ptr1, ring, full, empty, OPERAND: gl.constexpr):
    FIRST: gl.constexpr = OPERAND == 0
    BLOCK_M: tl.constexpr = 128
    BLOCK_N: tl.constexpr = 64
    BLOCK_K: tl.constexpr = 64
    PIECE_N: tl.constexpr = 64
    CONSUMERS: tl.constexpr = 2
    M64_TILES: tl.constexpr = 2
    STAGES: tl.constexpr = 8
    INDEX: tl.constexpr = tl.int32
    BATCHES, M, N, K = 1, 50176, 64, 576
    # A descriptor takes a microsecond to build, so each operand has a warp of its own.
    if FIRST:
        blocks = tma.make_tensor_descriptor(arg_X, [64, 28, 28, 64], [50176, 1792, 64, 1], [4, 4, 4, BLOCK_K], gl.NVMMASharedLayout.get_default_for([4, 4, 4, BLOCK_K], tl.bfloat16))
    else:
        blocks = tma.make_tensor_descriptor(arg_W, [9, 64, 64], [64, 576, 1], [1, BLOCK_N, BLOCK_K], gl.NVMMASharedLayout.get_default_for([1, BLOCK_N, BLOCK_K], tl.bfloat16))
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
                    tma.async_load(blocks, [tl.cast(row // 64 // (49) * 4, tl.int32), tl.cast(row // 64 // (7) % (7) * 4 + ((k0 // 64 // (3) * 1 + 0) // 1 - 1), tl.int32), tl.cast(row // 64 % (7) * 4 + ((k0 // 64 % (3) * 1 + 0) // 1 - 1), tl.int32), tl.cast(k0 % 64, tl.int32)], full.index(stage), ring.index(stage * (BLOCK_M // 64) + m64))
            else:
                tma.async_load(blocks, [k0 // 64, left, k0 % 64], full.index(stage), ring.index(stage))
            phase ^= (stage == STAGES - 1).to(gl.int32)
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)


@gluon.jit
def consume(arg_X, arg_W, in_ptr2, out_ptr1, a_ring, b_ring, full, empty, turn, ME: gl.constexpr):
    BLOCK_M: tl.constexpr = 128
    BLOCK_N: tl.constexpr = 64
    BLOCK_K: tl.constexpr = 64
    PIECE_N: tl.constexpr = 64
    CONSUMERS: tl.constexpr = 2
    M64_TILES: tl.constexpr = 2
    STAGES: tl.constexpr = 8
    INDEX: tl.constexpr = tl.int32
    BATCHES, M, N, K = 1, 50176, 64, 576
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    OUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    steps = (K + BLOCK_K - 1) // BLOCK_K
    # The consumers take the tiles in turn, so that one's epilogue runs under another's MMAs.
    FIRST_M64: gl.constexpr = 0
    position = ME * steps
    turn_phase = 1 if ME == 0 else 0
    for tile in range(gl.program_id(0) + ME * gl.num_programs(0), tiles.count(BATCHES, M, N, BLOCK_M, BLOCK_N), CONSUMERS * gl.num_programs(0)):
        batch, top, left = tiles.locate(tile, M, N, BLOCK_M, BLOCK_N)
        top += 64 * FIRST_M64
        acc0 = gl.zeros((64, BLOCK_N), tl.float32, MMA)
        acc1 = gl.zeros((64, BLOCK_N), tl.float32, MMA)
        cols = (left + gl.arange(0, BLOCK_N, gl.SliceLayout(0, OUT))[None, :]).to(INDEX)
        tmp1 = tl.load(in_ptr2 + (cols)).to(tl.float32)
        tmp4 = tl.full([], -1.0, tl.float32)
        tmp6 = tl.full([], 1.0, tl.float32)

        stage = position % STAGES
        phase = position // STAGES & 1
        position = (position + CONSUMERS * steps) % (2 * STAGES)
        mbarrier.wait(turn.index(ME), turn_phase)
        turn_phase ^= 1
        for step in range(steps):
            mbarrier.wait(full.index(stage), phase)
            b = b_ring.index(stage).reshape([BLOCK_N, BLOCK_K]).permute((1, 0))
            a = a_ring.index(stage * (BLOCK_M // 64) + FIRST_M64 + 0).reshape([64, BLOCK_K])
            issued0 = hopper.warpgroup_mma(a, b, acc0, is_async=True)
            a = a_ring.index(stage * (BLOCK_M // 64) + FIRST_M64 + 1).reshape([64, BLOCK_K])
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
            cell = gl.arange(0, 64, gl.SliceLayout(1, OUT))[:, None]
            at0 = row // 64 // (49) * 4 + cell // (16)
            at1 = row // 64 // (7) % (7) * 4 + cell // (4) % (4)
            at2 = row // 64 % (7) * 4 + cell % (4)
            rows = at0.to(INDEX)
            row_exists = at0 < 64
            rows = rows * (28) + at1
            rows = rows * (28) + at2
            cols = (edge + gl.arange(0, 64, gl.SliceLayout(0, OUT))[None, :]).to(INDEX)
            tmp0 = result.to(tl.bfloat16).to(tl.float32)
            tmp2 = tmp0 * tmp1
            tmp3 = tmp2.to(tl.float32)
            tmp5 = tl.maximum(tmp3, tmp4, tl.PropagateNan.ALL)
            tmp7 = tl.minimum(tmp5, tmp6, tl.PropagateNan.ALL)
            tmp8 = tmp7.to(tl.float32)
            tl.store(out_ptr1 + (cols + 64*rows), tmp8, row_exists)
""",
    )
