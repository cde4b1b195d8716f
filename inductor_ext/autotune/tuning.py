"""Gives each shape bucket of a graph its outcome: from the cost model, from the cache, or by tuning."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Sequence

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from inductor_ext import _target
from inductor_ext.report import OVER_BUDGET

from . import budget, cache, policy, priority, stopwatch
from .benchmark import precompile
from .choices import Choice
from .group_tuner import GroupTuner
from .outcome import Outcome
from .priority import Entry
from .progress import Progress
from .task import ShapeBucket

#: A bucket, and how many of the graph's groups are equal to its own.
Counted = tuple[ShapeBucket, int]

_OUT_OF_ORDER = 0.5  # the share of the deadline during which buckets are tuned as their builds end


def estimate(buckets: Sequence[Counted]) -> None:
    """Decides by the cost model, with nothing built or verified."""
    for bucket, _ in buckets:
        with bucket.attempt():
            bucket.outcome = policy.by_estimate(bucket.group, bucket.best_estimated, bucket.baseline)


def start(buckets: Sequence[Counted], later: Sequence[Counted], built: precompile.Built) -> None:
    """Starts the builds that `decide` would want for `buckets`, and for `later`, which may follow."""
    entries, ahead = _undecided(buckets), _undecided(later)
    priority.allot(dataclasses.replace(budget.current()), entries, ahead)  # a copy, since `decide` reserves
    with precompile.unbundled():
        if _prepare_all(entries, built, replay=False):  # or all are in the cache, and so are the later ones
            _prepare_all(ahead, built, replay=False)


def decide(
    buckets: Sequence[Counted], built: precompile.Built, progress: Progress, later: Sequence[Counted] = ()
) -> None:
    """Tunes the buckets within the graph's budget, those with the largest expected saving first.

    Kernels compile while later ones are generated, and while earlier ones are timed. `later` are likely to be
    asked for next, and get their share of the budget.
    """
    entries, its = _undecided(buckets), budget.current()
    if _target.may_time():
        priority.allot(its, entries, _undecided(later) if entries else [])
    for entry in entries:
        if entry.bucket.members and not entry.bucket.group.dynamic:
            with entry.bucket.attempt():
                priority.drop_late_builds(its, entry, functools.partial(_is_started, entry, built))
    with precompile.unbundled():
        waiting = _prepare_all(progress.over(entries, "generating"), built, replay=True)
        for _ in progress.over(list(waiting), "timing"):
            started = waiting.pop(_next(waiting, built))
            with started.bucket.attempt():
                started.bucket.outcome = _finish(started)


def _next(waiting: Sequence["_Started"], built: precompile.Built) -> int:
    """The position of the first whose kernels are built, so that a slow build does not hold up the others.

    Close to the deadline they keep their order, so that a smaller saving cannot take a larger one's time.
    """
    its, is_timed = budget.current(), _target.may_time() and not all(it.over_budget for it in waiting)
    if is_timed and its.spent > _OUT_OF_ORDER * its.deadline:
        return 0
    with its.spending() if is_timed else contextlib.nullcontext():
        return built.first_ready([it.sources for it in waiting])


def _is_started(entry: Entry, built: precompile.Built, choice: Choice) -> bool:
    requests = entry.bucket.requests
    return requests.can_generate(choice) and all(map(built.is_started, requests.of(choice).sources))


def _undecided(buckets: Iterable[Counted]) -> list[Entry]:
    """Decides the buckets for which no kernel needs to be built, and orders the others."""
    entries = []
    for bucket, count in buckets:
        with bucket.attempt():
            bucket.outcome = policy.without_tuning(bucket.group, bucket.best_estimated, bucket.baseline)
            if bucket.outcome is None:
                entries.append(Entry.of(bucket, count))
    return sorted(entries, key=lambda entry: -entry.saving)


@dataclasses.dataclass(frozen=True)
class _Started:
    """A tuner whose kernels are compiling."""

    bucket: ShapeBucket
    tuner: GroupTuner
    sources: Sequence[str]
    over_budget: bool
    """Whether it only verifies the cost model's choice, because of the budget."""

    @staticmethod
    def now(bucket: ShapeBucket, tuner: GroupTuner, over_budget: bool = False) -> "_Started":
        with unset_fake_temporarily(), stopwatch.step("generating"):
            sources = tuner.sources
            tuner.built.start(sources)
        return _Started(bucket, tuner, sources, over_budget)


