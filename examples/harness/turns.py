"""Lets several processes compile side by side, and take the one GPU in turns for whatever is timed.

The locks are file locks, so a process that dies or is killed gives them up. All of a user's commands share
them, so two checkouts can be compared in one run.
"""

import contextlib
import faulthandler
import fcntl
import functools
import math
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from inductor_ext.autotune import budget, stopwatch
from inductor_ext.autotune.group_tuner import GroupTuner
from inductor_ext.autotune.region_tuner import RegionTuner

T = TypeVar("T")

_folder: Path | None = None  # of the locks. A process that runs alone needs none.
_deadline: float | None = None
_held = threading.local()


def join(deadline: float | None = None) -> None:
    """From now on this process shares the GPU with the others that have joined.

    `deadline` is on the clock of `time.time`.
    """
    global _folder, _deadline
    _deadline = deadline
    _folder = Path(tempfile.gettempdir(), f"inductor_ext_turns_{os.getuid()}")
    _folder.mkdir(exist_ok=True)
    # On a busy host, the default budget would run out before what a compile that is alone gets timed.
    budget.DEADLINE = math.inf
    benchmarker.benchmark_gpu = _in_turn(benchmarker.benchmark_gpu)
    # One turn for all configs of a kernel. Each turn may have to wait for a long one of another process.
    CachingAutotuner.benchmark_all_configs = _in_turn(CachingAutotuner.benchmark_all_configs)
    for tuner in (GroupTuner, RegionTuner):
        for step in ("time", "verify"):
            setattr(tuner, step, _in_turn(getattr(tuner, step)))


def gpu() -> contextlib.AbstractContextManager[None]:
    """A block in which no other process times or verifies a kernel."""
    return _lock("gpu", fcntl.LOCK_EX)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """A block that keeps the host busy, and may run kernels outside its turns. It has a deadline."""
    if _deadline is not None:
        # It shows where the process was, and ends it. A signal would not do: Triton's LLVM swallows SIGUSR1.
        faulthandler.dump_traceback_later(max(_deadline - time.time(), 0.01), exit=True)
    try:
        with _lock("machine", fcntl.LOCK_SH):
            yield
    finally:
        if _deadline is not None:
            faulthandler.cancel_dump_traceback_later()


def alone() -> contextlib.AbstractContextManager[None]:
    """A block that starts once no process is `compiling`, and has the machine to itself."""
    return _lock("machine", fcntl.LOCK_EX)


@contextlib.contextmanager
def _lock(name: str, kind: int) -> Iterator[None]:
    if _folder is None or getattr(_held, name, False):
        yield
        return
    with open(_folder / f"{name}.lock", "w") as file:
        left, _ = signal.setitimer(signal.ITIMER_REAL, 0)  # a wait does not count against the time limit
        with stopwatch.step("waiting for a turn", on_budget=False):
            fcntl.flock(file, kind)
        signal.setitimer(signal.ITIMER_REAL, left)
        setattr(_held, name, True)
        try:
            yield
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
        finally:
            setattr(_held, name, False)


def _in_turn(step: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(step)
    def locked(*args: Any, **kwargs: Any) -> T:
        with gpu():
            return step(*args, **kwargs)

    return locked
