"""The sides of a comparison, and how each one's error, memory and time are measured."""

import contextlib
import copy
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._inductor import config as inductor_config
from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir
from torch.utils._pytree import tree_map_only

import inductor_ext
from inductor_ext._compare import timing
from inductor_ext._compare.contents import tensors

from .workload import Workload, gradients

#: Inductor's options for each compiled side. Dynamo would take equal options for one backend and share
#: the code, so "default" spells out a default.
OPTIONS: dict[str, dict[str, Any] | None] = {
    "default": {"triton.cudagraphs": False},
    "freezing": {"freezing": True},
    "max-autotune": {
        "max_autotune": True,
        "coordinate_descent_tuning": True,
        "triton.enable_persistent_tma_matmul": True,
    },
    "ours": None,
}
SIDES = ("eager", *OPTIONS)

_TURN = 2e-3  # seconds of work that a turn aims for
_MOST_CALLS = 32  # in a turn


def options(side: str) -> dict[str, Any]:
    """For `torch.compile`. The folder keeps the sides apart in Dynamo, and is in no key of Inductor's."""
    return {**(OPTIONS[side] or {}), "trace.debug_dir": side}


@dataclasses.dataclass
class Figures:
    """Of one side."""

    error: float
    compile_seconds: float
    peak_bytes: int
    """What a call takes on top of its arguments and weights."""
    gpu_us: float = 0
    wall_us: float = 0


def error(got: Any, exact: Any) -> float:
    """The mean relative error. An element counts for 1 at most, so that a pole does not drown the rest."""
    errors = []
    for ours, true in zip(tensors(got), tensors(exact), strict=True):
        finite = true.isfinite()
        ours, true = ours[finite].double(), true[finite].double()
        relative = (ours - true).abs() / (true.abs() + true.abs().mean())
        errors.append(relative.where(ours != true, 0).nan_to_num(1).clamp(max=1).mean().item())
    return max(errors)


def exact_result(work: Workload) -> Any:
    """In float64; for a 16-bit model, in float32, which takes half the memory."""
    fn, wide = work.reference or work.fn, torch.float64
    if isinstance(fn, torch.nn.Module):
        wide = torch.float32 if (work.autocast or next(fn.parameters())).itemsize == 2 else wide
        fn = copy.deepcopy(fn).to(wide)
        fn = functools.partial(gradients, fn, wide) if work.autocast else fn
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return fn(
            *tree_map_only(torch.Tensor, lambda x: x.to(wide) if x.is_floating_point() else x, work.args)
        )


@contextlib.contextmanager
def cached_in(folder: Path) -> Iterator[None]:
    with (
        temporary_cache_dir(str(folder)),
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(folder / "triton")),
    ):
        yield


@contextlib.contextmanager
def compiling(side: str, caches: Path) -> Iterator[None]:
    """Each side has its own caches. With our mode off, Inductor generates what it does without the import."""
    with (
        cached_in(caches.resolve() / side),
        inductor_ext.config.patch({} if side == "ours" else {"mode": "off"}),
        inductor_config.patch(freezing=side == "freezing"),  # Dynamo reads this too, before the options apply
    ):
        yield


def prepare(work: Workload, side: str, caches: Path, exact: Any) -> tuple[Callable[..., Any], Figures]:
    """The function that runs `work` on this side, and its figures apart from the times."""
    fn = work.rivals.get(side, work.fn)
    if side != "eager":
        fn = torch.compile(fn, dynamic=False, options=OPTIONS["default" if side in work.rivals else side])
    fn = work.call_of(fn)
    with compiling(side, caches):
        start = time.perf_counter()
        result = fn(*work.args)
        torch.cuda.synchronize()
        seconds = 0 if side == "eager" else time.perf_counter() - start
    return fn, Figures(error(result, exact), seconds, timing.peak_bytes(fn, work.args))


def time_in_turns(
    work: Workload, sides: Mapping[str, Callable[..., Any]], rounds: int
) -> dict[str, tuple[float, float]]:
    """Median microseconds a call: replayed from a CUDA graph, and by the wall clock without one.

    If any side cannot be captured, such as one that copies from the host, all are timed as jobs are.
    """
    try:
        once = min(_gpu_seconds(_captured(fn, [work.args]), lambda: None) for fn in sides.values())
    except RuntimeError as error:
        if "captur" not in str(error):
            raise
        runs = {name: functools.partial(fn, *work.args) for name, fn in sides.items()}
        return time_jobs_in_turns(runs, rounds)
    count = max(1, min(_MOST_CALLS, round(_TURN / once)))
    calls = [(*work.inputs, *map(torch.clone, work.weights)) for _ in range(count)]
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    evict = torch.zeros(l2_bytes, dtype=torch.float32, device="cuda").max
    on_gpu = {
        name: functools.partial(_gpu_seconds, _captured(fn, calls), evict) for name, fn in sides.items()
    }
    by_clock = {name: functools.partial(timing.wall_seconds, fn, calls) for name, fn in sides.items()}
    gpu, wall = timing.medians(on_gpu, rounds), timing.medians(by_clock, rounds)
    return {name: (gpu[name] * 1e6 / count, wall[name] * 1e6 / count) for name in sides}


def time_jobs_in_turns(
    runs: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, tuple[float, float]]:
    """Median microseconds a job: those during which some kernel runs, and by the wall clock."""
    gpu = timing.medians(
        {name: functools.partial(timing.busy_seconds, run) for name, run in runs.items()}, rounds
    )
    wall = timing.medians(
        {name: functools.partial(timing.wall_seconds, run, [()]) for name, run in runs.items()}, rounds
    )
    return {name: (gpu[name] * 1e6, wall[name] * 1e6) for name in runs}


def _captured(fn: Callable[..., Any], calls: Sequence[Sequence[torch.Tensor]]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for args in calls:
            fn(*args)
    return graph


def _gpu_seconds(graph: torch.cuda.CUDAGraph, evict: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # brings the clock to where this side holds it, and keeps the host ahead of the GPU
    evict()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
