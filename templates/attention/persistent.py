"""FlashAttention with warp specialisation, in Gluon. Programs stay on their SM and take tile after tile.

A producer warp loads each operand by TMA, so the next tile's loads run under this one's work. Each consumer
warpgroup takes 64 of the tile's queries. They share the keys and values but do not run in step, so one's
softmax can run during another's MMAs.
"""

from torch._inductor.runtime.runtime_utils import next_power_of_2
from torch.utils._sympy.functions import Min

from inductor_ext.problem.device import Device
from inductor_ext.problem.tensor import ceil_div
from inductor_ext.templates.base import Config

from .problem import MaskForm, Plan, Shape

NAME = "attention_persistent"

_ROWS = 64  # queries of a consumer
_WIDEST = 256  # columns of the result that a consumer has registers for
_BARRIERS = 2048  # bytes of shared memory, with the room in which descriptors are built
_MOST_STAGES = 4

#: For each thread of a consumer and of a producer, by the number of consumers.
_REGISTERS = {2: (232, 40), 3: (160, 32), 4: (112, 32)}
#: By the widest head that they are for: (consumers, keys in a step), best first.
_TILES = {
    64: [(4, 64), (2, 128)],
    128: [(2, 128), (3, 64)],
    256: [(2, 64), (2, 32)],
    512: [(2, 32)],
}


def runs_on(device: Device) -> bool:
    return device.capability == (9, 0) and not device.interpreted


def plans(shape: Shape) -> list[Plan]:
    if not (runs_on(shape.device) and shape.rows_are_aligned):
        return []
    if min(map(shape.hint, (shape.queries, shape.keys))) <= _ROWS:
        return []
    # TMA fills the columns past a head's last with zeros. A wider result is cut into parts.
    depth, whole = (max(next_power_of_2(size), 16) for size in (shape.key_size, shape.value_size))
    width = min(whole, _WIDEST)
    tiles = next(tiles for widest, tiles in _TILES.items() if max(depth, whole) <= widest)
    found = (_plan(shape, consumers, keys, depth, width, whole // width) for consumers, keys in tiles)
    return list(filter(None, found))


def _plan(shape: Shape, consumers: int, keys: int, depth: int, width: int, parts: int) -> Plan | None:
    query_tile, stage = 2 * consumers * _ROWS * depth, 2 * keys * (depth + width)
    room = shape.device.shared_per_program - _BARRIERS - query_tile - 2 * stage
    if room < 0:
        return None
    # What is left goes to storing the result in whole rows, then to the next tile's queries, then to stages.
    staging = 2 * consumers * _ROWS * width
    staged = room >= staging
    room -= staging * staged
    query_stages = 2 if room >= query_tile else 1
    stages = min(2 + (room - (query_stages - 1) * query_tile) // stage, _MOST_STAGES)
    rows = consumers * _ROWS
    constants = {"BLOCK_M": _ROWS, "BLOCK_N": keys, "CONSUMERS": consumers, "PARTS": parts}
    config = Config(
        f"{NAME} {rows}x{keys}",
        "attention/persistent.py.jinja",
        constants | {"DEPTH": depth, "WIDTH": width, "STAGES": stages, "QUERY_STAGES": query_stages},
        warps=4,
        stages=1,
        programs=Min(shape.heads * ceil_div(shape.queries, rows) * parts, shape.device.sms),
        options={"registers": _REGISTERS[consumers], "staged": staged},
        gluon=True,
    )
    return Plan(config.name, (config,), MaskForm.SUMMARISED, needs_tma=True, interleaves_biases=True)
