"""What was chosen for each op, and why."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Decision:
    op: str
    """The ATen op, such as "addmm"."""
    problem: str
    """Its sizes and dtype, for people to read."""
    winner: str
    """The kernel that runs, for people to read."""
    ours: bool
    """Whether the winner is one of our templates."""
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


class Report(tuple[Decision, ...]):
    """The decisions, oldest first. Prints as a table, with equal decisions on one row."""

    @property
    def saved_us(self) -> float:
        """On the GPU, by the races' times, if each graph runs once."""
        won = [(d.times[d.winner], d.margin) for d in self if d.ours and d.margin]
        return round(sum(time * (margin - 1) for time, margin in won), 1)

    @property
    def tuning_seconds(self) -> float:
        return round(sum(decision.tuning_seconds for decision in self), 3)

    def to_json(self) -> str:
        totals = {"saved_us": self.saved_us, "tuning_seconds": self.tuning_seconds}
        return json.dumps({"decisions": list(map(dataclasses.asdict, self)), **totals}, indent=1)

    def details(self) -> str:
        """The table, with every candidate's time and every refusal under its row."""
        return "\n".join(self._lines(details=True))

    def __repr__(self) -> str:
        return "\n".join(self._lines(details=False))

    def _lines(self, details: bool) -> Iterator[str]:
        if not self:
            yield "inductor_ext has made no decisions yet."
            return
        equal: dict[object, list[Decision]] = {}
        for decision in self:
            equal.setdefault((_row(decision), *_notes(decision, details)), []).append(decision)
        table = [["count", "op", "problem", "winner", "fused", "us", "margin", "source", "why"]]
        for first, *others in equal.values():
            table.append([str(1 + len(others)), *_row(first)[:-1], first.source or "-", first.reason])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        header, *rows = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
        yield header
        for row, (first, *others) in zip(rows, equal.values(), strict=True):
            also = [f"also from {other.source}" for other in others if details and other.source]
            yield from [row, *(" " * (widths[0] + 2) + note for note in [*also, *_notes(first, details)])]
        ours, timed = sum(decision.ours for decision in self), any(decision.times for decision in self)
        saving = f", saving {self.saved_us} us a call" if timed else ""
        yield f"{ours} of {len(self)} ops run our kernels{saving}. Tuning took {self.tuning_seconds:.1f} s."


def _row(decision: Decision) -> tuple[str, ...]:
    time = decision.times.get(decision.winner)
    fused = "+".join(decision.fused) or "-"
    shown = "-" if time is None else f"{time:.1f}"
    margin = "-" if decision.margin is None else f"{decision.margin:.2f}x"
    return decision.op, decision.problem, decision.winner, fused, shown, margin, decision.reason


def _notes(decision: Decision, details: bool) -> list[str]:
    notes = [f"where {size}: {kernel}" for size, kernel in decision.by_size.items()]
    if details:
        notes += [
            f"{time:.1f} us: {name}" for name, time in sorted(decision.times.items(), key=lambda t: t[1])
        ]
        notes += [f"no {name}: {reason}" for name, reason in decision.refusals.items()]
    return notes


_decisions: list[Decision] = []


def report() -> Report:
    """The decisions of every graph that this process has compiled, or taken from a cache."""
    return Report(_decisions)


def add(decisions: Sequence[Decision]) -> None:
    """Those of one graph."""
    from torch._logging import trace_structured  # here, since `report()` must work beside any torch

    _decisions.extend(decisions)
    graph = Report(decisions)
    if log.isEnabledFor(logging.INFO):
        log.info("%s", graph.details())
    trace_structured(
        "artifact", lambda: {"name": "inductor_ext_report", "encoding": "json"}, payload_fn=graph.to_json
    )


def add_stored(text: str) -> None:
    """A JSON list of decisions that an earlier compile made."""
    add([Decision(**{**f, "fused": tuple(f["fused"]), "tuning_seconds": 0.0}) for f in json.loads(text)])


def restore(key: str) -> None:
    """Generated code that was saved when decisions were kept beside the graph calls this as it loads."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        add_stored(Path(cache_dir(), "inductor_ext", "reports", f"{key}.json").read_text())
