"""Several programs share one tile's K, and the last to finish adds up their sums in a fixed order.

The workspace holds a float32 tile for each program, then a 64-bit counter for each tile. It is not cleared,
which would take a kernel of its own. A counter is valid while its upper 58 bits hold a tag: the first
program to find no tag starts the count, and the last takes the tag away. No launch leaves a tag behind,
and launches on different streams share nothing.
"""

import triton
import triton.language as tl

MOST_SPLITS = 32
_TAG = tl.constexpr(0x5D3C_9A71_E6B4_2F80)


@triton.jit
def counter(workspace: tl.tensor, tile: tl.tensor, SPLITS: tl.constexpr, AREA: tl.constexpr) -> tl.tensor:
    end = workspace + tl.num_programs(0).to(tl.int64) * AREA
    return end.to(tl.pointer_type(tl.int64)) + tile


@triton.jit
def _slot(
    workspace: tl.tensor, program: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr, cells: tl.tensor
) -> tl.tensor:
    """The addresses of a slice's tile. Gluon passes the `cells`, numbered by rows, to give them a layout."""
    if cells is None:
        cells = tl.arange(0, ROWS)[:, None] * COLS + tl.arange(0, COLS)[None, :]
    return workspace + program.to(tl.int64) * (ROWS * COLS) + cells


@triton.jit
def start_count(counter: tl.tensor, seen: tl.tensor) -> None:
    """`seen` is what the counter held at any earlier point. If it has changed, another program started it."""
    tl.atomic_cas(counter, seen, tl.where(seen >> 6 == _TAG >> 6, seen, _TAG), sem="relaxed")


@triton.jit
def arrive(counter: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """Publishes what this program has stored, and returns whether it is the last to do so."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == _TAG + SPLITS - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def hand_in(
    workspace: tl.tensor,
    tile: tl.tensor,
    share: tl.tensor,
    sums: tl.tensor,
    counter: tl.tensor,
    seen: tl.tensor,
    SPLITS: tl.constexpr,
    cells: tl.tensor = None,
) -> tl.tensor:
    """Stores a slice's sums, and returns whether this program is the last."""
    start_count(counter, seen)
    tl.store(_slot(workspace, tile * SPLITS + share, sums.shape[0], sums.shape[1], cells), sums)
    return arrive(counter, SPLITS)


@triton.jit
def total(
    workspace: tl.tensor,
    tile: tl.tensor,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    cells: tl.tensor = None,
) -> tl.tensor:
    sums = 0.0
    for share in tl.static_range(SPLITS):
        sums += tl.load(_slot(workspace, tile * SPLITS + share, ROWS, COLS, cells), cache_modifier=".cg")
    return sums


@triton.jit
def total_of_first(
    workspace: tl.tensor,
    tile: tl.tensor,
    slices: tl.tensor,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    cells: tl.tensor = None,
) -> tl.tensor:
    """As `total`, where each tile of this launch has only `slices` of at most SPLITS programs."""
    sums = 0.0
    for share in tl.static_range(SPLITS):
        slot = _slot(workspace, tile * slices + share, ROWS, COLS, cells)
        sums += tl.load(slot, share < slices, other=0.0, cache_modifier=".cg")
    return sums
