"""The text of the attention kernels. See `test_snapshots.py`."""

import torch
from expecttest import assert_expected_inline
from helpers.attention import sdpa
from helpers.support import kernel_text, meta


def test_masked_attention():
    x = meta(2, 8, 1000, 64)
    assert_expected_inline(
        kernel_text("attention 128x64 w8", sdpa, x, x, x, meta(2, 1, 1000, 1000, dtype=torch.bool)),
        """\
def kernel(in_ptr0, in_ptr1, in_ptr2, out_ptr0):
    BLOCK_M: tl.constexpr = 128
    BLOCK_N: tl.constexpr = 64
    PARTS: tl.constexpr = 1
    INDEX: tl.constexpr = tl.int32

    program = tl.program_id(0).to(INDEX)
    part, tile_count = program % PARTS, tl.cdiv(1000, BLOCK_M)
    head = program // PARTS // tile_count
    # Under a causal mask the last tile has the most work, so it starts first.
    own = (tile_count - 1 - program // PARTS % tile_count) * BLOCK_M
    rows = own + tl.arange(0, BLOCK_M)
    q0 = tl.load(in_ptr0 + (64000*head) + rows[:, None] * (64) + tl.arange(0, 64)[None, :], (rows[:, None] < 1000), 0.0)
    count = tl.cdiv(1000, 64)
    first, end, open_first, open_end, opened = 1 << 24, 0, 1 << 24, 0, 0
    for base in range(0, count, 32):
        blocks = (base + tl.arange(0, 32)).to(tl.int32)
        mine = tl.minimum((own + 0) // 64, 15)
        state = tl.load(in_ptr2 + (256*(head // 8)) + mine * (16) + blocks, blocks < count, 0)
        shown, is_open = (state % 8192 > 0), (state > 0) & (state < 8192)
        mine = tl.minimum((own + 64) // 64, 15)
        state = tl.load(in_ptr2 + (256*(head // 8)) + mine * (16) + blocks, blocks < count, 0)
        shown, is_open = shown | (state % 8192 > 0), is_open & (state > 0) & (state < 8192)
        first = tl.minimum(first, tl.min(tl.where(shown, blocks, 1 << 24)))
        end = tl.maximum(end, tl.max(tl.where(shown, blocks + 1, 0)))
        open_first = tl.minimum(open_first, tl.min(tl.where(is_open, blocks, 1 << 24)))
        open_end = tl.maximum(open_end, tl.max(tl.where(is_open, blocks + 1, 0)))
        opened += tl.sum(is_open.to(tl.int32))
    open_end = tl.where(opened == open_end - open_first, open_end, 0)
    first = first * 64 // 64 * 64
    end = tl.minimum(end * 64, 1000)
    open_first, open_end = open_first * 64, tl.minimum(open_end * 64, 1000)
    first = tl.minimum(first, (1000 - 1) // 64 * 64)
    end = tl.maximum(end, first + 1)
    tl.assume(first < end)
    top = tl.full((BLOCK_M,), -3.4028234663852886e+38, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    acc0 = tl.zeros((BLOCK_M, 64), tl.float32)
    for start in range(first, end, BLOCK_N):
        keys = (start + tl.arange(0, BLOCK_N)).to(INDEX)
        k0 = tl.load(in_ptr0 + (64000*head) + keys[:, None] * (64) + tl.arange(0, 64)[None, :], (keys[:, None] < 1000), 0.0)
        s = tl.dot(q0, tl.trans(k0))

        if ((start < open_first) | (start + BLOCK_N > open_end)):
            word0 = tl.load(in_ptr1 + (32000*(head // 8)) + tl.minimum(rows[:, None], 1000 - 1) * (32) + (start // 32 + 0), ((start // 32 + 0) // 8 < (32) // 8), 0)
            word1 = tl.load(in_ptr1 + (32000*(head // 8)) + tl.minimum(rows[:, None], 1000 - 1) * (32) + (start // 32 + 1), ((start // 32 + 1) // 8 < (32) // 8), 0)
            places, bits = tl.arange(0, BLOCK_N)[None, :], word0
            bits = tl.where(places < 32, bits, word1)
            s = tl.where(((bits >> (places & 7)) & (1 << (places & 24))) != 0, s, float("-inf"))
        higher = tl.maximum(top, tl.max(s, 1) * 0.18033688011112042)
        w = tl.exp2(s * 0.18033688011112042 - higher[:, None])
        fade = tl.exp2(top - higher)
        top, total = higher, total * fade + tl.sum(w, 1)
        w = w.to(tl.bfloat16)
        v0 = tl.load(in_ptr0 + (64000*head) + keys[:, None] * (64) + tl.arange(0, 64)[None, :], (keys[:, None] < 1000), 0.0)
        acc0 = tl.dot(w, v0, acc0 * fade[:, None])
    norm = 1 / tl.where(total == 0, 1.0, total)
    tl.store(out_ptr0 + (64000*head) + rows[:, None] * (64) + tl.arange(0, 64)[None, :], acc0 * norm[:, None], (rows[:, None] < 1000))
""",
    )


