"""The text of the kernels for a convolution's gradients. See `test_snapshots.py`."""

import torch
from expecttest import assert_expected_inline
from helpers.convolutions import channels_last
from helpers.support import kernel_text, meta


def kernel(only, which, channels):
    """Of a 3x3 convolution with a stride of 2, for its input (0) or its weight (1)."""

    def gradient(grad, x, weight):
        geometry, wanted = (
            ([2, 2], [1, 1], [1, 1], False, [0, 0], 64 // channels),
            [which == 0, which == 1, False],
        )
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, wanted)[which]

    sizes = (16, 64, 14, 14), (16, 64, 28, 28), (64, channels, 3, 3)
    return kernel_text(only, gradient, *(channels_last(meta(*size)) for size in sizes))


def test_the_data_gradient():
    assert_expected_inline(
        kernel("dgrad_strided 64x64x64", 0, channels=64),
        """\
def kernel(arg_X, arg_W, out_ptr0):
    BLOCK_M: tl.constexpr = 64
    BLOCK_N: tl.constexpr = 64
    BLOCK_K: tl.constexpr = 64
    INDEX: tl.constexpr = tl.int32

    BATCHES, M, N, K = 4, 3136, 64, 144
    tile = tl.program_id(0).to(INDEX)
    across, down = (64 + BLOCK_N - 1) // BLOCK_N, (M + BLOCK_M - 1) // BLOCK_M
    left, phase = tile % across * BLOCK_N, tile // across % 4
    block = tile // across // 4
    batch, pixel = block // down, block % down * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    rows = pixel // (196)
    origin = rows * (12544)
    row_exists = pixel < M
    rest, coarse = phase // (2), pixel // (14) % (14)
    rows = rows * (28) + coarse * 2 + rest
    first0 = (rest + 1) % 2
    count0 = (4 - first0) // 2
    at0 = coarse + (rest + 1) // 2
    origin += at0 * (896)
    rest, coarse = phase % (2), pixel % (14)
    rows = rows * (28) + coarse * 2 + rest
    first1 = (rest + 1) % 2
    count1 = (4 - first1) // 2
    at1 = coarse + (rest + 1) // 2
    origin += at1 * (64)
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    K = count0 * count1 * 64
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in range(0, K, BLOCK_K):
        ks = (k0 + tl.arange(0, BLOCK_K)).to(INDEX)
        tap, channel = tl.cast(k0 // 64, INDEX), ks % 64
        tap, tap1 = tap // tl.maximum(count1, 1), tap % tl.maximum(count1, 1)
        tap0 = tap
        a = tl.load(arg_X + (origin + channel[None, :] * (1) - tap0 * (896) - tap1 * (64)), row_exists & tiles.inside(at0 - tap0 * 1, 14) & tiles.inside(at1 - tap1 * 1, 14), other=0.0)
        b = tl.load(arg_W + (cols * (1) + channel[:, None] * (576) + (first0 + tap0 * 2) * (192) + (first1 + tap1 * 2) * (64)))
        acc = tl.dot(a, b, acc)
    result = (acc)
    tmp0 = result.to(tl.bfloat16).to(tl.float32)
    tl.store(out_ptr0 + (cols + 64*rows), tmp0, row_exists)
""",
    )


def test_the_depthwise_data_gradient():
    assert_expected_inline(
        kernel("dgrad_strided 32x64", 0, channels=1),
        """\
def kernel(arg_X, arg_W, out_ptr0):
    BLOCK_M: tl.constexpr = 32
    BLOCK_N: tl.constexpr = 64
    BLOCK_K: tl.constexpr = 1
    INDEX: tl.constexpr = tl.int32

    BATCHES, M, N, K = 4, 3136, 64, 3
    tile = tl.program_id(0).to(INDEX)
    across, down = (N + BLOCK_N - 1) // BLOCK_N, (M + BLOCK_M - 1) // BLOCK_M
    left, phase = tile % across * BLOCK_N, tile // across % 4
    block = tile // across // 4
    batch, pixel = block // down, block % down * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    rows = pixel // (196)
    origin = rows * (12544)
    row_exists = pixel < M
    rest, coarse = phase // (2), pixel // (14) % (14)
    rows = rows * (28) + coarse * 2 + rest
    first0 = (rest + 1) % 2
    count0 = (4 - first0) // 2
    at0 = coarse + (rest + 1) // 2
    origin += at0 * (896)
    rest, coarse = phase % (2), pixel % (14)
    rows = rows * (28) + coarse * 2 + rest
    first1 = (rest + 1) % 2
    count1 = (4 - first1) // 2
    at1 = coarse + (rest + 1) // 2
    origin += at1 * (64)
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    result = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in tl.static_range(4):
        tap = tl.cast(step, INDEX)
        tap0 = tap // (2)
        tap1 = tap % (2)
        used = (tap0 < count0) & (tap1 < count1)
        value = tl.load(arg_X + (origin + (cols // 1) * (1) - tap0 * (896) - tap1 * (64)), row_exists & used & tiles.inside(at0 - tap0 * 1, 14) & tiles.inside(at1 - tap1 * 1, 14), other=0.0)
        weight = tl.load(arg_W + (cols * (9) + 0 * (0) + (first0 + tap0 * 2) * (3) + (first1 + tap1 * 2) * (1)), used, other=0.0)
        result += value.to(tl.float32) * weight.to(tl.float32)
    tmp0 = result.to(tl.bfloat16).to(tl.float32)
    tl.store(out_ptr0 + (cols + 64*rows), tmp0, row_exists)
""",
    )


