"""Lets several processes compile side by side, and take the one GPU in turns for whatever is timed.

A task is the process of one workload, and a runner is the command that starts tasks (`runner.py`). When a
task has compiled and is ready to be timed, every runner pauses its other tasks. There are three locks:

gpu      A task holds it while it times or verifies a kernel.
request  A task holds it to ask for the pause, after writing its process ID into the file `requester`.
machine  Each runner shares it while its tasks run. So a task that gets it knows that all have paused.

They are file locks, so a process that dies or is killed gives them up. All of a user's commands share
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
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from inductor_ext.autotune import budget, stopwatch
from inductor_ext.autotune.group_tuner import GroupTuner
from inductor_ext.autotune.region_tuner import RegionTuner

T = TypeVar("T")

_joined = False  # a process that runs alone needs no locks
_deadline: float | None = None
_held = threading.local()


def join(deadline: float | None = None) -> None:
    """From now on this process shares the GPU with the others that have joined.

    `deadline` is on the clock of `time.time`.
    """
    global _joined, _deadline
    _joined, _deadline = True, deadline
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
    return _lock("gpu")


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """A block that must end by the deadline, or the process ends."""
    if _deadline is not None:
        # It shows where the process was, and ends it. A signal would not do: Triton's LLVM swallows SIGUSR1.
        faulthandler.dump_traceback_later(max(_deadline - time.time(), 0.01), exit=True)
    try:
        yield
    finally:
        if _deadline is not None:
            faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """A block that has the machine to itself. It starts once every runner has paused its other tasks."""
    with gpu():  # first, so that no task is paused while it times a kernel
        if _joined:
            _file("requester").write_text(str(os.getpid()))
        with _lock("request"), _lock("machine"):
            yield


@contextlib.contextmanager
def running_tasks() -> Iterator[Callable[[Collection[int]], None]]:
    """A block in which a runner has tasks running. It yields a function that the runner must poll.

    That takes the process IDs of the tasks. If a process has asked to be `alone`, it pauses all but that one,
    and returns once they may go on.
    """
    with open(_file("machine"), "w") as machine, open(_file("request"), "w") as request:

        def pause_on_request(tasks: Collection[int]) -> None:
            try:
                fcntl.flock(request, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                others = set(tasks) - {int(_file("requester").read_text() or 0)}
                signal_tasks(others, signal.SIGSTOP)
                fcntl.flock(machine, fcntl.LOCK_UN)
                fcntl.flock(request, fcntl.LOCK_SH)
                fcntl.flock(machine, fcntl.LOCK_SH)
                signal_tasks(others, signal.SIGCONT)
            fcntl.flock(request, fcntl.LOCK_UN)

        fcntl.flock(machine, fcntl.LOCK_SH)
        yield pause_on_request


def signal_tasks(tasks: Collection[int], which: signal.Signals) -> None:
    """Signals each task and its compile workers. Once it has started, a task leads a process group."""
    for task in tasks:
        for kill in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError):
                kill(task, which)


def _file(name: str) -> Path:
    folder = Path(tempfile.gettempdir(), f"inductor_ext_turns_{os.getuid()}")
    folder.mkdir(exist_ok=True)
    return folder / name


@contextlib.contextmanager
def _lock(name: str) -> Iterator[None]:
    if not _joined or getattr(_held, name, False):
        yield
        return
    with open(_file(name), "w") as file:
        left, _ = signal.setitimer(signal.ITIMER_REAL, 0)  # a wait does not count against the time limit
        with stopwatch.step("waiting for a turn", on_budget=False):
            fcntl.flock(file, fcntl.LOCK_EX)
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
