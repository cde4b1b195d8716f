"""Flash-decoding, for a few queries against many keys.

The queries of the heads that share their keys are the rows of one tile. Several programs share the keys that
the mask shows, which each finds for itself, so a cache that is mostly empty is mostly not read. Each stores
its sums with their maximum and total weight, and a second kernel merges them in a fixed order.

If there is a program for every step of keys, each just takes its own. The whole cache is then so small that
reading it costs less than waiting for the mask.
"""

import sympy
from torch._inductor import config as inductor_config
from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch.utils._sympy.functions import FloorDiv, Max, Min

from inductor_ext import _target
from inductor_ext.templates.base import Config

from .problem import MaskForm, Plan, Shape, covered, fits, pieces

NAME = "attention_decode"

#: Columns that follow a partial result: its maximum, its total weight, and padding that keeps rows aligned.
EXTRA_COLUMNS = 4

_MOST_QUERIES, _MOST_ROWS, _MOST_SPLITS = 16, 32, 64
_SCAN = 2048  # keys of the mask that are read at once
_WARPS = 4

#: (keys in a step, stages, programs for each SM), best first.
_FORMS = ((128, 3, 1), (64, 3, 4), (64, 3, 2), (32, 2, 8), (32, 2, 2))


def plans(shape: Shape) -> list[Plan]:
    if shape.needs_logsumexp or not shape.queries.is_number or shape.queries > _MOST_QUERIES:
        return []
    common = int(shape.group.as_coeff_Mul()[0])
    group = max(n for n in range(1, _MOST_ROWS // shape.queries + 1) if common % n == 0)
    rows = max(next_power_of_2(int(group * shape.queries)), 16)
    key_pieces, value_pieces = pieces(shape.key_size), pieces(shape.value_size)
    depth, width = covered(key_pieces), covered(value_pieces)
    # With its own dependent launches, stock counts on no more than two kernels running at once.
    pdl = shape.device.capability >= (9, 0) and not shape.device.interpreted
    pdl = pdl and _target.enabled("pdl") and not inductor_config.triton.enable_pdl
    tiles, found = FloorDiv(shape.heads, group), {}
    for keys, stages, per_sm in _FORMS:
        # This follows dynamic sizes, since a cache grows and a batch shrinks long after the call is timed.
        wanted = FloorDiv(per_sm * shape.device.sms, tiles)
        splits = sympy.sympify(Max(1, Min(wanted, FloorDiv(shape.keys, keys), _MOST_SPLITS)))
        shared = 2 * rows * (depth + keys) + stages * keys * (2 * (depth + width) + rows * shape.bias_bytes)
        if not fits(shape, shared, rows * (width + keys), _WARPS):
            continue
        name = f"{NAME} {rows}x{keys} s{stages} " + (
            f"split {splits}" if splits.is_number else f"{per_sm} for each SM"
        )
        options = {"key_pieces": key_pieces, "value_pieces": value_pieces, "splits": splits, "pdl": pdl}
        options["one_step"] = shape.keys.is_number and splits.is_number and bool(splits * keys >= shape.keys)
        config = Config(
            name,
            "attention/decode.py.jinja",
            {"BLOCK_M": rows, "BLOCK_N": keys, "GROUP": group, "SCAN": _SCAN},
            _WARPS,
            stages,
            programs=tiles * splits,
            options=options,
            pdl=pdl,
        )
        kernels = (config,) if splits == 1 else (config, _merge(shape, splits, pdl))
        found[name] = Plan(name, kernels, MaskForm.SCANNED)
    return list(found.values())


def _merge(shape: Shape, splits: sympy.Expr, pdl: bool) -> Config:
    most = next_power_of_2(int(splits)) if splits.is_number else _MOST_SPLITS
    warps = min(max(most * next_power_of_2(shape.value_size) // 1024, 1), 8)
    return Config(
        f"{NAME} merge",
        "attention/decode_merge.py.jinja",
        {"MOST_SPLITS": most},
        warps,
        stages=1,
        programs=shape.heads * shape.queries,
        options={"splits": splits, "pdl": pdl},
        pdl=pdl,
    )
