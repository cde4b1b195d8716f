"""What was chosen for each op, which other optimisations were applied, and why."""

import collections
import contextlib
import dataclasses
import json
import logging
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from . import _table

log = logging.getLogger(__name__)

#: Ends the reason of a decision, and is the refusal of a candidate, that was not timed because of the budget.
OVER_BUDGET = "not timed, to keep the budget"

_EMPTY = "inductor_ext has made no decisions yet."
_MOST_ROWS = 15  # in each part of the printed report


@dataclasses.dataclass(frozen=True)
class Decision:
    op: str
    """The ATen op, such as "addmm"."""
    problem: str
    """Its sizes and dtype, for people to read."""
    winner: str
    """The kernel that runs, for people to read."""
    ours: bool
    """Whether the winner is our code, and not stock's."""
    reason: str
    fused: tuple[str, ...] = ()
    """The pointwise ops inside the winner."""
    times: dict[str, float] = dataclasses.field(default_factory=dict)
    """Microseconds on the GPU for each candidate that was timed, epilogue included."""
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why a strategy or a candidate took no part, or why an epilogue did not fuse."""
    source: str = dataclasses.field(default="", compare=False)
    """The module and the line that the op comes from."""
    margin: float | None = None
    """Stock's time over ours, if both were timed."""
    by_size: dict[str, str] = dataclasses.field(default_factory=dict)
    """With dynamic sizes, the kernel that runs from each size on. The other fields are for the first call."""
    tuning_seconds: float = dataclasses.field(default=0.0, compare=False)
    """An equal share of what this process spent on the op's graph."""
    optimisations: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """The names of those that the winner uses, as `config.disable` takes them."""

    def __post_init__(self) -> None:
        for name in ("fused", "optimisations"):  # which are lists in JSON
            object.__setattr__(self, name, tuple(getattr(self, name)))


class Report(tuple[Decision, ...]):
    """The decision for each matmul and convolution, oldest first. Prints as a short table."""

    rewrites: tuple[Decision, ...]
    """A row for each use of any other optimisation, timed or not. The tables and the totals include them."""

    def __new__(cls, decisions: Iterable[Decision] = (), rewrites: Iterable[Decision] = ()) -> "Report":
        made = super().__new__(cls, decisions)
        made.rewrites = tuple(rewrites)
        return made

    @property
    def _rows(self) -> tuple[Decision, ...]:
        return (*self, *self.rewrites)

    @property
    def saved_us(self) -> float:
        """Microseconds saved on the GPU by all that was timed, if each graph runs once."""
        return round(sum(map(_saved_us, self._rows)), 1)

    @property
    def tuning_seconds(self) -> float:
        return round(sum(decision.tuning_seconds for decision in self._rows), 3)

    def to_json(self) -> str:
        totals = {"saved_us": self.saved_us, "tuning_seconds": self.tuning_seconds}
        decisions, rewrites = (list(map(dataclasses.asdict, rows)) for rows in (self, self.rewrites))
        return json.dumps({"decisions": decisions, "rewrites": rewrites, **totals}, indent=1)

    def details(self) -> str:
        """A wide table of all rows, oldest first, with every candidate's time and every refusal."""
        return "\n".join([*_detailed(self._rows), self._totals()]) if self._rows else _EMPTY

    def __repr__(self) -> str:
        if not self._rows:
            return _EMPTY
        width = _table.terminal_width()
        untimed = collections.Counter(row.winner for row in self.rewrites if row.ours and not row.times)
        ours = [row for row in self if row.ours] + [row for row in self.rewrites if row.ours and row.times]
        lines = [*_savings(ours, width), *_left_to_stock([row for row in self._rows if not row.ours], width)]
        if untimed:
            counts = ", ".join(f"{name} ({count})" for name, count in untimed.most_common())
            lines += textwrap.wrap(f"Applied without timing: {counts}.", width)
        return "\n".join(lines + textwrap.wrap(f"{self._totals()} details() has the rest.", width))

    def _totals(self) -> str:
        kept = [rewrite for rewrite in self.rewrites if rewrite.ours]
        untimed = sum(not rewrite.times for rewrite in kept)
        line = f"{sum(decision.ours for decision in self)} of {len(self)} ops run our kernels"
        line += f", with {len(kept)} rewrites ({untimed} not timed)" if kept else ""
        line += f", saving {self.saved_us} us a call" if any(row.times for row in self._rows) else ""
        line += f". Tuning took {self.tuning_seconds:.1f} s"
        if estimated := sum(row.reason.endswith(OVER_BUDGET) for row in self._rows):
            line += f"; its budget left {estimated} of {len(self._rows)} decisions to estimates"
        return f"{line}."


def _saved_us(decision: Decision) -> float:
    return decision.times[decision.winner] * (decision.margin - 1) if decision.ours and decision.margin else 0


