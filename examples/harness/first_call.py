"""A process of `compile_time.py`. It builds a workload, and then answers each line of input with one of JSON.

The first answer tells of the first call. Each later one is the GPU time of a call, in microseconds.
Its arguments are the kind of workload, its name, the batch size, and our settings as JSON, or null for stock.
With one more, it takes turns on the GPU with other processes that are compiling.
"""

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from . import jobs, models

_WARM_UP = 3


def build(kind: str, name: str, batch: int) -> Callable[[], object]:
    if kind == "job":
        return jobs.build(name, {})
    work = models.Run(name, batch).workload(train=kind == "training", device=jobs.DEVICE)
    call = work.call_of(torch.compile(work.fn, dynamic=False))
    return torch.no_grad()(functools.partial(call, *work.args))


def first_call(run: Callable[[], object], settings: dict[str, Any] | None) -> dict[str, Any]:
    start = time.perf_counter()
    if settings is None:
        run()
        _synchronize()
        return {"seconds": time.perf_counter() - start}
    import inductor_ext
    from inductor_ext.autotune import stopwatch
    from inductor_ext.report import OVER_BUDGET

    for name, value in settings.items():  # for good, since a job may compile again in a later call
        setattr(inductor_ext.config, name, value)
    run()
    _synchronize()
    seconds, report = time.perf_counter() - start, inductor_ext.report()
    rows = [*report, *report.rewrites]
    return {
        "seconds": seconds,
        "steps": stopwatch.SECONDS,
        "timed": sum(bool(row.times) for row in rows),
        "estimated": sum(row.reason.endswith(OVER_BUDGET) for row in rows),
    }


def gpu_time(run: Callable[[], object]) -> float:
    """The microseconds of a call during which some kernel runs."""
    from inductor_ext._compare import timing  # not before the first call, which may be stock's

    for _ in range(_WARM_UP):
        run()
    _synchronize()
    return timing.busy_seconds(run) * 1e6


def _synchronize() -> None:
    if jobs.DEVICE == "cuda":
        torch.cuda.synchronize()


def main(kind: str, name: str, batch: str, settings: str, in_turns: str = "") -> None:
    answers, chosen = sys.stdout, json.loads(settings)
    if in_turns:
        from . import turns  # not at the top, since it imports inductor_ext

        turns.join()

    def answer(value: object) -> bool:
        print(json.dumps(value), file=answers, flush=True)
        return bool(sys.stdin.readline())

    with contextlib.redirect_stdout(sys.stderr):
        torch.backends.cudnn.benchmark = True
        run = build(kind, name, int(batch))
        _synchronize()
        asked = answer("ready") and answer(first_call(run, chosen))
        while asked:
            asked = answer(gpu_time(run))


if __name__ == "__main__":
    main(*sys.argv[1:])
