"""Remembers the outcomes of races, for equal fusion groups and for later processes."""

import dataclasses
import re
from collections.abc import Sequence

from inductor_ext import _cache, _switches, _version
from inductor_ext._sizes import hint
from inductor_ext.fusion.group import FusionGroup

from .benchmark.request import BenchmarkRequest
from .choices import Choice
from .race import Outcome

_KIND = "races"


def fingerprint(group: FusionGroup, ours: BenchmarkRequest) -> str:
    """Equal for equal groups: a kernel's source spells out the problem and epilogue, and names no buffer."""
    kernels = [
        (re.sub(r"\bindex=\d+", "", kernel.source), kernel.sizes, kernel.extents)  # of the device
        for kernel in ours.kernels
    ]
    return _cache.digest(
        kernels, group.stock_name, group.weights_are_cold, group.weights_exceed_l2, group.problem.device
    )


def key(group: FusionGroup, ours: BenchmarkRequest, baseline: str) -> str:
    """For the sizes that are assumed now. `baseline` says what must be beaten."""
    sizes = [hint(size) for kernel in ours.kernels for size in kernel.sizes]
    settings = _cache.stamp(), _version.libraries(), _switches.of_the_race()
    return _cache.digest(fingerprint(group, ours), sizes, settings, baseline)


def recall(key: str, choices: Sequence[Choice]) -> Outcome | None:
    stored = _cache.read(_KIND, key)
    outcome = None if stored is None else Outcome(**stored)
    return outcome if outcome and outcome.winner in (None, *(choice.name for choice in choices)) else None


def remember(key: str, outcome: Outcome) -> None:
    # A build can fail for passing reasons, such as a full disk.
    if not any(reason.startswith("did not build") for reason in outcome.refusals.values()):
        _cache.write(_KIND, key, dataclasses.asdict(outcome))
