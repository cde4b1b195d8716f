"""Lays tiles over groups of rows whose sizes are data.

Each group is filled up to whole tiles, and the groups are stacked. The rows after the last group come last.
Their product is unspecified, but an epilogue that masks them must still run.
"""

import triton
import triton.language as tl

from .tiles import FAULT

_FAULT_IF = tl.constexpr(f"{{ .reg .pred bad; setp.ne.b32 bad, $1, 0; {FAULT} }}")


@triton.jit
def stack(offsets: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, m: int, BLOCK_M: tl.constexpr) -> tuple:
    """Returns the height of all groups, each filled up to whole tiles, and the table that `locate` needs.

    `group` counts up to a power of two.
    """
    ends = tl.load(offsets + tl.minimum(group, GROUPS - 1))
    starts = tl.load(offsets + tl.minimum(group, GROUPS) - 1, group > 0, 0)
    bad = ((starts > ends) | (ends > m)).to(tl.int32)
    tl.inline_asm_elementwise(_FAULT_IF, "=r,r", [bad], tl.int32, False, 1)
    # Until the error stops the kernel, it must stay inside the tensors.
    starts = tl.minimum(tl.maximum(starts, 0), m)
    ends = tl.minimum(tl.maximum(ends, starts), m)
    heights = (ends - starts + BLOCK_M - 1) // BLOCK_M * BLOCK_M
    bottoms = tl.cumsum(heights, 0)
    grouped, last = tl.max(bottoms, 0), tl.max(ends, 0)
    return grouped + m - last, (bottoms, starts - bottoms + heights, ends, last - grouped)


@triton.jit
def locate(top: tl.tensor, table: tl.tuple, group: tl.tensor, GROUPS: tl.constexpr, m: int) -> tuple:
    """Takes a row of the stacked groups.

    Returns its group, its real row, and the row at which the group ends.
    """
    bottoms, shifts, ends, last_shift = table
    found = tl.sum((bottoms <= top).to(tl.int32), 0)
    shift = tl.where(found < GROUPS, tl.sum(tl.where(group == found, shifts, 0), 0), last_shift)
    end = tl.where(found < GROUPS, tl.sum(tl.where(group == found, ends, 0), 0), m)
    return tl.minimum(found, GROUPS - 1), top + shift, end


@triton.jit
def picked_rows(picks: tl.tensor, exists: tl.tensor, DIVISOR: tl.constexpr, count: int) -> tl.tensor:
    """The row of `count` that each of `picks // DIVISOR` stands for, or -1 where it has none.

    One that is out of range stops the kernel, as it does stock's.
    """
    rows = tl.where(picks < 0, picks - (DIVISOR - 1), picks) // DIVISOR
    rows = tl.where(rows < 0, rows + count, rows)
    inside = (rows >= 0) & (rows < count)
    tl.inline_asm_elementwise(_FAULT_IF, "=r,r", [(exists & ~inside).to(tl.int32)], tl.int32, False, 1)
    return tl.where(exists & inside, rows, -1)
