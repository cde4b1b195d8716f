"""Times the sides against each other."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import limits, timing
from .result import Kernel
from .side import Side

_WARM_UP = 2  # calls
_WALL_ROUNDS, _GPU_ROUNDS = 9, 3  # a profile is slow to read, and its times vary little
_TURN = 0.02  # seconds of calls in a row that a turn aims for
_MOST_CALLS = 32  # in a turn


def measure(sides: Mapping[str, Side], changes_state: bool) -> dict[str, dict[str, Any]]:
    """The fields of `Figures` that take a GPU, for each side."""
    once = min(_wall_seconds(side, 1) for side in sides.values() for _ in range(_WARM_UP))
    # A call that changes the state is timed alone, since the next must start from the same state.
    count = 1 if changes_state else max(1, min(_MOST_CALLS, round(_TURN / once)))

    def in_turns(turn: Callable[[Side, int], float], rounds: int) -> dict[str, float]:
        return timing.medians(
            {name: functools.partial(turn, it, count) for name, it in sides.items()}, rounds
        )

    wall, gpu = in_turns(_wall_seconds, _WALL_ROUNDS), in_turns(_gpu_seconds, _GPU_ROUNDS)
    return {
        name: {
            "gpu_us": gpu[name] * 1e6 or None,
            "wall_us": wall[name] * 1e6,
            "peak_bytes": _peak_bytes(side),
        }
        for name, side in sides.items()
    }


def _repeat(call: Callable[[], object], count: int) -> None:
    for _ in range(count):
        call()


def _wall_seconds(side: Side, count: int) -> float:
    with side.ready() as call:
        return timing.elapsed_seconds(call, [()] * count) / count


def _gpu_seconds(side: Side, count: int) -> float:
    with side.ready() as call:
        torch.cuda.synchronize()
        return timing.busy_seconds(functools.partial(_repeat, call, count)) / count


def _peak_bytes(side: Side) -> int:
    with side.ready() as call:
        return timing.peak_bytes(call, ())


def kernels(side: Side) -> tuple[Kernel, ...]:
    by_name = collections.defaultdict(list)
    with side.ready() as call:
        torch.cuda.synchronize()
        for it in limits.calls(call, ()):
            by_name[it.name].append(it)
    return tuple(
        Kernel(name, len(calls), sum(it.us for it in calls), sum(it.limit_us for it in calls))
        for name, calls in by_name.items()
    )