def _prepare_all(entries: Iterable[Entry], built: precompile.Built, replay: bool) -> list[_Started]:
    started = []
    for entry in entries:
        with entry.bucket.attempt():
            started += _prepare(entry, built, replay)
    return started


def _prepare(entry: Entry, built: precompile.Built, replay: bool) -> list[_Started]:
    """Gives the bucket its outcome if that needs no kernel. Otherwise starts the kernels' builds."""
    bucket, its = entry.bucket, budget.current()
    wanted = entry.timed if _target.may_time() and not its.is_spent else []
    tuner = _tuner(bucket, bucket.choices, built)
    stored = cache.recall(tuner.key, tuner.choices)
    if stored and not any(stored.refusals.get(choice.name) == OVER_BUDGET for choice in wanted):
        bucket.outcome = stored
        if replay:
            with unset_fake_temporarily():
                tuner.replay(stored)
        return []
    if not _target.may_time():
        return [_Started.now(bucket, tuner)]
    if not wanted:
        return _prepare_untimed(bucket, bucket.choices, built)
    with its.spending():
        tuner = GroupTuner(tuner.key, bucket.requests, wanted, bucket.baseline, built)
        return [_Started.now(bucket, tuner)]


def _prepare_untimed(
    bucket: ShapeBucket, choices: Sequence[Choice], built: precompile.Built
) -> list[_Started]:
    """As `_prepare`, where the cost model decides. Its outcomes have other keys than timed ones."""
    with _target.over_budget():
        trusted = [choice for choice in choices if not choice.needs_timing]
        if not (best := next(filter(bucket.requests.can_generate, trusted), None)):
            bucket.outcome = Outcome(None, f"no candidate is left; {OVER_BUDGET}")
            return []
        tuner = _tuner(bucket, trusted, built)
        outcome = policy.without_tuning(bucket.group, best, bucket.baseline)
        bucket.outcome = outcome or cache.recall(tuner.key, tuner.choices)
        return [] if bucket.outcome else [_Started.now(bucket, tuner, over_budget=True)]


def _finish(started: _Started) -> Outcome | None:
    """Runs the tuner. Past the deadline, the cost model takes over from one that would time."""
    bucket, tuner, its = started.bucket, started.tuner, budget.current()
    if started.over_budget or not _target.may_time():
        with _target.over_budget(started.over_budget):
            return _stored(tuner, _run(tuner))
    left, failures = bucket.choices, {}
    if not its.is_spent:
        left = [choice for choice in left if choice.name not in tuner.choices]
        with its.spending():
            outcome = _run(tuner)
        failures = outcome.refusals
        # That all which were paid for have failed says nothing of the others.
        if not left or any(name in outcome.times and name not in failures for name in tuner.choices):
            untried = {choice.name: OVER_BUDGET for choice in left}
            return _stored(tuner, dataclasses.replace(outcome, refusals=failures | untried))
    for untimed in _prepare_untimed(bucket, left, tuner.built):
        bucket.outcome = _finish(untimed)
    return bucket.outcome and dataclasses.replace(bucket.outcome, refusals=failures | bucket.outcome.refusals)


def _run(tuner: GroupTuner) -> Outcome:
    with unset_fake_temporarily(), torch.no_grad(), torch.cuda.device(tuner.group.node.get_device()):
        return tuner.run()


def _stored(tuner: GroupTuner, outcome: Outcome) -> Outcome:
    cache.remember(tuner.key, outcome)
    return outcome


def _tuner(bucket: ShapeBucket, choices: Sequence[Choice], built: precompile.Built) -> GroupTuner:
    group, baseline = bucket.group, bucket.baseline
    key = cache.key(
        cache.problem_key(group, bucket.requests.of(bucket.best_estimated)),
        [choice.name for choice in choices],
        baseline.recipe,
        policy.must_win(group, baseline),
    )
    return GroupTuner(key, bucket.requests, choices, baseline, built)
