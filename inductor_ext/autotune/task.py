"""One site on its way to a decision."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

from inductor_ext import _failure
from inductor_ext._failure import Refusal
from inductor_ext._sizes import Values, assuming, hint
from inductor_ext.fusion.group import Site
from inductor_ext.fusion.pending import Entry

from . import dispatch, shape_buckets
from .benchmark import generate
from .benchmark.generate import Rivals
from .choices import Choice, rank
from .race import Outcome, Rival

APART = "separate kernels"


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, Refusal) else _failure.excuse(error, "tuning")


@dataclasses.dataclass
class Heat:
    """A site at one value of its sizes."""

    rivals: Rivals
    sizes: Values
    members: Sequence["Case"] = ()
    """Those that were decided for the parts of a merged site."""
    outcome: Outcome | None = None
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    """Of the strategies, once the choices are ranked."""

    @functools.cached_property
    def choices(self) -> list[Choice]:
        with assuming(self.sizes):
            choices, self.refusals = rank(self.rivals.site)
        return choices

    @property
    def rival(self) -> Rival:
        with assuming(self.sizes):
            return rival_for(self.rivals, self.members)

    @property
    def favourite(self) -> Choice:
        if choice := next(filter(self.rivals.can_generate, self.choices), None):
            return choice
        raise Refusal("no candidate is left" if self.choices else "no strategy takes it")

    @property
    def winners_name(self) -> str | None:
        return self.outcome.winner if self.outcome else None

    @property
    def winner(self) -> Choice | None:
        name = self.winners_name
        return next(choice for choice in self.choices if choice.name == name) if name else None

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """The block works at these sizes. If it fails, they are left to stock."""
        try:
            with assuming(self.sizes):
                yield
        except Exception as error:
            self.outcome = Outcome(None, reason_for(error))


@dataclasses.dataclass
class Case:
    entry: Entry
    site: Site | None = None
    own: Heat | None = None
    """At the sizes of the call being compiled."""
    heats: list[Heat] = dataclasses.field(default_factory=list)
    """By rising work."""
    excuse: str | None = None
    """Why the op stays with stock, if no race is the reason."""
    choice: Choice | None = None
    """What is to be installed."""
    branches: list[tuple[int, Choice | None]] = dataclasses.field(default_factory=list)
    """The winner from each amount of work on. None stands for stock."""
    notes: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why rewrites were not kept."""

    @property
    def members(self) -> Sequence["Case"]:
        return self.own.members if self.own else ()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        self.excuse, self.choice, self.branches = reason_for(error), None, []

    def heat_at(self, sizes: Values) -> Heat:
        assert self.own
        return Heat(self.own.rivals, sizes, self.members) if sizes else self.own

    def follow(self, leader: "Case") -> None:
        """Take the outcomes of an equal site."""
        self.excuse, self.heats = leader.excuse, [self.heat_at(heat.sizes) for heat in leader.heats]
        for ours, theirs in zip(self.heats, leader.heats, strict=True):
            ours.outcome = theirs.outcome

    def conclude(self) -> None:
        assert self.site and self.own
        site, heats = self.site, self.heats
        winners = [(shape_buckets.work(site, heat.sizes), heat.winners_name) for heat in heats]
        branches = [(least, heats[i].winner) for i, least in dispatch.thresholds(winners).items()]
        if self.members and (lost := next((heat for heat in heats if not heat.winner), None)):
            raise Refusal(lost.outcome.reason if lost.outcome else "it was not raced")
        branching = len(branches) > 1 or (site.condition and branches[0][1])
        self.choice = dispatch.Dispatch(self.own.rivals, branches) if branching else branches[0][1]
        self.branches = branches

    def as_rival(self) -> Rival:
        """What runs at the sizes that are assumed now."""
        assert self.site and self.own
        rivals, work = self.own.rivals, hint(self.site.work)
        choice = next((choice for least, choice in reversed(self.branches) if work >= least), None)
        if choice is None:
            return rival_for(rivals, ())
        return Rival(choice.name, choice.name, choice.config.cycles, functools.partial(rivals.of, choice))


def rival_for(rivals: Rivals, members: Sequence[Case]) -> Rival:
    site = rivals.site
    if not members:
        return Rival(site.stock_name, "", site.problem.stock_cycles(site.epilogue), lambda: rivals.stock)
    parts = [member.as_rival() for member in members]
    cycles = sum(part.cycles for part in parts) + site.cycles_around
    if not any(part.recipe for part in parts):
        return Rival(site.stock_name, "", cycles, lambda: rivals.stock)
    recipe = " then ".join(part.recipe for part in parts)
    return Rival(
        APART, recipe, cycles, lambda: generate.apart(site, APART, [part.generate() for part in parts])
    )
