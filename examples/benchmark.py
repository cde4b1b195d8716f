"""What the speedup scripts share: their options, their progress, their table and their JSON."""

import argparse
import contextlib
import dataclasses
import functools
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import breakdown
import measure
import torch
import triton
import turns
from workload import Workload

import inductor_ext
from inductor_ext.report import Decision, Report


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument(
        "--no-max-autotune", action="store_true", help="leave out the side that compiles slowest"
    )
    options.add_argument("--rounds", type=positive, default=25, help="timed turns for each side (default 25)")
    options.add_argument(
        "--cache", type=Path, metavar="DIR", help="keep the caches here (default: compile cold)"
    )
    options.add_argument(
        "--processes",
        type=positive,
        default=1,
        help="compile so many at once, which lengthens each (default 1)",
    )
    options.add_argument("--report", action="store_true", help="print what was chosen")
    options.add_argument("--profile", action="store_true", help="split our time by kind of kernel")
    options.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("No CUDA GPU was found, and speed can be measured only on one.")


def run(workloads: Sequence[Callable[[], Workload]], options: argparse.Namespace) -> None:
    """Exits with an error if a result of ours is less accurate than the numeric contract allows."""
    versions = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}
    settings = {"mode": inductor_ext.config.mode, "effort": inductor_ext.config.effort}
    print(", ".join(f"{name} {value}" for name, value in {**versions, **settings}.items()))
    results: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cold:
        tasks = [
            functools.partial(compare, make, Path(cold), options, f"[{number}/{len(workloads)}]")
            for number, make in enumerate(workloads, 1)
        ]
        for result in turns.run(tasks, options.processes):
            results.append(result)
            print(f"\n{table(result)}", flush=True)
            if options.json:
                options.json.write_text(json.dumps({**versions, **settings, "results": results}, indent=1))
    if len(results) > 1:
        print(f"\n{summary(results)}")
    if options.report:
        print(f"\n{Report(Decision(**fields) for result in results for fields in result['decisions'])}")
    if wrong := [result["name"] for result in results if not result["accurate"]]:
        sys.exit(f"Our error is more than twice eager's on: {', '.join(wrong)}")


@functools.cache
def _start_up(cold: Path) -> None:
    """The first compile of a process starts Inductor's workers. No side should pay for that."""
    torch.backends.cudnn.benchmark = True
    with measure.compiling("start-up", cold):
        torch.compile(lambda x: x + 1)(torch.zeros(8, device="cuda"))


@torch.no_grad()
def compare(
    make: Callable[[], Workload], cold: Path, options: argparse.Namespace, position: str
) -> dict[str, Any]:
    def progress(step: str) -> None:
        print(f"{position} {work.name}: {step}", file=sys.stderr, flush=True)

    _start_up(cold)
    work, before = make(), len(inductor_ext.report())
    sides = [side for side in measure.SIDES if not (side == "max-autotune" and options.no_max_autotune)]
    torch._dynamo.reset()
    work.set_precision()
    with turns.gpu():
        exact, rivals, figures = measure.exact_result(work), {}, {}
    for side in sides:
        progress(side if side == "eager" else f"compiling {side}")
        with turns.gpu() if side == "eager" else contextlib.nullcontext():  # cuDNN times its kernels
            rivals[side], figures[side] = measure.prepare(work, side, options.cache or cold, exact)
    turns.wait_for_all_compiles()
    with turns.gpu():
        progress("timing")
        for side, times in measure.time_in_turns(work, rivals, options.rounds).items():
            figures[side].gpu_us, figures[side].wall_us = times
        moved = [*work.args, *measure.tensors(rivals["eager"](*work.args))]
        kinds = breakdown.by_kind(breakdown.calls(rivals["ours"], work.args)) if options.profile else {}
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    stock = [figures[side] for side in sides if side not in ("eager", "ours")]
    return {
        "name": work.name,
        "flops": work.flops,
        "bytes": 0 if isinstance(work.fn, torch.nn.Module) else sum(tensor.nbytes for tensor in moved),
        "sides": {side: dataclasses.asdict(figures[side]) for side in sides},
        "speedup": min(side.gpu_us for side in stock) / figures["ours"].gpu_us,
        "wall_speedup": min(side.wall_us for side in stock) / figures["ours"].wall_us,
        "accurate": figures["ours"].error <= 2 * figures["eager"].error,
        "kinds": kinds,
        "decisions": list(map(dataclasses.asdict, inductor_ext.report()[before:])),
    }


def table(result: dict[str, Any]) -> str:
    unit, amount = ("TFLOP/s", result["flops"] / 1e6) if result["flops"] else ("GB/s", result["bytes"] / 1e3)
    lines = [
        result["name"],
        f"{'':14}{'GPU us':>10}{'wall us':>10}{'compile s':>11}{'error':>10}{'peak MB':>10}",
    ]
    lines[-1] += f"{unit:>10}" if amount else ""
    for name, side in result["sides"].items():
        lines.append(f"  {name:12}{side['gpu_us']:10.1f}{side['wall_us']:10.1f}")
        lines[-1] += f"{side['compile_seconds']:11.1f}{side['error']:10.1e}{side['peak_bytes'] / 1e6:10.1f}"
        lines[-1] += f"{amount / side['gpu_us']:10.1f}" if amount else ""
    if result["accurate"]:
        lines.append(
            f"  ours over the fastest stock compile: {result['speedup']:.2f}x on the GPU, "
            f"{result['wall_speedup']:.2f}x by the wall clock"
        )
    else:
        lines.append("  our error is more than twice eager's, so its time does not count")
    return "\n".join(lines + breakdown.table(result.get("kinds", {})))


def summary(results: list[dict[str, Any]]) -> str:
    if not all(result["accurate"] for result in results):
        return "There is no mean, since some times do not count."
    mean = statistics.geometric_mean(result["speedup"] for result in results)
    worst = min(results, key=lambda result: result["speedup"])
    return f"The geometric mean is {mean:.2f}x, and the worst {worst['speedup']:.2f}x: {worst['name']}."
