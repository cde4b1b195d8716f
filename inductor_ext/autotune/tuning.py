"""Gives every heat its outcome: by a rule, from the store, or by a race."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from . import cache, race
from .benchmark import precompile
from .progress import Progress
from .race import Race
from .task import ShapeBucket


def estimate(buckets: Sequence[ShapeBucket]) -> None:
    """By the cost model, with nothing built or checked."""
    for bucket in buckets:
        with bucket.attempt():
            bucket.outcome = race.by_estimate(bucket.requests.group, bucket.best_estimated, bucket.baseline)


def decide(
    buckets: Sequence[ShapeBucket],
    built: precompile.Built,
    progress: Progress,
    ahead: Callable[[], Iterable[ShapeBucket]] = tuple,
) -> None:
    """Kernels compile while later ones are generated, and while earlier ones race.

    So do those of the heats `ahead`, which are likely to be asked for next.
    """
    races = []
    with precompile.unbundled():
        for bucket in progress.over(buckets, "generating"):
            with bucket.attempt():
                group, best, baseline = bucket.requests.group, bucket.best_estimated, bucket.baseline
                bucket.outcome = race.foregone(group, best, baseline)
                if bucket.outcome is None:
                    key = cache.key(group, bucket.requests.of(best), baseline.recipe)
                    bucket.outcome = cache.recall(key, bucket.choices)
                if bucket.outcome is None:
                    races.append(
                        (bucket, key, _start(Race(bucket.requests, bucket.choices, baseline), built))
                    )
        for bucket in ahead() if races else ():
            with bucket.attempt():
                if not race.foregone(bucket.requests.group, bucket.best_estimated, bucket.baseline):
                    _start(Race(bucket.requests, bucket.choices, bucket.baseline), built)
        with unset_fake_temporarily(), torch.no_grad():
            for bucket, key, tuner in progress.over(races, "racing"):
                with bucket.attempt(), torch.cuda.device(bucket.requests.group.node.get_device()):
                    bucket.outcome = tuner.run(built)
                    cache.remember(key, bucket.outcome)


def _start(tuner: Race, built: precompile.Built) -> Race:
    with unset_fake_temporarily():
        built.start(tuner.sources)
    return tuner
