"""Times the first call of models and jobs in new processes with empty caches, in stock and with us.

Stock's processes do not import inductor_ext. In ours, the import is part of the time. All processes start up
together and then take turns, so that each compile has the machine to itself.

  python examples/compile_time.py resnet50 --effort none quick --warm
  python examples/compile_time.py --jobs vae flux --train resnet50 --stock-last
  python examples/compile_time.py resnet50 --effort quick full --budget 2 8 --gpu-time
  python examples/compile_time.py resnet50 --jobs vae sdxl --against-full
  python examples/compile_time.py --jobs vae sdxl --against-full --together
"""

import argparse
import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from harness import benchmark, jobs, models, turns

_EFFORTS = ["none", "quick", "full"]
_STOCK = "stock"
_ROUNDS = 9


class Failed(Exception):
    """A process has ended, and has printed its error."""


class Process:
    """Runs `harness/first_call.py`."""

    def __init__(self, arguments: Sequence[str], cache: Path) -> None:
        folders = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
        self._process = subprocess.Popen(
            [sys.executable, "-m", "harness.first_call", *arguments],
            cwd=Path(__file__).parent,
            env=os.environ | folders,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def answer(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise Failed
        return json.loads(line)

    def ask(self) -> Any:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
        return self.answer()

    def close(self) -> None:
        with self._process:
            self._process.kill()


@dataclasses.dataclass
class Sides:
    """The processes of one workload by side, in the order of their turns."""

    label: str
    cold: dict[str, Process] = dataclasses.field(default_factory=dict)
    warm: dict[str, Process] = dataclasses.field(default_factory=dict)
    untimed: dict[str, Process] = dataclasses.field(default_factory=dict)
    """Those that compile beside other workloads', and only give their GPU time."""
    failed: bool = False

    @property
    def processes(self) -> list[Process]:
        return [*self.cold.values(), *self.warm.values(), *self.untimed.values()]

    def show(self, lines: Iterator[str]) -> None:
        """Prints each line as soon as it is known, unless a process has failed."""
        try:
            for line in () if self.failed else lines:
                print(f"{self.label}: {line}", flush=True)
        except Failed:
            print(f"{self.label}: a process failed. Its error is above.", flush=True)
            self.failed = True

    def close(self) -> None:
        for process in self.processes:
            process.close()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", type=models.known, help=models.HELP)
    parser.add_argument(
        "--train",
        nargs="+",
        default=[],
        metavar="MODEL",
        type=models.known,
        help="a forward and backward pass",
    )
    parser.add_argument(
        "--jobs", nargs="+", default=[], choices=list(jobs.JOBS), metavar="JOB", help=", ".join(jobs.JOBS)
    )
    parser.add_argument("--batch", type=benchmark.positive, default=64, help="(default 64)")
    parser.add_argument("--effort", nargs="+", choices=_EFFORTS, default=["quick"], help="(default: quick)")
    parser.add_argument(
        "--budget", nargs="+", default=[], type=float, metavar="SECONDS", help="also quick at each of these"
    )
    parser.add_argument("--stock-last", action="store_true", help="compile in the opposite order")
    parser.add_argument("--warm", action="store_true", help="also time a new process with the caches full")
    parser.add_argument("--gpu-time", action="store_true", help="also time the compiled code, in turns")
    parser.add_argument(
        "--against-full",
        action="store_true",
        help="then compile all workloads at once with effort=full, and compare GPU times with that",
    )
    parser.add_argument(
        "--together",
        action="store_true",
        help="with --against-full, compile our sides at once, time no compile, and leave out stock",
    )
    options = parser.parse_args(arguments)
    kinds = {"inference": options.models, "job": options.jobs, "training": options.train}
    workloads = [(kind, name) for kind, names in kinds.items() for name in dict.fromkeys(names)]
    if not workloads:
        parser.error("name a model, or give --jobs or --train")
    if not all(seconds >= 0 for seconds in options.budget):
        parser.error("a budget must be 0 or more")
    if options.against_full and "full" in options.effort:
        parser.error("--against-full cannot go with --effort full; use --gpu-time")
    if options.together and (options.warm or not options.against_full):
        parser.error("--together needs --against-full, and cannot go with --warm")
    benchmark.require_gpu()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.ExitStack() as stack:
        started = [_start(*workload, options, Path(folder), stack) for workload in workloads]
        for process in (it for sides in started for it in sides.processes):
            with contextlib.suppress(Failed):  # which shows again in its turn
                process.answer()
        for sides in started:
            sides.show(_first_calls(sides))
            if not options.against_full:
                if options.gpu_time:
                    sides.show(_gpu_times(sides))
                sides.close()
        if options.against_full:
            _against_full(started)
    if any(sides.failed for sides in started):
        sys.exit(1)


def _start(
    kind: str, name: str, options: argparse.Namespace, folder: Path, stack: contextlib.ExitStack
) -> Sides:
    settings: dict[str, Any] = {} if options.together else {_STOCK: None}
    settings |= {effort: {"mode": "auto", "effort": effort} for effort in options.effort}
    settings |= {f"budget {it:g}": {"mode": "auto", "effort": "quick", "budget": it} for it in options.budget}
    sides, workload = Sides(name + " training" * (kind == "training")), [kind, name, str(options.batch)]
    stack.callback(sides.close)
    caches = {side: Path(tempfile.mkdtemp(dir=folder)) for side in settings}
    for side in reversed(settings) if options.stock_last else settings:
        if options.together:
            its = json.dumps(settings[side])
            sides.untimed[side] = Process([*workload, its, "in_turns"], caches[side])
            continue
        for processes in (sides.cold, sides.warm) if options.warm else (sides.cold,):
            processes[side] = Process([*workload, json.dumps(settings[side])], caches[side])
    if options.against_full:  # it need not build again what another has
        full = json.dumps({"mode": "auto", "effort": "full"})
        sides.untimed["full"] = Process([*workload, full, "in_turns"], caches[options.effort[-1]])
    return sides


def _first_calls(sides: Sides) -> Iterator[str]:
    for caches, processes in (("cold", sides.cold), ("warm", sides.warm)):
        seconds = {}
        for side, process in processes.items():
            call = process.ask()
            seconds[side] = call["seconds"]
            yield f"{side}, {caches}: {describe(call)}"
        if seconds:
            yield f"{caches} seconds: {against(seconds, _STOCK)}"


def _gpu_times(sides: Sides) -> Iterator[str]:
    processes = sides.cold | sides.untimed
    with turns.gpu():
        rounds = [{side: process.ask() for side, process in processes.items()} for _ in range(_ROUNDS)]
    medians = {side: statistics.median(times[side] for times in rounds) for side in processes}
    yield f"GPU microseconds: {against(medians, 'full' if 'full' in processes else _STOCK)}"


def _against_full(started: Sequence[Sides]) -> None:
    """Compiles the untimed sides all at once. They take turns on the GPU, to tune and to be timed."""
    turns.join()
    with ThreadPoolExecutor(len(started)) as threads:
        compiling = {threads.submit(_compile_untimed, it): it for it in started if not it.failed}
        for done in as_completed(compiling):
            sides = compiling[done]
            sides.show(_after_full(sides, done))
            sides.close()


def _compile_untimed(sides: Sides) -> dict[str, Any]:
    with ThreadPoolExecutor(len(sides.untimed)) as threads:
        calls = threads.map(lambda process: process.ask(), sides.untimed.values())
        return dict(zip(sides.untimed, calls, strict=True))


def _after_full(sides: Sides, compiled: Future[dict[str, Any]]) -> Iterator[str]:
    for side, call in compiled.result().items():
        yield f"{side}, beside the others: {describe(call)}"
    yield from _gpu_times(sides)


def describe(call: Mapping[str, Any]) -> str:
    """A first call's seconds, with those that each step of tuning took."""
    line, steps = f"{call['seconds']:.1f} s", call.get("steps")
    if not steps:
        return line
    shares = ", ".join(f"{step} {steps[step]:.1f}" for step in sorted(steps, key=lambda step: -steps[step]))
    counts = f"{call['timed']} decisions timed, {call['estimated']} estimated for the budget"
    return f"{line}, of which tuning {sum(steps.values()):.1f} ({shares}); {counts}"


def against(figures: Mapping[str, float], standard: str) -> str:
    return ", ".join(f"{side} {it:.1f} ({it / figures[standard]:.3f}x)" for side, it in figures.items())


if __name__ == "__main__":
    main()
