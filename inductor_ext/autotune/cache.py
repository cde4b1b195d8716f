"""Stores the outcomes of tuning, for equal problems in this process, in later ones and on other machines."""

import dataclasses
import re
from collections.abc import Collection

from torch._inductor.virtualized import V

from inductor_ext import _cache, _switches, _version
from inductor_ext._sizes import hint
from inductor_ext.fusion.group import FusionGroup

from .benchmark.request import BenchmarkRequest
from .outcome import DID_NOT_BUILD, Outcome

_KIND = "races"  # the folder's name, which is part of the stored format


def fingerprint(group: FusionGroup, ours: BenchmarkRequest) -> str:
    """A digest that is equal for equal groups. A kernel's source has the problem and names no buffer."""
    kernels = [
        (re.sub(r"\bindex=\d+", "", kernel.source), kernel.sizes, kernel.extents)  # drops the device's index
        for kernel in ours.kernels
    ]
    return _cache.digest(
        kernels, group.stock_name, group.weights_are_cold, group.weights_exceed_l2, group.problem.device
    )


def problem_key(group: FusionGroup, ours: BenchmarkRequest) -> tuple[str, list[int]]:
    """The fingerprint, with the values that the dynamic sizes are assumed to have now."""
    return fingerprint(group, ours), [hint(size) for kernel in ours.kernels for size in kernel.sizes]


def key(*problem: object) -> str:
    """Adds to a description of a problem all the versions and settings that may change its outcome."""
    settings = _cache.stamp(), _version.libraries(), _switches.of_tuning(), type(V.choices).__qualname__
    return _cache.digest(problem, settings)


def recall(key: str, choices: Collection[str]) -> Outcome | None:
    stored = _cache.read(_KIND, key)
    outcome = None if stored is None else Outcome(**stored)
    return outcome if outcome and outcome.winner in (None, *choices) else None


def remember(key: str, outcome: Outcome) -> None:
    # A build can fail for passing reasons, such as a full disk.
    if not any(reason.startswith(DID_NOT_BUILD) for reason in outcome.refusals.values()):
        _cache.write(_KIND, key, dataclasses.asdict(outcome))
