"""The ping-pong kernel's barriers hand every block to its MMA, once, however K falls on the ring."""

import functools
import itertools
import re

import pytest
import torch.nn.functional as F
from helpers import offline
from helpers.convolutions import Conv, channels_last
from helpers.rehearsal import Rehearsal
from helpers.support import meta

from inductor_ext import config

M, N, PROGRAMS = 2304, 960, 4  # several bands of rows, and an N that the tiles of two parts divide


@pytest.mark.parametrize(("depth", "only"), [(64, "128x128x64|128x256"), (704, ""), (768, "128x128x64")])
@pytest.mark.slow
def test_every_product_is_taken_once(depth, only):
    with config.patch(effort="full", _only=f"pingpong (?!.*split)({only})"):
        builds = offline.build_choices(
            "sm_90", lambda a, b: F.linear(a, b).relu(), meta(M, depth), meta(N, depth)
        )
    assert builds
    for name, build in builds.items():
        _, width, step = map(int, re.findall(r"\d+", name)[:3])
        taken = [pair for i in range(PROGRAMS) for pair in Rehearsal(build["ttgir"], i, PROGRAMS).products]
        first = 1 << (width.bit_length() - 1)  # columns of the tile's first part
        lefts = [left + start for left in range(0, N, width) for start in {0, first % width}]
        blocks = itertools.product(range(0, M, 64), lefts, range(0, depth, step))
        assert sorted(taken) == sorted(((top, k), (left, k)) for top, left, k in blocks), name


def test_short_batches_share_tiles():
    with config.patch(effort="full", _only="pingpong 192x128x64"):
        a, b = meta(7, 100, 64), meta(128, 64)
        (build,) = offline.build_choices("sm_90", lambda a, b: a.bmm(b.T.expand(7, -1, -1)), a, b).values()
    taken = [a for i in range(PROGRAMS) for a, _ in Rehearsal(build["ttgir"], i, PROGRAMS).products]
    past_the_end = (6, 128, 0)
    assert sorted(taken) == [*itertools.product(range(7), (0, 64), [0]), past_the_end]


def test_boxes_read_every_tap_of_every_pixel_once():
    """With a stride of 2, rows have a phase of their own, and the phase of a column is in its channels."""
    x, w = channels_last(meta(4, 64, 16, 8)), channels_last(meta(128, 64, 3, 3))
    with config.patch(effort="full", _only="implicit_gemm_tma 64x128x64"):
        (build,) = offline.build_choices("sm_90", lambda x, w: F.conv2d(x, w, None, 2, 1), x, w).values()
    taken = [pair for i in range(PROGRAMS) for pair in Rehearsal(build["ttgir"], i, PROGRAMS).products]
    wanted = [
        (((r - 1) % 2, image, (r - 1) // 2, (s - 1) // 2, (s - 1) % 2 * 64), (3 * r + s, 0, 0))
        for image, r, s in itertools.product((0, 2), range(3), range(3))
    ]
    assert sorted(taken) == sorted(wanted)


def products(only, fn, *args):
    with config.patch(mode="force", effort="full", _only=only):
        (build,) = offline.build_choices("sm_90", fn, *map(channels_last, args)).values()
    return sorted(pair for i in range(PROGRAMS) for pair in Rehearsal(build["ttgir"], i, PROGRAMS).products)


@pytest.mark.parametrize(("only", "outputs"), [("256x32x32 2 unrolled", 24), ("512x64x32 2 cooperative", 40)])
def test_with_a_halo_each_row_meets_each_tap_once(only, outputs):
    x, w = meta(2, 64, 16, 64), meta(outputs, 64, 3, 2)
    taken = products(f"halo {only}", lambda x, w: F.conv2d(x, w, None, 1, (1, 0)), x, w)
    assert taken == sorted(
        ((image, y + r - 1, s, k), (2 * r + s, 0, k))
        for image, y, r, s, k in itertools.product(range(2), range(16), range(3), (0, 1), (0, 32))
    )


def test_each_phase_of_a_transposed_convolution_reads_its_own_taps():
    def fn(x, w):
        return F.conv_transpose2d(x, w, None, 2, 1)

    taken = products("strided_tma 128x128x64 2 unrolled", fn, meta(1, 64, 6, 64), meta(64, 256, 4, 4))
    # Input `i` adds to output `2 * i - 1 + tap`. A box of outputs starts at column 0 or 1.
    assert taken == sorted(
        ((0, (y + 1 - r) // 2, (x + 1 - s) // 2, 0), (4 * r + s, 0, left))
        for y, x, r, s, left in itertools.product(range(12), (0, 1), range(4), range(4), (0, 128))
        if (y + 1 - r) % 2 == (x + 1 - s) % 2 == 0
    )


@pytest.mark.parametrize(("rows", "whole"), [(200, 0), (133 * 128, 132)])
@pytest.mark.slow
def test_a_split_last_wave_takes_every_product_once(rows, whole):
    depth, programs = 8200, 132
    with config.patch(mode="force", effort="full", _only="pingpong .* split"):
        (build,) = offline.build_choices("sm_90", F.linear, meta(rows, depth), meta(128, depth)).values()
    shares = [Rehearsal(build["ttgir"], i, programs).products for i in range(programs)]
    steps = range(0, depth, 64)
    blocks = itertools.product(range(0, rows + -rows % 128, 64), steps)
    assert sorted(itertools.chain(*shares)) == sorted(((top, k), (0, k)) for top, k in blocks)
    in_the_last_wave = max(map(len, shares)) // 2 - len(steps) * (whole // programs)
    assert 0 < in_the_last_wave < len(steps) / 2


def products_of_each_tile(conv, tiles):
    """Of a weight gradient with one row of tiles. The incoming gradient's corner comes first."""
    x, w = conv.operands(meta)
    grad = channels_last(meta(*conv(x, w).shape, dtype=conv.dtype))
    with config.patch(mode="force", effort="full", _only="wgrad_tma 128x128x64 2 cooperative"):
        (build,) = offline.build_choices("sm_90", functools.partial(conv.gradient, 1), grad, x, w).values()
    return [sorted(Rehearsal(build["ttgir"], i, tiles).products) for i in range(tiles)]


def test_a_tile_of_a_weight_gradient_pairs_each_output_with_what_its_tap_read():
    """The outputs are 6x12, so a box is 8 images by 2 by 4, and reaches past the last image only."""
    taken = products_of_each_tile(Conv((11, 256, 6, 13), (128, 256, 3, 2), padding=(1, 0)), 12)
    boxes = list(itertools.product((0, 8), (0, 2, 4), (0, 4, 8), (0, 64)))
    assert taken == [
        [((image, y, x, top), (image, y + r - 1, x + s, channel)) for image, y, x, top in boxes]
        for r, s, channel in itertools.product(range(3), range(2), (0, 128))
    ]


def test_a_strided_weight_gradient_reads_the_phase_of_each_tap():
    """Rows have a phase of their own, and the phase of a column is in its channels."""
    taken = products_of_each_tile(Conv((2, 128, 16, 16), (128, 128, 3, 3), 2, 1), 9)
    assert taken == [
        [
            ((image, 0, 0, top), (image, (r - 1) % 2, (r - 1) // 2, (s - 1) // 2, (s - 1) % 2 * 128))
            for image, top in itertools.product(range(2), (0, 64))
        ]
        for r, s in itertools.product(range(3), range(3))
    ]
