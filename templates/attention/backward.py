"""The gradients of attention, in a fixed order of summation.

One kernel walks along the keys for a tile of queries, and makes the gradients of those and of the bias. The
other walks along the queries for a tile of keys. Each computes the weights again, which takes seven products
where five would do, but no atomic add is needed.
"""

from torch.utils._sympy.functions import FloorDiv

from inductor_ext.problem.tensor import ceil_div
from inductor_ext.templates.base import Config

from .problem import MaskForm, Plan, Shape, covered, fits, pieces

NAME = "attention_backward"

#: (rows of a program's own tile, rows of a step, warps, stages), best first.
_TILES = [(64, 64, 4, 3), (64, 32, 4, 3), (64, 64, 4, 2), (128, 64, 8, 3), (128, 32, 8, 3), (32, 32, 4, 1)]


def plans(shape: Shape) -> list[Plan]:
    options = {"key_pieces": pieces(shape.key_size), "value_pieces": pieces(shape.value_size)}
    both = sum(map(covered, options.values()))
    found = []
    # Without wgmma the operands take registers too, and the longer steps spill.
    for own, step, warps, stages in _TILES if shape.has_wgmma else sorted(_TILES, key=lambda tile: tile[1]):
        shared = 2 * own * both + stages * step * (2 * both + own * shape.bias_bytes + 8)
        if not fits(shape, shared, own * (both + 2.25 * step), warps):
            continue
        name = f"{NAME} {own}x{step} w{warps} s{stages}"
        walks = (
            ("queries", own, step, shape.heads * ceil_div(shape.queries, own)),
            ("keys", step, own, FloorDiv(shape.heads, shape.group) * ceil_div(shape.keys, own)),
        )
        kernels = tuple(
            Config(
                f"{name} {tile}",
                f"attention/backward_{tile}.py.jinja",
                {"BLOCK_M": rows, "BLOCK_N": keys},
                warps,
                stages,
                programs,
                options=options,
            )
            for tile, rows, keys, programs in walks
        )
        found.append(Plan(name, kernels, MaskForm.SUMMARISED))
    return found
