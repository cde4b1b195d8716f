"""FlashAttention: a tile of queries walks along the keys with an online softmax, and skips hidden blocks."""

from inductor_ext.problem.tensor import ceil_div
from inductor_ext.templates.base import Config

from .problem import MaskForm, Plan, Shape, covered, fits, pieces

NAME = "attention"

_WIDEST = 256  # columns of the result that one program has registers for

#: By the widest head that they are for: (queries, keys, warps, stages), best first.
_WITH_WGMMA = {
    64: [(64, 64, 4, 3), (128, 64, 8, 3), (64, 64, 4, 2)],
    128: [(64, 64, 4, 3), (128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 2)],
    256: [(128, 64, 8, 2), (64, 32, 4, 3), (64, 64, 4, 2), (128, 32, 8, 3)],
    512: [(64, 32, 4, 3), (128, 32, 8, 2), (64, 32, 4, 2)],
}
_WITH_MMA = {
    64: [(128, 64, 4, 3), (64, 64, 4, 3), (128, 32, 4, 3), (64, 64, 4, 2)],
    128: [(128, 64, 8, 3), (64, 64, 4, 2), (128, 32, 8, 3), (64, 32, 4, 2)],
    256: [(64, 32, 4, 2), (128, 32, 8, 2), (32, 32, 4, 2)],
    512: [(32, 32, 4, 2), (32, 32, 4, 1)],
}
_IN_FLOAT32 = {64: [(64, 32, 4, 2), (64, 64, 4, 2), (128, 64, 8, 2)]}
# On other GPUs a wider head spills many registers.
_IN_FLOAT32_ON_HOPPER = _IN_FLOAT32 | {128: [(128, 32, 8, 2), (64, 32, 4, 2)]}


def plans(shape: Shape) -> list[Plan]:
    # A wider result is cut into parts, whose programs each compute the scores.
    parts = -(-shape.value_size // _WIDEST)
    key_pieces, value_pieces = pieces(shape.key_size), pieces(min(shape.value_size, _WIDEST))
    depth, width = covered(key_pieces), covered(value_pieces)
    size, table = shape.dtype.itemsize, _WITH_WGMMA if shape.has_wgmma else _WITH_MMA
    if size == 4:
        table = _IN_FLOAT32_ON_HOPPER if shape.device.capability == (9, 0) else _IN_FLOAT32
    tiles = next((tiles for widest, tiles in table.items() if max(depth, width) <= widest), [])
    if shape.hint(shape.heads * ceil_div(shape.queries, 128)) * parts < shape.device.sms:
        tiles = sorted(tiles, key=lambda tile: tile[0])  # shorter tiles give more SMs something to do
    found = []
    for rows, keys, warps, stages in tiles:
        queries = rows * depth * (8 if size == 4 else size)  # in float32 they are held as two TF32 parts
        shared = queries + stages * keys * (size * (depth + width) + rows * shape.bias_bytes)
        if fits(shape, shared, rows * (width + 1.25 * keys), warps):
            config = Config(
                f"{NAME} {rows}x{keys} w{warps} s{stages}",
                "attention/flash.py.jinja",
                {"BLOCK_M": rows, "BLOCK_N": keys, "PARTS": parts},
                warps,
                stages,
                programs=shape.heads * ceil_div(shape.queries, rows) * parts,
                options={"key_pieces": key_pieces, "value_pieces": value_pieces},
            )
            found.append(Plan(config.name, (config,), MaskForm.SUMMARISED))
    return found
