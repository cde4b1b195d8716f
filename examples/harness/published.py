"""The run whose figures the manual gives: what it must hold, and its tables in Markdown."""

import dataclasses
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from . import breakdown, jobs, suite, tables

#: What a benchmark's JSON file holds, and one of its `results`.
Record = dict[str, Any]
Result = dict[str, Any]

_KINDS = dict(zip(breakdown.KINDS, ("Our kernels", "Vendor's", "Attention", "Unfused"), strict=True))
_STOCK = {"default": "default mode", "freezing": "freezing", "max-autotune": "max-autotune"}
_DEFAULTS: dict[str, object] = {"mode": "auto", "effort": "quick", "budget": None, "disable": []}
_TABLE = re.compile(r"(^\|.*\n)+", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Section:
    """A section of the page of benchmarks. It has one table there, and a row in the README."""

    heading: str
    title: str
    """The name of its row in the README, with `{}` for the count of tasks."""
    tasks: Sequence[str]

    def results(self, run: Record) -> list[Result]:
        by_task = {result["task"]: result for result in run["results"]}
        return [by_task[task] for task in self.tasks]


_INFERENCE = [run.label(train=False) for family in suite.FAMILIES.values() for run in family]
_TRAINING = [run.label(train=True) for run in suite.TRAINING]
SECTIONS = (
    Section("The suite", "Inference on {} public models", _INFERENCE),
    Section("The jobs", "{} whole jobs", list(map(jobs.label, jobs.USUAL))),
    Section("Training", "Forward and backward of {} models", _TRAINING),
)
_NOT_FREEZABLE = {*_TRAINING, *map(jobs.label, jobs.NOT_FREEZABLE)}


def faults(run: Record) -> Iterator[str]:
    """Why these figures may not be published. A mean must not gain from a result that is missing."""
    if not run.get("commit") or run["commit"].endswith("-dirty"):
        yield "It was not run on a clean commit."
    if any(run.get(name) != value for name, value in _DEFAULTS.items()):
        yield "It was not run with the default settings."
    results = {result.get("task"): result for result in run["results"]}
    wanted = [task for section in SECTIONS for task in section.tasks]
    was_run = {side for task in wanted if task in results for side in results[task]["sides"]}
    for task in wanted:
        sides = ["freezing"] * (task not in _NOT_FREEZABLE) + ["max-autotune"] * ("max-autotune" in was_run)
        if task not in results:
            yield f"{task}: {run.get('failures', {}).get(task, 'it was not run')}"
        elif not results[task]["accurate"]:
            yield f"{task}: our error is too large"
        elif missing := [side for side in sides if side not in results[task]["sides"]]:
            yield f"{task}: stock was not timed with {' or '.join(missing)}"


def trimmed(run: Record) -> Record:
    """The run with only the published tasks, and without their long reports and lists of kernels."""
    results = [
        {key: value for key, value in result.items() if key not in ("decisions", "rewrites", "kernels")}
        for section in SECTIONS
        for result in section.results(run)
    ]
    return run | {"results": results, "failures": {}}


def charted(run: Record) -> Record:
    """The run with only the first model of each family."""
    tasks = {family[0].label(train=False) for family in suite.FAMILIES.values()}
    return run | {"results": [result for result in run["results"] if result["task"] in tasks]}


def readme(page: str, run: Record) -> str:
    """The README with its first table replaced by the headline."""
    corner = f"Speedup in GPU time, {run['gpu']}, torch {run['torch']}"
    rows = [[corner, "Over the fastest of stock's", "Geometric mean", "Median", "Worst"]]
    for section in SECTIONS:
        results = section.results(run)
        # As the table shows them, so that a reader gets the same means.
        speedups = [round(result["speedup"], 2) for result in results]
        anchor = section.heading.lower().replace(" ", "-")
        rows.append(
            [
                f"[{section.title.format(len(results))}](docs/benchmarks.md#{anchor})",
                ", ".join(name for side, name in _STOCK.items() if any(side in r["sides"] for r in results)),
                f"**{statistics.geometric_mean(speedups):.2f}x**",
                f"{statistics.median(speedups):.2f}x",
                f"{min(speedups):.2f}x",
            ]
        )
    return _with_table(page, "inductor-ext", rows)


def benchmarks(page: str, run: Record) -> str:
    """The page of benchmarks with the first table of each section replaced."""
    for section in SECTIONS:
        results = section.results(run)
        kinds = _KINDS if all(result["kinds"] for result in results) else {}
        header = [f"{run['gpu']}, commit {run['commit']}", "Default", "Fastest stock", "Ours", "Speedup"]
        header += ["By the wall clock", "Peak memory", *kinds.values()]
        rows = [_row(result) + [_share(result["kinds"], kind) for kind in kinds] for result in results]
        page = _with_table(page, section.heading, [header, *rows])
    return page


def _row(result: Result) -> list[str]:
    sides = result["sides"]
    name, *conditions = result["name"].split()
    us, fastest = tables.fastest_stock(sides)
    return [
        " ".join([f"`{name}`", *conditions]),
        f"{sides['default']['gpu_us'] / 1e3:.2f}",
        f"{us / 1e3:.2f} ({fastest})",
        f"{sides['ours']['gpu_us'] / 1e3:.2f}",
        f"{result['speedup']:.2f}x",
        f"{result['wall_speedup']:.2f}x",
        f"{sides['ours']['peak_bytes'] / sides['default']['peak_bytes']:.2f}",
    ]


def _share(kinds: dict[str, dict[str, float]], kind: str) -> str:
    """This kind's share of our time, and in brackets how close it comes to its limit, both in percent."""
    if kind not in kinds:
        return "-"
    us, total = kinds[kind]["us"], sum(its["us"] for its in kinds.values())
    return f"{100 * us / total:.0f} ({100 * kinds[kind]['limit_us'] / us:.0f})"


def _with_table(page: str, heading: str, rows: Sequence[Sequence[str]]) -> str:
    start = page.index(f"# {heading}\n")
    old = _TABLE.search(page, start)
    if not old or "\n## " in page[start : old.start()]:
        raise ValueError(f'The section "{heading}" has no table to replace.')
    header, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([page[: old.start()], header, "|---" * len(rows[0]), "|\n", *body, page[old.end() :]])