def _grouped(rows: Iterable[Decision], key: Callable[[Decision], object]) -> list[list[Decision]]:
    groups: dict[object, list[Decision]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(groups.values())


def _margin(decision: Decision) -> str:
    return "-" if decision.margin is None else f"{decision.margin:.2f}x"


def _savings(rows: Sequence[Decision], width: int) -> list[str]:
    """The table of our kernels, with the largest savings first."""
    groups = _grouped(rows, lambda row: (row.op, row.fused, row.problem, row.winner))
    groups.sort(key=lambda group: -sum(map(_saved_us, group)))
    table = [["saved us", "margin", "count", "op", "problem", "winner"]]
    for group in groups[:_MOST_ROWS]:
        row = group[0]
        saved = "-" if row.margin is None else f"{sum(map(_saved_us, group)):.1f}"
        op, kernel = "+".join([row.op, *row.fused]), row.winner.partition(" ")[0]
        table.append([saved, _margin(row), str(len(group)), op, row.problem, kernel])
    return _table.lines(table, ">>><<<", width) + _more(groups) if groups else []


def _left_to_stock(rows: Sequence[Decision], width: int) -> list[str]:
    """The reasons why stock's code stays, with the most frequent first."""
    groups = sorted(_grouped(rows, lambda row: (row.op, row.reason)), key=lambda group: -len(group))
    lines = [f"{len(group):5} {group[0].op}: {group[0].reason}" for group in groups[:_MOST_ROWS]]
    return ["Left to stock:", *(_table.cut(line, width) for line in lines), *_more(groups)] if groups else []


def _more(groups: Sequence[Sequence[Decision]]) -> list[str]:
    hidden = sum(map(len, groups[_MOST_ROWS:]))
    return [f"      and {hidden} more"] if hidden else []


def _detailed(rows: Sequence[Decision]) -> Iterator[str]:
    groups = _grouped(rows, lambda row: (*_cells(row), row.reason, *_notes(row)))
    table = [["count", "op", "problem", "winner", "fused", "us", "margin", "source", "why"]]
    table += [
        [str(len(group)), *_cells(group[0]), group[0].source or "-", group[0].reason] for group in groups
    ]
    header, *lines = _table.lines(table, "<" * len(table[0]))
    yield header
    for line, (first, *others) in zip(lines, groups, strict=True):
        also = [f"also from {other.source}" for other in others if other.source]
        yield from [line, *(" " * header.index("op") + note for note in [*also, *_notes(first)])]


def _cells(decision: Decision) -> tuple[str, ...]:
    time = decision.times.get(decision.winner)
    fused = "+".join(decision.fused) or "-"
    shown = "-" if time is None else f"{time:.1f}"
    return decision.op, decision.problem, decision.winner, fused, shown, _margin(decision)


def _notes(decision: Decision) -> list[str]:
    return [
        *(f"where {size}: {kernel}" for size, kernel in decision.by_size.items()),
        *(f"{time:.1f} us: {name}" for name, time in sorted(decision.times.items(), key=lambda t: t[1])),
        *(f"no {name}: {reason}" for name, reason in decision.refusals.items()),
    ]


_decisions: list[Decision] = []
_rewrites: list[Decision] = []


def report() -> Report:
    """The decisions of every graph that this process has compiled, or taken from a cache."""
    return Report(_decisions, _rewrites)


@contextlib.contextmanager
def left_out() -> Iterator[None]:
    """Takes the rows of the block out of the report at its end. For compiles that the user will not run."""
    decisions, rewrites = len(_decisions), len(_rewrites)
    try:
        yield
    finally:
        del _decisions[decisions:], _rewrites[rewrites:]


def add(decisions: Sequence[Decision], rewrites: Sequence[Decision] = ()) -> None:
    """Adds the rows of one graph to the report, the log and the trace."""
    from torch._logging import trace_structured  # here, since `report()` must work beside any torch

    _decisions.extend(decisions)
    _rewrites.extend(rewrites)
    graph = Report(decisions, rewrites)
    if log.isEnabledFor(logging.INFO):
        log.info("%s", graph.details())
    trace_structured(
        "artifact", lambda: {"name": "inductor_ext_report", "encoding": "json"}, payload_fn=graph.to_json
    )


def add_stored(text: str, rewrites: str = "[]") -> None:
    """Adds the rows that an earlier compile made. Each argument is a JSON list."""
    untimed = {"tuning_seconds": 0.0}
    add(*([Decision(**fields | untimed) for fields in json.loads(rows)] for rows in (text, rewrites)))


def restore(key: str) -> None:
    """Saved modules may call this as they load, with the key of a file of decisions in Inductor's cache."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        add_stored(Path(cache_dir(), "inductor_ext", "reports", f"{key}.json").read_text())
