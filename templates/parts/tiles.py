"""Device functions on tiles. Generated kernels import this module."""

import triton
import triton.language as tl


@triton.jit
def count(batches: int, m: int, n: int, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    return batches * ((m + BLOCK_M - 1) // BLOCK_M) * ((n + BLOCK_N - 1) // BLOCK_N)


@triton.jit
def locate(tile: tl.tensor, m: int, n: int, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple:
    """(batch, first row, first column) of a tile.

    Tiles run down bands of 8 rows of tiles, so that those in flight together share operands in L2.
    """
    down = (m + BLOCK_M - 1) // BLOCK_M
    across = (n + BLOCK_N - 1) // BLOCK_N
    batch = tile // (down * across)
    tile = tile % (down * across)
    top = tile // (8 * across) * 8
    height = tl.minimum(down - top, 8)
    tile = tile % (8 * across)
    return batch, (top + tile % height) * BLOCK_M, tile // height * BLOCK_N


@triton.jit
def inside(position: tl.tensor, size: int) -> tl.tensor:
    return (position >= 0) & (position < size)


@triton.jit
def stacked(batches: int, m: int) -> tl.tensor:
    """The height of all batches, one below the other, each filled up to whole slabs of 64 rows."""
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
def to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores would truncate, which more than doubles the error of cuBLAS, which rounds."""
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,f", [x], tl.float32, True, 1)


@triton.jit
def round_now(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round to 16 bits, two to a register, at this very point.

    The compiler would put off each rounding until its use, and so keep the whole accumulator alive.
    """
    PAIR: tl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == tl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    )
    return tl.inline_asm_elementwise(PAIR, "=r,f,f", [x], dtype.value, is_pure=False, pack=2)
