"""What was chosen for each op, and why."""

import dataclasses
import logging
from collections.abc import Sequence

from . import _cache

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


class Report(tuple[Decision, ...]):
    """The decisions, oldest first. Prints as a table, with equal decisions on one row."""

    def __repr__(self) -> str:
        if not self:
            return "inductor_ext has made no decisions yet."
        table = [("count", "op", "problem", "winner", "fused", "us", "why")]
        rows = [_row(decision) for decision in self]
        table += [(str(rows.count(row)), *row) for row in dict.fromkeys(rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _row(decision: Decision) -> tuple[str, str, str, str, str, str]:
    time = decision.times.get(decision.winner)
    fused = "+".join(decision.fused) or "-"
    shown = "-" if time is None else f"{time:.1f}"
    return decision.op, decision.problem, decision.winner, fused, shown, decision.reason


_decisions: list[Decision] = []
_published: set[str] = set()


def report() -> Report:
    """The decisions of every graph compiled so far in this process."""
    return Report(_decisions)


def record(decisions: Sequence[Decision]) -> str:
    """Add one graph's decisions. Returns the key under which `restore` finds them in a later process."""
    _decisions.extend(decisions)
    for decision in decisions:
        log.info("%s", decision)
    fields = [dataclasses.asdict(decision) for decision in decisions]
    key = _cache.digest(_cache.source_hash(), fields)
    _cache.write("reports", key, fields)
    _published.add(key)
    return key


def restore(key: str) -> None:
    """Called by generated code as it loads, so that a graph from Inductor's cache is reported too."""
    if key not in _published:
        _published.add(key)
        stored = _cache.read("reports", key) or []
        _decisions.extend([Decision(**{**fields, "fused": tuple(fields["fused"])}) for fields in stored])
