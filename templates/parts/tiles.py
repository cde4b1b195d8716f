"""Device functions on tiles. Generated kernels import this module."""

import triton
import triton.language as tl

#: Stops a kernel with a CUDA error if the predicate `bad` holds. A trap would cost warps their extra
#: registers, and an assertion would make every MMA wait for the one before.
FAULT = "{ .reg .b64 null; mov.b64 null, 0; @bad st.volatile.global.b32 [null], 0; }"


@triton.jit
def count(batches: int, m: int, n: int, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    return batches * ((m + BLOCK_M - 1) // BLOCK_M) * ((n + BLOCK_N - 1) // BLOCK_N)


@triton.jit
def locate(
    tile: tl.tensor, m: int, n: int, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BAND: tl.constexpr = 8
) -> tuple:
    """(batch, first row, first column) of a tile.

    Tiles run down bands of rows of tiles, so that those in flight together share operands in L2.
    """
    down = (m + BLOCK_M - 1) // BLOCK_M
    across = (n + BLOCK_N - 1) // BLOCK_N
    batch = tile // (down * across)
    tile = tile % (down * across)
    top = tile // (BAND * across) * BAND
    height = tl.minimum(down - top, BAND)
    tile = tile % (BAND * across)
    return batch, (top + tile % height) * BLOCK_M, tile // height * BLOCK_N


@triton.jit
def inside(position: tl.tensor, size: int) -> tl.tensor:
    return (position >= 0) & (position < size)


@triton.jit
def quotient(number: tl.tensor, divisor: int, inverse: int) -> tl.tensor:
    """`number // divisor` for a number that is not negative, where `inverse` is `(2**31 - 1) // divisor`.

    The GPU has no integer division, and the compiler's substitute is long unless it knows the divisor.
    """
    if number.dtype == tl.int64:
        return number // divisor
    else:  # Triton would compile code after a return too
        low = (number.to(tl.int64) * tl.cast(inverse, tl.int64) >> 31).to(tl.int32)  # at most 1 too small
        return low + (number - low * divisor >= divisor).to(tl.int32)


@triton.jit
def stacked(batches: int, m: int) -> tl.tensor:
    """The height of all batches, one below the other, each filled up to whole m64 tiles."""
    return batches * ((m + 63) // 64 * 64)


@triton.jit
def unstack(row: tl.tensor, batches: int, m: int) -> tuple:
    """(batch, row) of a row of the stack. Below the stack, the rows of the last batch count on."""
    batch = tl.minimum(row // stacked(1, m), batches - 1)
    return batch, row - stacked(batch, m)


@triton.jit
def halves(tile: tl.tensor) -> tuple:
    """The left and the right half. In an accumulator's layout no data moves."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def some_columns(tile: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """WIDTH is a power of two, and divides START."""
    if tile.shape[1] == WIDTH:
        return tile
    elif tile.shape[1] > 2 * START:
        return some_columns(halves(tile)[0], START, WIDTH)
    else:
        return some_columns(halves(tile)[1], START - tile.shape[1] // 2, WIDTH)


@triton.jit
def side_by_side(tensors: tl.tuple) -> tl.tensor:
    """Joins a power of two of tensors along new last dimensions of 2, which count through them in order."""
    for _ in tl.static_range(len(tensors).bit_length() - 1):
        before, tensors = tensors, ()
        for i in tl.static_range(len(before) // 2):
            tensors += (tl.join(before[i], before[i + len(before) // 2]),)
    return tensors[0]


@triton.jit
def partners(tile: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Swaps the columns whose numbers differ in one bit. That takes a shuffle at most, in any layout."""
    pairs = tile.to(tl.int32, bitcast=True).reshape(
        tile.shape[0], tile.shape[1] // DISTANCE // 2, 2, DISTANCE
    )
    return (pairs ^ tl.xor_sum(pairs, 2, keep_dims=True)).reshape(tile.shape).to(tile.dtype, bitcast=True)


@triton.jit
def head_sums(tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Gives each element the sum of the run of `WIDTH` columns that it lies in."""
    heads = tile.reshape(tile.shape[0], tile.shape[1] // WIDTH, WIDTH)
    return tl.broadcast(tl.sum(heads, 2, keep_dims=True), heads)[0].reshape(tile.shape)


@triton.jit
def squares_about(mean: tl.tensor, tile: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Each row's sum of squares about `mean`. The mean is taken off first, so its size costs no accuracy."""
    away = tile - mean
    if exists is not None:
        away = tl.where(exists, away, 0.0)
    return tl.sum(away * away, 1, keep_dims=True)


@triton.jit
def to_tf32(x: tl.tensor) -> tl.tensor:
    """Rounds to TF32, as cuBLAS does. Tensor cores would truncate, which more than doubles the error."""
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,f", [x], tl.float32, True, 1)


@triton.jit
def tma_rounds_to_tf32() -> None:
    """Makes all of this kernel's float32 descriptors round what they load. `_ptx` acts on the comment."""
    tl.inline_asm_elementwise("// TMA rounds to TF32", "=r", [], tl.int32, False, 1)


@triton.jit
def round_now(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to 16 bits, two to a register, at this very point.

    The compiler would put off each rounding until its use, and so keep the whole accumulator alive.
    """
    PAIR: tl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == tl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    )
    return tl.inline_asm_elementwise(PAIR, "=r,f,f", [x], dtype.value, is_pure=False, pack=2)


@triton.jit
def bfloat16_parts(x: tl.tensor) -> tuple:
    """Three bfloat16 tensors, largest first, that add up to the float32 `x`. Each is rounded to nearest.

    Triton's own conversions take one value at a time, and so twice the instructions.
    """
    PAIR: tl.constexpr = """{
        .reg .b32 x, y, taken;
        mov.b32 x, $3; mov.b32 y, $4;
        cvt.rn.bf16x2.f32 $0, y, x;
        shl.b32 taken, $0, 16; sub.f32 x, x, taken; and.b32 taken, $0, 0xffff0000; sub.f32 y, y, taken;
        cvt.rn.bf16x2.f32 $1, y, x;
        shl.b32 taken, $1, 16; sub.f32 x, x, taken; and.b32 taken, $1, 0xffff0000; sub.f32 y, y, taken;
        cvt.rn.bf16x2.f32 $2, y, x;
    }"""
    return tl.inline_asm_elementwise(
        PAIR, "=r,=r,=r,f,f", [x], (tl.bfloat16, tl.bfloat16, tl.bfloat16), True, 2
    )


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def row_maxima(tile: tl.tensor) -> tl.tensor:
    """A column of them. Unlike `tl.max`, it gives NaN for a row that holds one."""
    return tl.reduce(tile, 1, _larger, keep_dims=True)
