"""Runs each task in a process of its own, so that one which fails, crashes or runs late loses only itself."""

import dataclasses
import faulthandler
import json
import multiprocessing
import multiprocessing.connection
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
    """Each task's label and ending, as they come. A task may take `seconds`, apart from its waits for others.

    Tasks start in batches of `processes`, since one that starts later would disturb the timing of the rest.
    Those that run out of memory beside others are run again alone. One that is still compiling `deadline`
    seconds after its batch has started is given up, so that the rest can be timed.
    """
    labels, again = list(tasks), []
    for start in range(0, len(labels), processes):
        batch = {label: tasks[label] for label in labels[start : start + processes]}
        for label, ending in _side_by_side(batch, seconds, deadline):
            if ending.out_of_memory and len(batch) > 1:
                again.append(label)
            else:
                yield label, ending
    for label in again:
        yield from _side_by_side({label: tasks[label]}, seconds, deadline)


def _side_by_side(
    tasks: Mapping[str, Task], seconds: float, deadline: float | None
) -> Iterator[tuple[str, Ending]]:
    context, running = multiprocessing.get_context("spawn"), {}
    end = deadline and time.time() + deadline
    with tempfile.TemporaryDirectory() as folder:
        try:
            for number, (label, task) in enumerate(tasks.items()):
                file = Path(folder, f"{number}.json")
                process = context.Process(target=_work, args=(task, file, seconds, end, len(tasks)))
                process.start()
                running[process.sentinel] = label, process, file
            while running:
                # A task's children, such as compile workers, may hold its sentinel open after it has died.
                multiprocessing.connection.wait(list(running), timeout=1)
                for sentinel in [key for key, (_, process, _) in running.items() if not process.is_alive()]:
                    label, process, file = running.pop(sentinel)
                    yield label, _ending(file, process.exitcode, seconds, end)
        finally:
            for _, process, _ in running.values():
                process.kill()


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
