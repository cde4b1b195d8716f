"""One fusion group on its way to a decision."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

from inductor_ext import _failure
from inductor_ext._failure import Unsupported
from inductor_ext._sizes import Values, assuming, hint
from inductor_ext.fusion.group import FusionGroup
from inductor_ext.fusion.pending import PendingOp

from . import dispatch, shape_buckets
from .benchmark import generate
from .benchmark.generate import RequestCache
from .choices import Choice, rank
from .outcome import Outcome
from .policy import Baseline

APART = "separate kernels"


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else _failure.fallback_reason(error, "tuning")


@dataclasses.dataclass
class ShapeBucket:
    """A fusion group at one value of its sizes."""

    requests: RequestCache
    sizes: Values
    members: Sequence["TuningTask"] = ()
    """For a merged group, the decided tasks of its members."""
    outcome: Outcome | None = None
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why strategies offer nothing, by name. Ranking the choices fills it."""

    @property
    def group(self) -> FusionGroup:
        return self.requests.group

    @functools.cached_property
    def choices(self) -> list[Choice]:
        with assuming(self.sizes):
            choices, self.refusals = rank(self.group)
        return choices

    @property
    def baseline(self) -> Baseline:
        with assuming(self.sizes):
            return baseline_for(self.requests, self.members)

    @property
    def best_estimated(self) -> Choice:
        if choice := next(filter(self.requests.can_generate, self.choices), None):
            return choice
        raise Unsupported("no candidate is left" if self.choices else "no strategy takes it")

    @property
    def winner_name(self) -> str | None:
        return self.outcome.winner if self.outcome else None

    @property
    def winner(self) -> Choice | None:
        name = self.winner_name
        return next(choice for choice in self.choices if choice.name == name) if name else None

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Runs the block at these sizes. If it fails, they are left to stock."""
        try:
            with assuming(self.sizes):
                yield
        except Exception as error:
            self.outcome = Outcome(None, reason_for(error))


@dataclasses.dataclass
class TuningTask:
    pending_op: PendingOp
    group: FusionGroup | None = None
    own: ShapeBucket | None = None
    """The bucket at the sizes of the call being compiled."""
    buckets: list[ShapeBucket] = dataclasses.field(default_factory=list)
    """The buckets that are tuned, by rising work."""
    fallback_reason: str | None = None
    """Why the op stays with stock, if that is not the outcome of tuning."""
    choice: Choice | None = None
    """The choice that is to be installed."""
    branches: list[tuple[int, Choice | None]] = dataclasses.field(default_factory=list)
    """The least work and the winner of each branch. None stands for stock."""
    notes: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why fusion patterns were not kept, by name."""

    @property
    def members(self) -> Sequence["TuningTask"]:
        return self.own.members if self.own else ()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        self.fallback_reason, self.choice, self.branches = reason_for(error), None, []

    def bucket_at(self, sizes: Values) -> ShapeBucket:
        assert self.own
        return ShapeBucket(self.own.requests, sizes, self.members) if sizes else self.own

    def follow(self, leader: "TuningTask") -> None:
        """Takes over the outcomes of `leader`, whose fusion group is equal."""
        self.fallback_reason, self.buckets = (
            leader.fallback_reason,
            [self.bucket_at(bucket.sizes) for bucket in leader.buckets],
        )
        for ours, theirs in zip(self.buckets, leader.buckets, strict=True):
            ours.outcome = theirs.outcome

    def conclude(self) -> None:
        assert self.group and self.own
        group, buckets = self.group, self.buckets
        winners = [(shape_buckets.work(group, bucket.sizes), bucket.winner_name) for bucket in buckets]
        branches = [(least, buckets[i].winner) for i, least in dispatch.thresholds(winners).items()]
        if self.members and (lost := next((bucket for bucket in buckets if not bucket.winner), None)):
            raise Unsupported(lost.outcome.reason if lost.outcome else "it was not tuned")
        branching = len(branches) > 1 or (group.condition and branches[0][1])
        self.choice = dispatch.Dispatch(self.own.requests, branches) if branching else branches[0][1]
        self.branches = branches

    def as_baseline(self) -> Baseline:
        """What this task runs at the sizes that are assumed now, as the baseline for a merged group."""
        assert self.group and self.own
        requests, work = self.own.requests, hint(self.group.work)
        choice = next((choice for least, choice in reversed(self.branches) if work >= least), None)
        if choice is None:
            return baseline_for(requests, ())
        return Baseline(
            choice.name, choice.name, choice.config.cycles, functools.partial(requests.of, choice)
        )


def baseline_for(requests: RequestCache, members: Sequence[TuningTask]) -> Baseline:
    group = requests.group
    if not members:
        return Baseline(
            group.stock_name, "", group.problem.stock_cycles(group.epilogue), lambda: requests.stock
        )
    parts = [member.as_baseline() for member in members]
    cycles = sum(part.cycles for part in parts) + group.cycles_around
    if not any(part.recipe for part in parts):
        return Baseline(group.stock_name, "", cycles, lambda: requests.stock)
    recipe = " then ".join(part.recipe for part in parts)
    return Baseline(
        APART, recipe, cycles, lambda: generate.apart(group, APART, [part.generate() for part in parts])
    )