def test_a_window_with_a_bias():
    x = meta(512, 3, 49, 32)
    assert_expected_inline(
        kernel_text("attention_short", sdpa, x, x, x, meta(1, 3, 49, 49)),
        """\
def kernel(in_ptr0, in_ptr1, out_ptr0):
    BLOCK_M: tl.constexpr = 64
    RUN: tl.constexpr = 64
    INDEX: tl.constexpr = tl.int32

    program = tl.program_id(0).to(INDEX)
    runs = tl.cdiv(49, RUN)
    head, first = program // runs, program % runs * RUN
    keys0 = tl.arange(0, 64).to(INDEX)
    k0_0 = tl.load(in_ptr0 + (1568*head) + keys0[:, None] * (32) + tl.arange(0, 32)[None, :], (keys0[:, None] < 49), 0.0)
    v0_0 = tl.load(in_ptr0 + (1568*head) + keys0[:, None] * (32) + tl.arange(0, 32)[None, :], (keys0[:, None] < 49), 0.0)
    own = first
    rows = own + tl.arange(0, BLOCK_M)
    q0 = tl.load(in_ptr0 + (1568*head) + rows[:, None] * (32) + tl.arange(0, 32)[None, :], (rows[:, None] < 49), 0.0)
    top = tl.full((BLOCK_M,), -3.4028234663852886e+38, tl.float32)
    s0 = tl.dot(q0, tl.trans(k0_0))
    bias0 = tl.load(in_ptr1 + (2752*((head % 3))) + tl.minimum(rows[:, None], 49 - 1) * (56) + keys0[None, :], (keys0[None, :] // 8 < (56) // 8), 0.0)
    s0 *= 0.1767766952966369
    s0 += bias0.to(tl.float32)
    s0 = tl.where((keys0[None, :] < 49), s0, float("-inf"))
    top = tl.maximum(top, tl.max(s0, 1))
    total = tl.zeros((BLOCK_M,), tl.float32)
    acc0 = tl.zeros((BLOCK_M, 32), tl.float32)
    w0 = tl.exp2((s0 - top[:, None]) * 1.4426950408889634)
    total += tl.sum(w0, 1)
    acc0 = tl.dot(w0.to(tl.bfloat16), v0_0, acc0)
    norm = 1 / tl.where(total == 0, 1.0, total)
    tl.store(out_ptr0 + (1568*head) + rows[:, None] * (32) + tl.arange(0, 32)[None, :], acc0 * norm[:, None], (rows[:, None] < 49))
""",
    )


def test_decoding():
    def fn(q, cache, seen):
        return sdpa(q, cache, cache, seen, enable_gqa=True)

    args = meta(1, 32, 1, 64), meta(1, 8, 2048, 64), meta(1, 1, 1, 2048, dtype=torch.bool)
    assert_expected_inline(
        kernel_text("attention_decode", fn, *args),
        """\
def kernel(in_ptr0, in_ptr1, in_ptr2, out_ptr0):
    BLOCK_M: tl.constexpr = 16
    BLOCK_N: tl.constexpr = 128
    GROUP: tl.constexpr = 4
    SCAN: tl.constexpr = 2048
    INDEX: tl.constexpr = tl.int32

    overlap.await_earlier()
    overlap.admit_next()
    program = tl.program_id(0).to(INDEX)
    splits = 16
    split, head = program % splits, program // splits * GROUP
    # A row of the tile is one query of one head. Spare rows repeat others, and are not stored.
    slots = tl.arange(0, BLOCK_M)
    exists = slots < 4
    heads, rows = head + slots // 1 % GROUP, slots % 1
    q0 = tl.load(in_ptr0 + (64*heads[:, None]) + rows[:, None] * (0) + tl.arange(0, 64)[None, :])
    first, end = 0, 2048
    # The programs of a head share those evenly, in steps of 16 keys.
    share = tl.cdiv(tl.cdiv(end, 16) - first, splits)
    own = (first + split * share) * 16
    own_end = tl.minimum(own + share * 16, end)
    top = tl.full((BLOCK_M,), -3.4028234663852886e+38, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    acc0 = tl.zeros((BLOCK_M, 64), tl.float32)
    done = 0
    keys = (own + done + tl.arange(0, BLOCK_N)).to(INDEX)
    k0 = tl.load(in_ptr1 + (131072*(head // 4)) + keys[:, None] * (64) + tl.arange(0, 64)[None, :], (keys[:, None] < own_end), 0.0)
    v0 = tl.load(in_ptr1 + (131072*(head // 4)) + keys[:, None] * (64) + tl.arange(0, 64)[None, :], (keys[:, None] < own_end), 0.0)

    mask = tl.load(in_ptr2 + keys[None, :], (keys[None, :] // 8 < (2048) // 8), 0)
    s = tl.dot(q0, tl.trans(k0))

    s = tl.where(mask, s, float("-inf"))

    s = tl.where(keys[None, :] < own_end, s, float("-inf"))
    higher = tl.maximum(top, tl.max(s, 1) * 0.18033688011112042)
    w = tl.exp2(s * 0.18033688011112042 - higher[:, None])
    fade = tl.exp2(top - higher)
    top, total = higher, total * fade + tl.sum(w, 1)
    w = w.to(tl.bfloat16)

    acc0 = tl.dot(w, v0, acc0 * fade[:, None])
    parts = rows * splits + split
    tl.store(out_ptr0 + (1088*heads[:, None]) + parts[:, None] * (68) + tl.arange(0, 64)[None, :], acc0, exists[:, None])
    tl.store(out_ptr0 + (1088*heads) + parts * (68) + 64, top * 0.6931471805599453, exists)
    tl.store(out_ptr0 + (1088*heads) + parts * (68) + 65, total, exists)
""",
    )
