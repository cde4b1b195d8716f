"""Runs each task in a process of its own, so that one which fails, crashes or runs late loses only itself."""

import collections
import dataclasses
import faulthandler
import json
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config as inductor_config

from . import turns

CORES = len(os.sched_getaffinity(0))
_POLL_SECONDS = 0.02

#: Gives something that JSON can hold. It must be picklable.
Task = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Ending:
    result: Any = None
    failure: str | None = None
    out_of_memory: bool = False


def run(
    tasks: Mapping[str, Task], processes: int, seconds: float, deadline: float | None = None
) -> Iterator[tuple[str, Ending]]:
    """Each task's label and ending, as they come. A task may take `seconds`, besides its waits for the GPU.

    Up to `processes` run at once, and the next starts as soon as one ends. Those that run out of memory
    beside others are run again alone. One that is still compiling `deadline` seconds after its start is
    given up.
    """
    again, processes = {}, min(processes, len(tasks))
    for label, ending in _side_by_side(tasks, processes, seconds, deadline):
        if ending.out_of_memory and processes > 1:
            again[label] = tasks[label]
        else:
            yield label, ending
    yield from _side_by_side(again, 1, seconds, deadline)


def _side_by_side(
    tasks: Mapping[str, Task], processes: int, seconds: float, deadline: float | None
) -> Iterator[tuple[str, Ending]]:
    context, waiting = multiprocessing.get_context("spawn"), collections.deque(enumerate(tasks))
    running: dict[Any, tuple[str, Path, float | None]] = {}
    with tempfile.TemporaryDirectory() as folder, turns.running_tasks() as pause_on_request:
        try:
            while waiting or running:
                if waiting and len(running) < processes:
                    number, label = waiting.popleft()
                    file, end = Path(folder, f"{number}.json"), deadline and time.time() + deadline
                    process = context.Process(
                        target=_work, args=(tasks[label], file, seconds, end, processes)
                    )
                    process.start()
                    running[process] = label, file, end
                time.sleep(_POLL_SECONDS)
                pause_on_request([process.pid for process in running])
                for process in [process for process in running if not process.is_alive()]:
                    label, file, end = running.pop(process)
                    yield label, _ending(file, process.exitcode, seconds, end)
        finally:
            turns.signal_tasks([process.pid for process in running], signal.SIGKILL)


def _ending(file: Path, status: int | None, seconds: float, end: float | None) -> Ending:
    if file.exists():
        return Ending(**json.loads(file.read_text()))
    if status == -signal.SIGALRM:
        return Ending(failure=f"it took longer than {seconds:g} s")
    # `faulthandler` can crash as it prints the stack of a thread that is running.
    if status in (1, -signal.SIGSEGV) and end and time.time() >= end:
        return Ending(failure="it was still compiling at the deadline")
    return Ending(failure=f"its process ended with status {status}")


def _work(task: Task, file: Path, seconds: float, end: float | None, processes: int) -> None:
    os.setpgid(0, 0)  # so that one signal pauses its compile workers too
    faulthandler.register(signal.SIGALRM, chain=True)  # shows where it was, then lets the signal end it
    signal.setitimer(signal.ITIMER_REAL, seconds)
    turns.join(end)
    if processes > 1:  # a compile often waits for one kernel, so together they get twice the cores
        inductor_config.compile_threads = max(2, 2 * CORES // processes)
    try:
        ending = Ending(result=task())
    except Exception as error:
        traceback.print_exc()
        causes = "".join(traceback.format_exception(error))  # a compiler wraps the error in its own
        ending = Ending(
            failure=f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}",
            out_of_memory=torch.OutOfMemoryError.__name__ in causes,
        )
    file.with_suffix(".part").write_text(json.dumps(dataclasses.asdict(ending)))
    file.with_suffix(".part").rename(file)
