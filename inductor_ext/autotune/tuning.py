"""Gives each shape bucket of a graph its outcome: from the cost model, from the cache, or by tuning."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from . import cache, policy
from .benchmark import precompile
from .group_tuner import GroupTuner
from .progress import Progress
from .task import ShapeBucket


def estimate(buckets: Sequence[ShapeBucket]) -> None:
    """Decides by the cost model, with nothing built or verified."""
    for bucket in buckets:
        with bucket.attempt():
            bucket.outcome = policy.by_estimate(bucket.group, bucket.best_estimated, bucket.baseline)


def decide(
    buckets: Sequence[ShapeBucket],
    built: precompile.Built,
    progress: Progress,
    ahead: Callable[[], Iterable[ShapeBucket]] = tuple,
) -> None:
    """Tunes the buckets. Kernels compile while later ones are generated, and while earlier ones are timed.

    `ahead` gives buckets that are likely to be asked for next. Their kernels are started too.
    """
    tuners = []
    with precompile.unbundled():
        for bucket in progress.over(buckets, "generating"):
            with bucket.attempt():
                bucket.outcome = policy.without_tuning(bucket.group, bucket.best_estimated, bucket.baseline)
                if bucket.outcome is None:
                    tuner = _tuner(bucket, built)
                    bucket.outcome = cache.recall(tuner.key, tuner.choices)
                    if bucket.outcome:
                        with unset_fake_temporarily():
                            tuner.replay(bucket.outcome)
                    else:
                        tuners.append((bucket, _precompiling(tuner)))
        for bucket in ahead() if tuners else ():
            with bucket.attempt():
                if not policy.without_tuning(bucket.group, bucket.best_estimated, bucket.baseline):
                    _precompiling(_tuner(bucket, built))
        with unset_fake_temporarily(), torch.no_grad():
            for bucket, tuner in progress.over(tuners, "timing"):
                with bucket.attempt(), torch.cuda.device(bucket.group.node.get_device()):
                    bucket.outcome = tuner.run()
                    cache.remember(tuner.key, bucket.outcome)


def _tuner(bucket: ShapeBucket, built: precompile.Built) -> GroupTuner:
    group, baseline = bucket.group, bucket.baseline
    key = cache.key(
        cache.problem_key(group, bucket.requests.of(bucket.best_estimated)),
        [choice.name for choice in bucket.choices],
        baseline.recipe,
        policy.must_win(group, baseline),
    )
    return GroupTuner(key, bucket.requests, bucket.choices, baseline, built)


def _precompiling(tuner: GroupTuner) -> GroupTuner:
    with unset_fake_temporarily():
        tuner.built.start(tuner.sources)
    return tuner
