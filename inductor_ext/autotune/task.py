"""One fusion group on its way to a decision."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

from inductor_ext import _failure, _target
from inductor_ext._failure import Unsupported
from inductor_ext._sizes import Values, assuming, hint
from inductor_ext.fusion.group import FusionGroup
from inductor_ext.fusion.pending import PendingOp

from . import dispatch, history, shape_buckets
from .benchmark import generate
from .benchmark.generate import RequestCache
from .benchmark.request import BenchmarkRequest
from .choices import Choice, rank, shortlist
from .outcome import Outcome
from .policy import Baseline, worth_building

APART = "separate kernels"
_NEAR = 6  # times the work. The buckets next to each other are within it, even with their sizes rounded.


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else _failure.fallback_reason(error, "tuning")


@dataclasses.dataclass(eq=False)
class ShapeBucket:
    """A fusion group at one value of its sizes."""

    requests: RequestCache
    sizes: Values
    members: Sequence["TuningTask"] = ()
    """For a merged group, the decided tasks of its members."""
    outcome: Outcome | None = None
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why strategies offer nothing, by name. Ranking the choices fills it."""
    fallback_reason: str | None = None
    """Why these sizes stay with stock, whatever the cost model says."""

    @property
    def group(self) -> FusionGroup:
        return self.requests.group

    @functools.cached_property
    def work(self) -> int:
        return shape_buckets.work(self.group, self.sizes)

    def distance(self, other: "ShapeBucket") -> float:
        """The greater work of the two over the lesser."""
        return max(self.work / other.work, other.work / self.work)

    def is_near(self, other: "ShapeBucket") -> bool:
        return self.distance(other) <= _NEAR

    @functools.cached_property
    def _ranked(self) -> list[Choice]:
        with assuming(self.sizes):
            choices, self.refusals = rank(self.group)
        return choices

    @functools.cached_property
    def choices(self) -> list[Choice]:
        """Those that are worth timing, best first by the cost model."""
        return worth_building(self.group, shortlist(self.group, self._ranked), self.baseline)

    @functools.cached_property
    def offered(self) -> dict[str, Choice]:
        """All that the strategies offer, by name and best first. Only times show that a prologue gains."""
        prologues = _target.may_time() or _target.forced()
        return {choice.name: choice for choice in self._ranked if prologues or not choice.with_prologue}

    def among(self, names: Iterable[str]) -> list[Choice]:
        """The choices of these names that are offered."""
        return [self.offered[name] for name in names if name in self.offered]

    def estimate(self, name: str) -> float:
        """The cost model's time for a choice over the baseline's. Infinite unless it is offered."""
        return self.offered[name].config.cycles / self._baseline_cycles if name in self.offered else math.inf

    @functools.cached_property
    def _baseline_cycles(self) -> float:
        return self.baseline.cycles

    @property
    def baseline(self) -> Baseline:
        with assuming(self.sizes):
            return baseline_for(self.requests, self.members, self.sizes)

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
        return {choice.name: choice for choice in self._ranked}[name] if name else None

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
    estimated: list[ShapeBucket] = dataclasses.field(default_factory=list)
    """The other buckets, which the cost model decides."""
    fallback_reason: str | None = None
    """Why the op stays with stock, if that is not the outcome of tuning."""
    choice: Choice | None = None
    """The choice that is to be installed."""
    branches: list[dispatch.Branch] = dataclasses.field(default_factory=list)
    """By rising work."""
    notes: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why fusion patterns were not kept, by name."""
    _at: dict[frozenset[object], ShapeBucket] = dataclasses.field(default_factory=dict)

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
        bucket = ShapeBucket(self.own.requests, sizes, self.members)
        return self._at.setdefault(frozenset(sizes.items()), bucket) if sizes else self.own

    def follow(self, leader: "TuningTask") -> None:
        """Takes over the outcomes of `leader`, whose fusion group is equal."""

        def like(theirs: ShapeBucket) -> ShapeBucket:
            ours = self.bucket_at(theirs.sizes)
            ours.outcome = theirs.outcome
            return ours

        assert self.own and leader.own
        names = [choice.name for choice in leader.own.choices]
        if names != [choice.name for choice in self.own.choices]:  # the leader's were narrowed down
            self.own.choices = self.own.among(names)
        self.fallback_reason = leader.fallback_reason
        self.buckets, self.estimated = list(map(like, leader.buckets)), list(map(like, leader.estimated))

    def conclude(self) -> None:
        assert self.group and self.own
        group, buckets = self.group, sorted([*self.buckets, *self.estimated], key=lambda bucket: bucket.work)
        for bucket in self.buckets:
            if bucket.outcome:
                with assuming(bucket.sizes):
                    history.note(group, bucket.outcome)
        if lost := next((bucket for bucket in (self.own, *buckets) if not bucket.winner_name), None):
            reason = lost.outcome.reason if lost.outcome else "it was not tuned"
            if self.members and not self._may_run_apart():
                raise Unsupported(reason)
            if shape_buckets.one_kernel_for_all() and self.own.winner_name:
                raise Unsupported(f"the C++ wrapper runs one kernel at all sizes, and {reason}")
        starts = dispatch.thresholds([(bucket.work, bucket.winner_name) for bucket in buckets])
        branches = [(least, self.winner_of(buckets[i])) for i, least in starts.items()]
        # Where the members run, a new branch starts wherever one of them changes its kernel.
        changes = {least for member in self.members for least, _ in member.branches}
        apart = {least: None for least in changes if not dispatch.chosen_at(branches, least)}
        self.branches = sorted((dict(branches) | apart).items())
        branching = len(branches) > 1 or (group.condition and branches[0][1])
        self.choice = (
            dispatch.Dispatch(self.own.requests, self.branches, self.code_at) if branching else branches[0][1]
        )

    def _may_run_apart(self) -> bool:
        """Whether a merged group that loses at some sizes may be kept, and run its members' kernels there."""
        assert self.group and self.own
        are_verified = _target.may_time() or _target.current is not _target.Target.GPU
        return (
            self.own.winner_name is not None
            and are_verified
            and not shape_buckets.one_kernel_for_all()
            # The wrapper's `if` has only the group's work and condition, so the members' must match.
            and all(op.work == self.group.work for op in self.group.ops)
            and all(op.condition in ("", self.group.condition) for op in self.group.ops)
        )

    def running_at(self, work: int) -> list[tuple["TuningTask", Choice | None]]:
        """What runs for this much work: itself or its members, each with its choice, or None for stock."""
        choice = dispatch.chosen_at(self.branches, work)
        if choice or not self.members:
            return [(self, choice)]
        return [part for member in self.members for part in member.running_at(work)]

    def code_at(self, work: int) -> BenchmarkRequest:
        assert self.group and self.own
        if choice := dispatch.chosen_at(self.branches, work):
            return self.own.requests.of(choice)
        if not self.members:
            return self.own.requests.stock
        return generate.apart(self.group, APART, [member.code_at(work) for member in self.members])

    def winner_of(self, bucket: ShapeBucket) -> Choice | None:
        """The bucket's winner, from the call's own bucket if it is that one's too, which is ranked by now."""
        assert self.own
        return (self.own if self.own.winner_name == bucket.winner_name else bucket).winner

    def as_baseline(self, sizes: Values) -> Baseline:
        """What this task runs at these sizes, which are assumed now, as the baseline for a merged group."""
        assert self.group and self.own
        requests, choice = self.own.requests, dispatch.chosen_at(self.branches, hint(self.group.work))
        if choice is None:
            return baseline_for(requests, self.members, sizes)
        here = self.bucket_at(sizes).offered if self.group.dynamic else {}
        cycles = here.get(choice.name, next(iter(here.values()), choice)).config.cycles
        return Baseline(choice.name, choice.name, cycles, functools.partial(requests.of, choice))


def baseline_for(requests: RequestCache, members: Sequence[TuningTask], sizes: Values) -> Baseline:
    group = requests.group
    if not members:
        return Baseline(
            group.stock_name, "", group.problem.stock_cycles(group.epilogue), lambda: requests.stock
        )
    parts = [member.as_baseline(sizes) for member in members]
    cycles = sum(part.cycles for part in parts) + group.cycles_around
    if not any(part.recipe for part in parts):
        return Baseline(group.stock_name, "", cycles, lambda: requests.stock)
    recipe = " then ".join(part.recipe for part in parts)
    return Baseline(
        APART, recipe, cycles, lambda: generate.apart(group, APART, [part.generate() for part in parts])
    )
