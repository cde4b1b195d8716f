"""The time and the memory that a call takes on the GPU. The benchmarks in `examples/` use these too."""

import collections
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def peak_bytes(fn: Callable[..., Any], args: Sequence[Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fn(*args)
    return torch.cuda.max_memory_allocated() - before


def busy_seconds(run: Callable[[], object]) -> float:
    return sum(kernel["us"] for kernel in time_by_kernel(run).values()) / 1e6


def time_by_kernel(run: Callable[[], object]) -> dict[str, dict[str, float]]:
    """Each kernel's calls and microseconds, the longest first. Time that two share counts for the earlier."""
    totals: dict[str, dict[str, float]] = collections.defaultdict(lambda: {"calls": 0, "us": 0})
    reached = -math.inf
    for name, start, end in kernels(run):
        totals[name]["calls"] += 1
        totals[name]["us"] += max(0, end - max(start, reached))
        reached = max(reached, end)
    return dict(sorted(totals.items(), key=lambda item: -item[1]["us"]))


def kernels(run: Callable[[], object]) -> list[tuple[str, float, float]]:
    """The name, start and end of all that `run` does on the GPU, in order and in microseconds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    results = profile.profiler.kineto_results  # `profile.events()` takes many seconds on a long job
    zero = results.trace_start_ns()
    kernels = [
        (event.name(), (event.start_ns() - zero) / 1000, (event.end_ns() - zero) / 1000)
        for event in results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
    ]
    return sorted(kernels, key=lambda kernel: kernel[1])


def medians(turns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The sides take turns in random order, so that the drift of the GPU's clock hits all alike."""
    seen: dict[str, list[float]] = {name: [] for name in turns}
    order = random.Random()
    for _ in range(rounds):
        for name in order.sample(list(turns), len(turns)):
            seen[name].append(turns[name]())
    return {name: statistics.median(values) for name, values in seen.items()}


def with_stack_room(timer: Function) -> Function:
    """Gives `timer` so large a frame that all it calls has its frames in the same chunk of Python's stack.

    Python 3.11 and 3.12 map and unmap a chunk for each call that crosses the end of one
    (python/cpython#142183). If a compiled graph's frame happens to lie just before an end, each of its
    launches takes about twice as long. That would slow down one side of a comparison by chance.
    """
    # A chunk's size is a power of two, so this frame gets a new one and leaves half of it free.
    timer.__code__ = timer.__code__.replace(co_stacksize=2**16)
    return timer


@with_stack_room
def elapsed_seconds(fn: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> float:
    """The wall time of these calls, from an idle GPU until it has finished their work."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for args in calls:
        fn(*args)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def wall_seconds(fn: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> float:
    elapsed_seconds(fn, calls[:1])  # a warm-up
    return elapsed_seconds(fn, [*calls, *calls]) / 2
