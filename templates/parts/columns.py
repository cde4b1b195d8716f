"""Sums down the columns of a program's tiles. Generated kernels import this module.

A state is a tuple of (1, KEPT, columns) tensors: one total, or a mean, the squares about it and a count.
KEPT is the number of rows that a program's threads cover side by side, so that until the end each thread adds
up only its own values. Moments are merged by Chan's formula, so a large mean costs no accuracy.
"""

import triton
import triton.language as tl


@triton.jit
def _folded(tile: tl.tensor, KEPT: tl.constexpr) -> tl.tensor:
    return tile.reshape(tile.shape[0] // KEPT, KEPT, tile.shape[1])


@triton.jit
def start(zeros: tl.tensor, KEPT: tl.constexpr, LENGTH: tl.constexpr) -> tl.tuple:
    """Returns the empty state of a sum down the columns. `zeros` is a tile."""
    return (tl.sum(_folded(zeros, KEPT), 0, keep_dims=True),) * LENGTH


@triton.jit
def _counted(value: tl.tensor, tile: tl.tensor, exists: tl.tensor, KEPT: tl.constexpr) -> tl.tensor:
    """`value` in the shape of `tile`, and 0 in the rows that do not exist."""
    value = tl.broadcast(tl.cast(value, tl.float32), tile)[0]
    if exists is not None:
        value = tl.where(exists, value, 0.0)
    return _folded(value, KEPT)


@triton.jit
def add(state: tl.tuple, tile: tl.tensor, exists: tl.tensor, value: tl.tensor) -> tl.tuple:
    return (state[0] + tl.sum(_counted(value, tile, exists, state[0].shape[1]), 0, keep_dims=True),)


@triton.jit
def _inverse(count: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [count], tl.float32, True, 1)


@triton.jit
def _pooled(
    means: tl.tensor, squares: tl.tensor, counts: tl.tensor, AXIS: tl.constexpr, SHORT: tl.constexpr
) -> tl.tuple:
    """Merges means and squares along AXIS. SHORT says equal means add up exactly, as 16-bit values do."""
    if means.shape[AXIS] == 1:
        return means, squares, counts
    else:  # Triton would compile code after a return too
        count = tl.sum(counts, AXIS, keep_dims=True)
        inverse = _inverse(tl.maximum(count, 1.0))
        total = tl.sum(means * counts, AXIS, keep_dims=True)
        mean = total * inverse
        # That can be an ulp off, which would give a constant column a spread.
        if SHORT:
            mean += tl.fma(-mean, count, total) * inverse
        else:
            mean += tl.sum((means - mean) * counts, AXIS, keep_dims=True) * inverse
        away = means - mean
        return mean, tl.sum(squares + away * counts * away, AXIS, keep_dims=True), count


@triton.jit
def add_moments(
    state: tl.tuple,
    tile: tl.tensor,
    exists: tl.tensor,
    value: tl.tensor,
    squares: tl.tensor,
    weight: tl.tensor,
    SHORT: tl.constexpr,
) -> tl.tuple:
    KEPT: tl.constexpr = state[0].shape[1]
    mean, squares, weight = _pooled(
        _counted(value, tile, exists, KEPT),
        _counted(squares, tile, exists, KEPT),
        _counted(weight, tile, exists, KEPT),
        0,
        SHORT,
    )
    count, away = state[2] + weight, mean - state[0]
    step = away * tl.where(state[2] > 0, weight * _inverse(count), 1.0)
    return state[0] + step, state[1] + squares + away * (step * state[2]), count


@triton.jit
def totals(state: tl.tuple) -> tl.tuple:
    """Reduces the state to one row for each of its tensors."""
    if len(state) == 1:
        pooled = (tl.sum(state[0], 1, keep_dims=True),)
    else:
        pooled = _pooled(state[0], state[1], state[2], 1, False)
    rows = ()
    for i in tl.static_range(len(state)):
        rows += (pooled[i].reshape(1, state[0].shape[2]),)  # type: ignore[assignment]
    return rows