def test_the_weight_gradient():
    assert_expected_inline(
        kernel("wgrad 64x64x64 split", 1, channels=64),
        """\
def kernel(arg_A, arg_B, out_ptr0, ws_ptr):
    BLOCK_M: tl.constexpr = 64
    BLOCK_N: tl.constexpr = 64
    BLOCK_K: tl.constexpr = 64
    SPLITS: tl.constexpr = 7
    SPAN: tl.constexpr = 448
    INDEX: tl.constexpr = tl.int32

    tile, k_slice = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    counter = split_k.counter(ws_ptr, tile, SPLITS, BLOCK_M * BLOCK_N)
    seen = tl.load(counter, volatile=True)
    BATCHES, M, N, K = 1, 64, 576, 3136
    batch, top, left = tiles.locate(tile.to(INDEX), M, N, BLOCK_M, BLOCK_N)
    rows = top + tl.arange(0, BLOCK_M)[:, None]
    cols = left + tl.arange(0, BLOCK_N)[None, :]
    tap, channel = cols // 64, cols % 64
    reach = (batch * 64 + channel) * (1)
    from0 = tap // (3) * 1 - 1
    reach += from0 * (1792)
    from1 = tap % (3) * 1 - 1
    reach += from1 * (64)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in range(k_slice * SPAN, tl.minimum(k_slice * SPAN + SPAN, K), BLOCK_K):
        ks = (k0 + tl.arange(0, BLOCK_K)).to(INDEX)
        a = tl.load(arg_A + ((batch * M + rows) * (1) + ks[None, :] * (64)))
        pixel = ks[:, None]
        origin = pixel // (196) * (50176)
        at0 = pixel // (14) % (14) * 2
        origin += at0 * (1792)
        at1 = pixel % (14) * 2
        origin += at1 * (64)
        b = tl.load(arg_B + (origin + reach), tiles.inside(at0 + from0, 28) & tiles.inside(at1 + from1, 28), other=0.0)
        acc = tl.dot(a, b, acc)
    if not split_k.hand_in(ws_ptr, tile, k_slice, acc, counter, seen, SPLITS):
        return
    acc = split_k.total(ws_ptr, tile, SPLITS, BLOCK_M, BLOCK_N)
    result = (acc)
    tmp0 = result.to(tl.bfloat16).to(tl.float32)
    tl.store(out_ptr0 + (cols + 576*rows), tmp0)
""",
    )


