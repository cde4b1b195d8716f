"""One op on its way to a decision."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

from torch._inductor.codegen.wrapper import pexpr

from inductor_ext import _failure
from inductor_ext._sizes import Values, assuming
from inductor_ext.report import Decision
from inductor_ext.templates.strategy import Refusal

from . import dispatch, probes
from .ledger import Entry
from .race import Outcome
from .rank import Choice, rank
from .site import Site
from .trial import Rivals


def reason_for(error: Exception) -> str:
    return str(error) if isinstance(error, Refusal) else _failure.excuse(error, "tuning")


@dataclasses.dataclass
class Heat:
    """A site at one value of its sizes."""

    rivals: Rivals
    sizes: Values
    outcome: Outcome | None = None
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    """Of the strategies, once the choices are ranked."""

    @functools.cached_property
    def choices(self) -> list[Choice]:
        with assuming(self.sizes):
            choices, self.refusals = rank(self.rivals.site)
        return choices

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
    by_size: dict[str, str] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        self.excuse, self.choice, self.by_size = reason_for(error), None, {}

    def heat_at(self, sizes: Values) -> Heat:
        assert self.own
        return Heat(self.own.rivals, sizes) if sizes else self.own

    def follow(self, leader: "Case") -> None:
        """Take the outcomes of an equal site."""
        self.excuse, self.heats = leader.excuse, [self.heat_at(heat.sizes) for heat in leader.heats]
        for ours, theirs in zip(self.heats, leader.heats, strict=True):
            ours.outcome = theirs.outcome

    def conclude(self) -> None:
        assert self.site and self.own
        site, heats = self.site, self.heats
        winners = [(probes.work(site, heat.sizes), heat.winners_name) for heat in heats]
        branches = [(least, heats[i].winner) for i, least in dispatch.thresholds(winners).items()]
        if len(branches) == 1:
            self.choice = branches[0][1]
            return
        self.choice = dispatch.Dispatch(self.own.rivals, branches)
        work = pexpr(site.work)
        sizes = [f"{work} < {branches[1][0]}", *(f"{work} >= {least}" for least, _ in branches[1:])]
        names = [choice.name if choice else site.stock_name for _, choice in branches]
        self.by_size = dict(zip(sizes, names, strict=True))

    def decision(self) -> Decision:
        """With dynamic sizes, all but `by_size` is for those of the call being compiled."""
        site, stock = self.site, self.site.stock_name if self.site else "stock"
        heat = self.own if self.own and self.own.outcome else next(iter(self.heats), None)
        outcome = (
            heat.outcome if heat and heat.outcome and not self.excuse else Outcome(None, self.excuse or "")
        )
        times = dict(outcome.times)
        ours = times.get(outcome.winner or "", min((t for n, t in times.items() if n != stock), default=0))
        return Decision(
            op=self.entry.op,
            problem=self.entry.summary,
            winner=outcome.winner or stock,
            ours=outcome.winner is not None,
            reason=outcome.reason,
            fused=site.fused(self.choice.with_prologue) if site and self.choice and outcome.winner else (),
            times=times,
            refusals={
                **(site.refusals if site else {}),
                **({**self.own.refusals, **self.own.rivals.refusals} if self.own else {}),
                **outcome.refusals,
            },
            source=self.entry.source,
            margin=round(times[stock] / ours, 3) if ours else None,
            by_size=self.by_size,
        )
