"""Which choices of which shape buckets are worth their share of a graph's budget."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

from inductor_ext._sizes import assuming, hint

from .budget import Budget, Cost
from .choices import Choice
from .task import ShapeBucket

_SAME_STRATEGY = 0.5  # the worth of a strategy's further configs, whose estimates err alike
_LEAST_CHANCE = 0.25  # that a merge loses, however much it is estimated to gain

# Nominal seconds, in the main process: to time a baseline, and to generate, load and time one choice.
_BASELINE, _CHOICE = 0.12, 0.05
# In a worker, to build a kernel. One with sums along its rows takes twice as long.
_TRITON_BUILD, _GLUON_BUILD = 0.6, 1.4


@dataclasses.dataclass
class Entry:
    """A shape bucket that timing could decide."""

    bucket: ShapeBucket
    weight: float
    """How much a cycle of it counts."""
    baseline: float
    """The baseline's estimated cycles."""
    timed: list[Choice] = dataclasses.field(default_factory=list)
    """The choices that the budget pays for, best first. With none, the cost model decides."""

    @staticmethod
    def of(bucket: ShapeBucket, count: int) -> "Entry":
        """`count` groups are equal to the bucket's. Sizes count less the further they are from the call's."""
        with assuming({}):
            own = hint(bucket.group.work)
        with assuming(bucket.sizes):
            ratio = max(hint(bucket.group.work), 1) / max(own, 1)
        return Entry(bucket, count / ratio / math.sqrt(max(ratio, 1 / ratio)), bucket.baseline.cycles)

    @functools.cached_property
    def default(self) -> Choice:
        """The choice that the cost model would take. It is timed wherever any is."""
        return min(self.bucket.choices, key=lambda choice: choice.needs_timing)

    @property
    def saving(self) -> float:
        """The expected saving in cycles. An estimate may be too high, so a tie has some too."""
        error = self.bucket.group.trust.error
        return self.weight * (self.baseline - (1 - error) * self.default.config.cycles)

    def gains(self) -> Iterator[tuple[Choice, float]]:
        """The cycles that timing each choice is expected to save, over what the cost model would decide."""
        first, error = self.default, self.bucket.group.trust.error
        best = max(min(first.config.cycles, self.baseline), 1)

        def gain(cycles: float) -> float:
            return self.weight * best * error * math.exp((1 - max(cycles / best, 1)) / error)

        # A group that needs timing is not merged without it, so its whole saving is at stake.
        at_stake = self.weight * (self.baseline - best) if self.bucket.group.needs_timing else 0
        yield first, max(gain(max(first.config.cycles, self.baseline)), at_stake)
        strategies = [first.strategy]
        for choice in (it for it in self.bucket.choices if it is not first):
            yield choice, gain(choice.config.cycles) * _SAME_STRATEGY ** strategies.count(choice.strategy)
            strategies.append(choice.strategy)


def _cost(entry: Entry, choice: Choice) -> Cost:
    """What the choice adds. The default pays for the baseline."""
    build = (_GLUON_BUILD if choice.config.gluon else _TRITON_BUILD) * (1 + choice.group.epilogue.reduces)
    return Cost(_CHOICE + _BASELINE * (choice is entry.default), build)


def _seconds(entry: Entry, choice: Choice, budget: Budget) -> float:
    cost = _cost(entry, choice)
    return cost.main + cost.builds / budget.workers


def _chances_to_stay(later: Sequence[Entry]) -> dict[Hashable, float]:
    """For each kind of op that a merged group may replace, the chance that its own kernel runs after all."""
    chances: dict[Hashable, float] = {}
    for entry in later:
        lead = max(entry.baseline / max(entry.default.config.cycles, 1) - 1, 0)
        chance = max(math.exp(-lead / entry.bucket.group.trust.error), _LEAST_CHANCE)
        for op in entry.bucket.group.ops:
            chances[op.kind] = min(chance, chances.get(op.kind, 1))
    return chances


def allot(budget: Budget, entries: Sequence[Entry], later: Sequence[Entry] = ()) -> None:
    """Fills in `timed`, with the choices that gain most for their cost until the plan is full.

    `later` are likely to come in a later call. They compete for the plan, but reserve none of it yet.
    Once a call has filled the plan, later ones accept whatever is worth as much as the least that it took.
    """
    offers, chances = [], _chances_to_stay(later)
    for some, is_due in ((entries, True), (later, False)):
        for entry in some:
            chance = chances.get(entry.bucket.group.kind, 1) if is_due else 1
            for choice, gain in entry.gains():
                offers.append((chance * gain / _seconds(entry, choice, budget), entry, choice, is_due))
    offers.sort(key=lambda offer: -offer[0])
    held, least = Cost(), math.inf
    counted: set[tuple[int, str]] = set()  # the buckets of a group share its kernels
    for worth, entry, choice, is_due in offers:
        new = [it for it in dict.fromkeys([entry.default, choice]) if it not in entry.timed]
        kernels = [(id(entry.bucket.requests), it.name) for it in new]
        costs = [_cost(entry, it) for it in new]
        cost = sum((Cost(c.main) if k in counted else c for c, k in zip(costs, kernels, strict=True)), Cost())
        if budget.cutoff is None and not budget.has_room_for(held + cost):
            budget.cutoff = least
            return
        if budget.cutoff is not None and worth < budget.cutoff:
            return
        entry.timed = [it for it in entry.bucket.choices if it in entry.timed or it in new]
        counted.update(kernels)
        least = worth
        if is_due:
            budget.reserved += cost
        else:
            held += cost


def drop_late_builds(budget: Budget, entry: Entry, is_started: Callable[[Choice], bool]) -> None:
    """Takes those choices out of `timed` that are not worth a wait for their builds.

    It is for a merged group, which is tuned after its parts. Nothing else is left to do while a kernel builds
    that was not foreseen. One that the cost model would choose must be built in any case.
    """
    if budget.cutoff is None or not entry.timed:
        return
    worth = {choice: gain / _cost(entry, choice).builds for choice, gain in entry.gains()}
    needed = [entry.default] * (entry.default.config.cycles < entry.baseline)
    kept = [it for it in entry.timed if it in needed or worth[it] >= budget.cutoff or is_started(it)]
    entry.timed = kept if entry.default in kept else []