def test_the_depthwise_weight_gradient():
    assert_expected_inline(
        kernel("wgrad_depthwise .*x2$", 1, channels=1),
        """\
def kernel(arg_A, arg_B, out_ptr0, ws_ptr):
    STRIP: tl.constexpr = 7
    BAND: tl.constexpr = 2
    SPAN: tl.constexpr = 15
    OPEN: tl.constexpr = 2
    BLOCK_M: tl.constexpr = 64
    BLOCK_N: tl.constexpr = 16
    BLOCK_K: tl.constexpr = 1
    SPLITS: tl.constexpr = 56
    SLICE_GROUPS: tl.constexpr = 7
    LANES: tl.constexpr = 4
    BLOCKS: tl.constexpr = 8
    INDEX: tl.constexpr = tl.int32

    P, Q = tl.cast(14, INDEX), tl.cast(14, INDEX)
    bands, strips = (P + BAND - 1) // BAND, (Q + STRIP - 1) // STRIP
    tile, k_slice = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    GROUP_SIZE: tl.constexpr = SPLITS // SLICE_GROUPS
    slice_group, slice_groups = tl.program_id(0) // GROUP_SIZE, tl.num_programs(0) // GROUP_SIZE
    group_space = ws_ptr + slice_groups.to(tl.int64) * (BLOCK_M * BLOCK_N)
    group_counter = split_k.counter(group_space, slice_group, GROUP_SIZE, BLOCK_M * BLOCK_N)
    counter = split_k.counter(group_space, slice_groups + tile, SLICE_GROUPS, BLOCK_M * BLOCK_N)
    group_seen, seen = tl.load(group_counter, volatile=True), tl.load(counter, volatile=True)
    channels = tile.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    zero = tl.zeros((LANES, BLOCK_M), tl.float32)
    sums = (zero,) * 9
    for unit in range(k_slice.to(INDEX), BLOCKS * bands, 56):
        first = unit % bands * BAND
        stop = tl.minimum(first + BAND, P)
        end = tl.minimum(stop + OPEN - 1, 15)
        strip = unit // bands * LANES + tl.arange(0, LANES)[:, None]
        image, q0 = strip // strips, strip % strips * STRIP
        x0 = q0 * 2 - 1
        live = (image < 16)
        corner = arg_B + (image * (50176) + x0 * (64) + channels * (1))
        incoming = arg_A + ((image * P * Q + q0) * (64) + channels * (1))
        ahead = ()
        for u in tl.static_range(2):
            y = (first) * 2 - 1 + u
            wanted = live & tiles.inside(y, 28) & (first < end)
            line = corner + y * (1792)
            for s in tl.static_range(SPAN):
                ahead += (tl.load(line + s * tl.cast(64, INDEX), wanted & tiles.inside(x0 + s, 28), other=0.0),)
        coming = ()
        for q in tl.static_range(STRIP):
            wanted = live & (first < stop)
            coming += (tl.load(incoming + ((first) * Q + q) * (64), wanted, other=0.0),)

        # In each step, held[age * STRIP + q] is the gradient of output row `step - age`.
        held = (zero,) * (OPEN * STRIP)
        for step in range(first, end):
            window = ()
            for s in tl.static_range(2 * SPAN):
                window += (ahead[s].to(tl.float32),)
            newest = ()
            for q in tl.static_range(STRIP):
                newest += (coming[q].to(tl.float32),)
            held = newest + held[: (OPEN - 1) * STRIP]
            ahead = ()
            for u in tl.static_range(2):
                y = (step + 1) * 2 - 1 + u
                wanted = live & tiles.inside(y, 28) & (step + 1 < end)
                line = corner + y * (1792)
                for s in tl.static_range(SPAN):
                    ahead += (tl.load(line + s * tl.cast(64, INDEX), wanted & tiles.inside(x0 + s, 28), other=0.0),)
            coming = ()
            for q in tl.static_range(STRIP):
                wanted = live & (step + 1 < stop)
                coming += (tl.load(incoming + ((step + 1) * Q + q) * (64), wanted, other=0.0),)
            before, sums = sums, ()
            for u in tl.static_range(3):
                for s in tl.static_range(3):
                    total = before[u * 3 + s]
                    for q in tl.static_range(STRIP):
                        value = window[u % 2 * SPAN + q * 2 + s * 1]
                        total += value * held[u // 2 * STRIP + q]
                    sums += (total,)

    acc = tl.sum(tiles.side_by_side(sums + (zero,) * (BLOCK_N - 9)).reshape(LANES, BLOCK_M, BLOCK_N), 0)
    if not split_k.hand_in(group_space, slice_group, k_slice % GROUP_SIZE, acc, group_counter, group_seen, GROUP_SIZE):
        return
    acc = split_k.total(group_space, slice_group, GROUP_SIZE, BLOCK_M, BLOCK_N)
    if not split_k.hand_in(ws_ptr, tile, k_slice // GROUP_SIZE, acc, counter, seen, SLICE_GROUPS):
        return
    acc = split_k.total(ws_ptr, tile, SLICE_GROUPS, BLOCK_M, BLOCK_N)
    batch, left = 0, 0
    rows = tile.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.arange(0, BLOCK_N)[None, :]
    result = acc
    tmp0 = result.to(tl.bfloat16).to(tl.float32)
    tl.store(out_ptr0 + (cols + 9*rows), tmp0, (cols < 9))
""",
    )
