"""Lets several processes compile side by side, and take the one GPU in turns for whatever is timed."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from torch._inductor.runtime.benchmarking import benchmarker

from inductor_ext.autotune.group_tuner import GroupTuner

T = TypeVar("T")

# In a process that runs alone there is nothing to wait for.
_gpu: Any = contextlib.nullcontext()
_compiled: Any = None


def gpu() -> Any:
    """A context manager, in which no other process times anything."""
    return _gpu


def wait_for_all_compiles() -> None:
    """A compile runs kernels outside its turns, and keeps the host busy."""
    global _compiled
    barrier, _compiled = _compiled, None
    if barrier:
        barrier.wait()


def run(tasks: Sequence[Callable[[], T]], processes: int) -> Iterator[T]:
    """Their results in order. With several processes, that many tasks run at a time."""
    if processes == 1:
        yield from (task() for task in tasks)
        return
    context = multiprocessing.get_context("spawn")
    with (
        context.Manager() as manager,
        ProcessPoolExecutor(processes, context, _share_the_gpu, (context.RLock(),)) as pool,
    ):
        for start in range(0, len(tasks), processes):
            batch = tasks[start : start + processes]
            yield from pool.map(functools.partial(_run_beside_others, manager.Barrier(len(batch))), batch)


def _run_beside_others(barrier: Any, task: Callable[[], T]) -> T:
    global _compiled
    _compiled = barrier
    try:
        return task()
    finally:
        wait_for_all_compiles()  # if it failed early, the others still wait for it


def _share_the_gpu(lock: Any) -> None:
    global _gpu
    _gpu = lock
    for owner, name in ((benchmarker, "benchmark_gpu"), (GroupTuner, "time")):
        setattr(owner, name, _in_turn(getattr(owner, name)))


def _in_turn(timer: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(timer)
    def locked(*args: Any, **kwargs: Any) -> T:
        with gpu():
            return timer(*args, **kwargs)

    return locked
