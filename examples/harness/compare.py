"""Compiles one workload or job on every side, checks the results, and times the sides against each other."""

import argparse
import contextlib
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import pgo

import inductor_ext
from inductor_ext._compare import limits, timing
from inductor_ext._compare.contents import tensors
from inductor_ext.autotune import stopwatch
from inductor_ext.autotune.benchmark.verify import FLOAT32_NOISE

from . import breakdown, jobs, measure, turns
from .measure import Figures
from .workload import Workload

_WARM_UP = 3  # calls of a job, after which its CUDA graphs are recorded
_MOST_JOB_ROUNDS = 5  # a job is long, and so is its profile


def _sides(options: argparse.Namespace, can_freeze: bool) -> list[str]:
    left_out = {"max-autotune": options.no_max_autotune, "freezing": options.no_freezing or not can_freeze}
    return [side for side in measure.SIDES if not left_out.get(side)]


def _progress(name: str, step: str) -> None:
    print(f"{time.strftime('%X')} {name}: {step}", file=sys.stderr, flush=True)


def _start_up(caches: Path) -> None:
    """The first compile of a process starts Inductor's workers. No side should pay for that."""
    # This loads cuDNN and cuBLAS, which would otherwise take seconds of a turn on the GPU.
    x = torch.zeros(8, 8, 8, 8, device=jobs.DEVICE)
    torch.conv2d(x, x @ x)
    torch.backends.cudnn.benchmark = True
    with measure.compiling("start-up", caches):
        torch.compile(lambda x: x + 1)(torch.zeros(8, device=jobs.DEVICE))


def _in_turn_if_eager(side: str) -> contextlib.AbstractContextManager[None]:
    """Eager runs first, and so is the side for which cuDNN times its kernels."""
    return turns.gpu() if side == "eager" else contextlib.nullcontext()


def _can_run(work: Workload, rival: str) -> bool:
    with turns.gpu():
        return work.can_run(work.call_of(work.rivals[rival]), *work.args)


@torch.no_grad()
def workload(make: Callable[[], Workload], caches: Path, options: argparse.Namespace) -> dict[str, Any]:
    """GPU time is that of a CUDA graph's replay, and errors are against a wider dtype."""
    functions, figures = {}, {}
    with turns.compiling():
        _start_up(caches)
        work = make()
        work.set_precision()
        is_model = isinstance(work.fn, torch.nn.Module)
        with turns.gpu():
            exact = measure.exact_result(work)
            torch.cuda.empty_cache()
        *stocks, ours = _sides(options, can_freeze=is_model and work.autocast is None)
        for side in (*stocks, *work.rivals, ours):
            if side in work.rivals and not _can_run(work, side):
                continue
            _progress(work.name, side)
            with _in_turn_if_eager(side):
                functions[side], figures[side] = measure.prepare(work, side, caches, exact)
            torch.cuda.empty_cache()  # the other processes need it while the next side compiles
        del exact
        torch.cuda.empty_cache()
    with turns.alone():
        _progress(work.name, "timing")
        times = measure.time_in_turns(work, functions, options.rounds)
        moved = [*work.args, *tensors(functions["eager"](*work.args))]
        kinds = breakdown.by_kind(limits.calls(functions["ours"], work.args)) if options.profile else {}
        kernels = _kernels(
            {side: functools.partial(fn, *work.args) for side, fn in functions.items()}, options
        )
        torch.cuda.empty_cache()
    size = {"flops": work.flops, "bytes": 0 if is_model else sum(tensor.nbytes for tensor in moved)}
    profile = {"kinds": kinds, "kernels": kernels}
    result = _result(work.name, figures, times, allowed_error=2 * figures["eager"].error)
    return result | size | profile | {"cannot_run": [name for name in work.rivals if name not in figures]}


def job(name: str, caches: Path, options: argparse.Namespace) -> dict[str, Any]:
    """GPU time is that during which some kernel runs, and errors are against eager, which is not timed."""
    runs, figures = {}, {}
    # The sides share the library's functions, and each compiles them.
    with turns.compiling(), torch._dynamo.config.patch(recompile_limit=64):
        _start_up(caches)
        eager = _eagers_result(name)
        for side in _sides(options, can_freeze=name not in jobs.NOT_FREEZABLE)[1:]:
            _progress(name, side)
            pgo.reset_code_state()  # or the sizes that one side has seen would be dynamic for the next
            runs[side] = jobs.build(name, measure.options(side))
            with measure.compiling(side, caches):
                result, seconds = _first_calls(runs[side])
            figures[side] = Figures(measure.error(result, eager), seconds, timing.peak_bytes(runs[side], ()))
        torch.cuda.empty_cache()
    with turns.alone(), torch.compiler.set_stance("fail_on_recompile"):
        _progress(name, "timing")
        times = measure.time_jobs_in_turns(runs, min(options.rounds, _MOST_JOB_ROUNDS))
        kernels = _kernels(runs, options)
    # Stock may give eager's very bits, so one rounding is allowed besides.
    allowed = 2 * figures["default"].error + max(torch.finfo(eager.dtype).eps, FLOAT32_NOISE)
    return _result(name, figures, times, allowed) | {"flops": 0, "bytes": 0, "kinds": {}, "kernels": kernels}


def _eagers_result(name: str) -> torch.Tensor:
    _progress(name, "eager")
    run = jobs.build(name, None)
    with turns.gpu():  # cuDNN times its kernels in this first run
        return run().clone()


def _kernels(runs: Mapping[str, Callable[[], object]], options: argparse.Namespace) -> dict[str, Any]:
    return {side: timing.time_by_kernel(runs[side]) for side in ("default", "ours") if options.profile}


def _first_calls(run: jobs.Run) -> tuple[torch.Tensor, float]:
    """The result once the job is warm, and the seconds of its first call."""
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    for _ in range(_WARM_UP):
        result = run()
    return result.clone(), seconds


def _result(
    name: str, figures: Mapping[str, Figures], times: Mapping[str, tuple[float, float]], allowed_error: float
) -> dict[str, Any]:
    for side, (gpu_us, wall_us) in times.items():
        figures[side].gpu_us, figures[side].wall_us = gpu_us, wall_us
    ours, stock = figures["ours"], [its for side, its in figures.items() if side not in ("eager", "ours")]
    report = inductor_ext.report()
    return {
        "name": name,
        "sides": {side: dataclasses.asdict(its) for side, its in figures.items()},
        "speedup": min(side.gpu_us for side in stock) / ours.gpu_us,
        "wall_speedup": min(side.wall_us for side in stock) / ours.wall_us,
        "speedup_over_default": figures["default"].gpu_us / ours.gpu_us,
        "accurate": ours.error <= allowed_error,
        "tuning_seconds": dict(stopwatch.SECONDS),
        "claimed_saving_us": report.saved_us,
        "decisions": list(map(dataclasses.asdict, report)),
        "rewrites": list(map(dataclasses.asdict, report.rewrites)),
    }
