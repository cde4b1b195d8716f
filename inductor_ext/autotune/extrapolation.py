"""Decides the shape buckets that are not timed: by the cost model, corrected by the times of the others.

A bucket takes a kernel that another has already, unless a new one is estimated to be clearly faster. Each
kernel is verified before it is kept, and never at larger sizes than were timed.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from inductor_ext._sizes import assuming

from . import cache, policy, shape_buckets
from .benchmark import precompile
from .choices import Choice
from .group_tuner import DIFFERS, SPILLS, GroupTuner
from .outcome import DID_NOT_BUILD, Outcome
from .policy import Baseline
from .task import ShapeBucket, TuningTask, reason_for

_WORTH_A_BUILD = 0.1  # the share of the time that one more kernel must save


def decide(tasks: Sequence[TuningTask], built: precompile.Built | None) -> None:
    """Gives outcomes to the `estimated` buckets. Without `built`, no kernel is built or verified."""
    pending = [task for task in tasks if task.estimated and task.fallback_reason is None]
    with precompile.unbundled():
        while pending:
            checks: list[_Check] = []
            for task in pending:
                with task.attempt():
                    _choose(task)
                    checks += _checks(task, built) if built is not None else ()
            failed = {id(check.task) for check in checks if not check.passes()}
            pending = [task for task in pending if id(task) in failed and task.fallback_reason is None]


def _choose(task: TuningTask) -> None:
    used = {bucket.winner_name for bucket in task.buckets}
    for bucket in sorted(task.estimated, key=lambda bucket: bucket.distance(_nearest(task, bucket))):
        with bucket.attempt():
            bucket.outcome = _outcome(bucket, _nearest(task, bucket), used)
        used.add(bucket.winner_name)


def _nearest(task: TuningTask, bucket: ShapeBucket) -> ShapeBucket:
    return min(task.buckets, key=bucket.distance)


def _outcome(bucket: ShapeBucket, timed: ShapeBucket, used: set[str | None]) -> Outcome:
    """The first of the choices that is estimated to beat the baseline, and whose code can be generated."""
    group, baseline, only_one = bucket.group, bucket.baseline, shape_buckets.one_kernel_for_all()
    at = ", ".join(f"{symbol}={value}" for symbol, value in bucket.sizes.items())
    if bucket.fallback_reason:
        return Outcome(None, f"at {at}, {bucket.fallback_reason}")
    refusals = timed.outcome.refusals if timed.outcome else {}
    dropped = {name for name, why in refusals.items() if why.startswith((DID_NOT_BUILD, DIFFERS, SPILLS))}
    dropped |= bucket.requests.refusals.keys()
    if only_one and policy.must_win(group, baseline) and timed.winner_name not in dropped:
        return Outcome(timed.winner_name, "forced")
    # A prologue's saving is the least certain part of an estimate.
    new = set() if only_one else {name for name, choice in bucket.offered.items() if not choice.with_prologue}
    names = [name for name in bucket.offered if (name in used or name in new) and name not in dropped]
    known = timed.baseline
    times = {name: _relative_time(name, bucket, timed, known) for name in names}
    # A tie is enough where one kernel must hold at every size, or where it spares a merged group a branch.
    tie = only_one or (group.members and timed.outcome and timed.outcome.times)
    for name in sorted(names, key=lambda name: times[name] * (1 - _WORTH_A_BUILD * (name in used))):
        choice = bucket.offered[name]
        corrected = dataclasses.replace(baseline, cycles=choice.config.cycles / times[name])
        wins = policy.by_estimate(group, choice, corrected).winner or (tie and times[name] <= 1 + policy.TIE)
        if wins and (name in used or not _is_hopeless(bucket)) and bucket.requests.can_generate(choice):
            return Outcome(name, f"estimated at {1 / times[name]:.2f}x {baseline.name}")
    return Outcome(None, f"at {at}, the cost model expects no gain")


def _is_hopeless(bucket: ShapeBucket) -> bool:
    group = bucket.group
    open_to_stock = not (group.members or policy.must_win(group, bucket.baseline))
    return open_to_stock and bool(group.problem.why_no_win(group.epilogue))


def _relative_time(name: str, bucket: ShapeBucket, timed: ShapeBucket, baseline: Baseline) -> float:
    """The expected time of a choice over the baseline's. `baseline` is that of the `timed` bucket.

    The estimate is corrected by how far it was off for the most similar choice that was timed. If that ran
    slower than estimated, the same is expected at every size. That it ran faster is trusted only nearby and
    within a strategy, and for a merged group, whose estimate is often too high.
    """
    choice, times = bucket.offered[name], timed.outcome.times if timed.outcome else {}
    like = min(
        (other for other in timed.choices if other.name in times),
        key=lambda other: (other.name != name, other.strategy != choice.strategy, times[other.name]),
        default=None,
    )
    if like is None:
        return bucket.estimate(name)
    measured = times[like.name] / times[baseline.name]
    if not timed.winner_name:  # it may have lost by a rule that these times do not show, as for its launch
        measured = max(measured, 1)
    error = measured * baseline.cycles / like.config.cycles
    trusted = bucket.group.members or (like.strategy == choice.strategy and bucket.is_near(timed))
    return bucket.estimate(name) * (error if trusted else max(error, 1))


@dataclasses.dataclass(frozen=True)
class _Check:
    """Builds and verifies the winner of an estimated bucket, at the sizes of the bucket `at`."""

    task: TuningTask
    bucket: ShapeBucket
    at: ShapeBucket
    choice: Choice
    tuner: GroupTuner

    def passes(self) -> bool:
        """If not, it rules out the kernel or the bucket."""
        name, key = self.choice.name, self.tuner.key
        try:
            with assuming(self.at.sizes), unset_fake_temporarily(), torch.no_grad():
                if (outcome := cache.recall(key, [name])) is None:
                    with torch.cuda.device(self.at.group.node.get_device()):
                        outcome = self.tuner.check(name)
                    cache.remember(key, outcome)
        except Exception as error:
            self.bucket.fallback_reason = reason_for(error)
            return False
        self.at.requests.refusals.update(outcome.refusals)
        return outcome.winner is not None


def _checks(task: TuningTask, built: precompile.Built) -> Iterator[_Check]:
    """Starts to build what is not in the cache. A library may treat small sizes apart, so each is tried."""
    largest, verified = task.buckets[-1], {bucket.winner_name for bucket in task.buckets}
    for bucket in task.estimated:
        if bucket.winner_name and (bucket.work < largest.work or bucket.winner_name not in verified):
            verified.add(bucket.winner_name)
            at = bucket if bucket.work < largest.work else largest
            choice = task.winner_of(bucket)
            assert choice
            with assuming(at.sizes):
                key = cache.key(cache.problem_key(at.group, at.requests.of(choice)), choice.name, "check")
                tuner = GroupTuner(key, at.requests, [choice], at.baseline, built)
            if cache.recall(key, [choice.name]) is None:
                sources = [*at.requests.stock.sources, *at.requests.of(choice).sources]
                with unset_fake_temporarily():
                    built.start(sources)
            yield _Check(task, bucket, at, choice, tuner)
