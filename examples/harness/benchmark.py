"""What the speedup scripts share: their options, and a run of many tasks with its JSON file."""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
from torch._inductor.codecache import write_atomic

import inductor_ext
from inductor_ext import _cache
from inductor_ext.report import Decision, Report

from . import compare, runner, tables
from .jobs import label as job_label
from .workload import Workload


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    options.add_argument(
        "--no-max-autotune", action="store_true", help="leave out the side that compiles slowest"
    )
    options.add_argument(
        "--no-freezing", action="store_true", help="leave out stock with Inductor's freezing"
    )
    options.add_argument("--rounds", type=positive, default=25, help="timed turns for each side (default 25)")
    options.add_argument(
        "--cache", type=Path, metavar="DIR", help="keep the caches here (default: compile cold)"
    )
    options.add_argument(
        "--processes",
        type=positive,
        default=runner.CORES,
        help="compile so many at once, which lengthens each (default: one for each core)",
    )
    options.add_argument(
        "--timeout",
        type=positive,
        default=1800,
        metavar="SECONDS",
        help="give up a workload after so long, not counting its waits for the GPU (default 1800)",
    )
    options.add_argument(
        "--deadline",
        type=positive,
        metavar="SECONDS",
        help="give up a workload that is still compiling so long after its start",
    )
    options.add_argument("--report", action="store_true", help="print what was chosen")
    options.add_argument("--profile", action="store_true", help="split the time by kernel")
    options.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    options.add_argument(
        "--resume", action="store_true", help="run only what --json's file has no result for"
    )
    options.add_argument("--commit", help="for the JSON, in a copy that has no git history")
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("No CUDA GPU was found, and speed can be measured only on one.")


def run(
    workloads: Mapping[str, Callable[[], Workload]], options: argparse.Namespace, jobs: Sequence[str] = ()
) -> None:
    """Times the workloads, given by label, and the jobs. Exits with an error if any failed or was wrong."""
    comparisons: dict[str, Any] = {label: (compare.workload, make) for label, make in workloads.items()}
    comparisons |= {job_label(name): (compare.job, name) for name in jobs}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cold:
        tasks = {
            # A folder for each, so that no cold compile finds what another has built.
            label: functools.partial(*comparison, options.cache or Path(cold, str(number)), options)
            for number, (label, comparison) in enumerate(comparisons.items())
        }
        record = run_tasks(tasks, _conditions(options), options)
    results = [result for result in record["results"] if result.get("task") in tasks]
    if len(results) > 1:
        print(f"\n{tables.overview(results)}\n\n{tables.summary(results)}")
    if options.report:
        rows = (
            [Decision(**row) for result in results for row in result[key]]
            for key in ("decisions", "rewrites")
        )
        print(f"\n{Report(*rows)}")
    problems = [f"{label} failed: {why}" for label, why in record["failures"].items() if label in tasks]
    problems += [
        f"Our error is too large on {result['name']}" for result in results if not result["accurate"]
    ]
    if problems:
        sys.exit("\n".join(problems))


def _conditions(options: argparse.Namespace) -> dict[str, Any]:
    """All that must be equal for figures to stand in one file."""
    config = inductor_ext.config
    return {
        "commit": options.commit or _commit(),
        "source": _cache.source_hash(),
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "mode": config.mode,
        "effort": config.effort,
        "budget": config.budget,
        "disable": list(config.disable),
    }


def _commit() -> str | None:
    describe = "git describe --always --dirty --abbrev=12 --exclude '*'"
    done = subprocess.run(describe, shell=True, cwd=Path(__file__).parent, capture_output=True, text=True)
    return done.stdout.strip() or None


def run_tasks(
    tasks: Mapping[str, runner.Task], conditions: dict[str, Any], options: argparse.Namespace
) -> dict[str, Any]:
    """Prints each result as it comes, and keeps the JSON file up to date. Returns what that holds."""
    print(", ".join(f"{name} {value}" for name, value in conditions.items() if value))
    record = {**conditions, "results": [], "failures": {}}
    if options.resume:
        record = _resumed(options.json, conditions) or record
    done = {result["task"] for result in record["results"]}
    left = {label: task for label, task in tasks.items() if label not in done}
    beside = {"processes": min(options.processes, len(left))}  # compile times depend on it
    for label, ending in runner.run(left, options.processes, options.timeout, options.deadline):
        if ending.failure:
            record["failures"][label] = ending.failure
            print(f"\n{label} failed: {ending.failure}", flush=True)
        else:
            record["failures"].pop(label, None)
            record["results"].append({"task": label, **beside, **ending.result})
            print(f"\n{tables.table(ending.result)}", flush=True)
        order = {label: position for position, label in enumerate(tasks)}
        record["results"].sort(key=lambda result: order.get(result["task"], -1))
        if options.json:
            write_atomic(str(options.json), json.dumps(record, indent=1), make_dirs=True)
    return record


def _resumed(file: Path | None, conditions: dict[str, Any]) -> dict[str, Any] | None:
    if file is None:
        sys.exit("--resume needs --json")
    if not file.exists():
        return None
    record = json.loads(file.read_text())
    for name, value in conditions.items():
        if record.get(name) != value:
            sys.exit(f"{file} cannot be resumed: its {name} is {record.get(name)}, and now that is {value}")
    return dict(record)
