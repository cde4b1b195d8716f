"""Decides every site of one graph, installs the winners, and records why."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence

import torch
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import unset_fake_temporarily

from inductor_ext import _cache, _compat, _target
from inductor_ext.report import Decision, record
from inductor_ext.templates.strategy import Refusal

from . import ledger, memory, race, trial
from .planner import Planner
from .race import Outcome, Race
from .rank import Choice, rank
from .site import Site

log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Case:
    """One entry on its way to a decision."""

    entry: ledger.Entry
    site: Site | None = None
    choices: Sequence[Choice] = ()
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)
    outcome: Outcome | None = None

    @property
    def winner(self) -> Choice | None:
        return next(
            (choice for choice in self.choices if self.outcome and choice.name == self.outcome.winner), None
        )

    @contextlib.contextmanager
    def falling_back(self) -> Iterator[None]:
        """Leave the op to stock if the block fails. Under `force`, only a refusal or a full GPU does that."""
        try:
            yield
        except Refusal as refusal:
            self.outcome = Outcome(None, str(refusal))
        except Exception as error:
            if _target.forced() and not isinstance(error, torch.OutOfMemoryError):
                raise
            log.info("leaving %s %s to stock", self.entry.op, self.entry.summary, exc_info=True)
            self.outcome = Outcome(None, f"tuning failed: {race.describe(error)}")


def settle(scheduler: Scheduler) -> None:
    book = ledger.take()
    cases = _plan(scheduler, book.entries) if book.entries else []
    undecided = [(case, case.site) for case in cases if case.site and case.outcome is None]
    if _target.current is _target.Target.GPU:
        _race(undecided)
    else:
        for case, site in undecided:
            case.outcome = race.by_estimate(site, case.choices[0])
    decisions = [*book.decisions, *map(_decision, cases)]
    if winners := [case.winner for case in cases if case.winner]:
        for winner in winners:
            winner.site.install(winner, winner.with_prologue)
        memory.note_change()
        scheduler.nodes = scheduler.topological_sort_schedule(scheduler.nodes)
    if decisions:
        key = record(decisions)
        if _target.current is not _target.Target.TEXT and not _why_not_this_graph(scheduler):
            V.graph.wrapper_code.header.writeline(
                f"from inductor_ext.report import restore; restore({key!r})"
            )


def _why_not_this_graph(scheduler: Scheduler) -> str | None:
    if V.graph.cpp_wrapper or V.graph.fx_wrapper:
        return "our kernels are launched only from Inductor's Python wrapper"
    if _compat.spans_streams_or_pools(scheduler):
        return "the graph uses several streams or memory pools"
    return None


def _plan(scheduler: Scheduler, entries: dict[str, ledger.Entry]) -> list[_Case]:
    planner, cases = Planner(scheduler), []
    for name in planner.last_to_first(entries):
        cases.append(case := _Case(entries[name]))
        with case.falling_back():
            if reason := _why_not_this_graph(scheduler):
                raise Refusal(reason)
            case.site = planner.plan(name, case.entry)
    for case in cases:
        with case.falling_back():
            if case.site:
                case.site = planner.with_prologue(case.site)
                case.choices, case.refusals = rank(case.site)
                if not case.choices:
                    raise Refusal("no strategy takes it")
    return cases[::-1]


def _race(undecided: Sequence[tuple[_Case, Site]]) -> None:
    """Equal sites race once, and all races build their kernels together."""
    equal: dict[str, list[_Case]] = {}
    races: dict[str, tuple[Race, torch.device]] = {}
    for case, site in undecided:
        with case.falling_back():
            key = _key(site, case.choices)
            if key not in equal:
                case.outcome = _recall(key, case.choices)
                if case.outcome is None:
                    races[key] = Race(site, case.choices), site.node.get_device()
            equal.setdefault(key, []).append(case)
    if races:
        with trial.unbundled(), unset_fake_temporarily(), torch.no_grad():
            built = trial.build(source for contest, _ in races.values() for source in contest.sources)
            for key, (contest, device) in races.items():
                first = equal[key][0]
                with first.falling_back(), torch.cuda.device(device):
                    first.outcome = contest.run(built)
                    # A build can fail for passing reasons, such as a full disk.
                    if first.outcome.winner or not first.outcome.refusals:
                        _cache.write("races", key, dataclasses.asdict(first.outcome))
    for first, *others in equal.values():
        for case in others:
            case.outcome = first.outcome


def _key(site: Site, choices: Sequence[Choice]) -> str:
    """A kernel's source spells out the problem and the epilogue, and names no buffer."""
    kernels = [(kernel.source, kernel.sizes) for kernel in trial.ours(choices[0]).all_kernels]
    reductions = torch.backends.cuda.matmul
    stock = (
        site.stock_name,
        reductions.allow_fp16_reduced_precision_reduction,
        reductions.allow_fp16_accumulation,
        torch.backends.cudnn.benchmark,
        torch.backends.cudnn.deterministic,
    )
    timing = race.may_time(), site.weights_are_cold
    versions = torch.__version__, site.problem.device
    return _cache.digest(_cache.stamp(), versions, stock, timing, kernels)


def _recall(key: str, choices: Sequence[Choice]) -> Outcome | None:
    try:
        outcome = Outcome(**_cache.read("races", key))
    except TypeError:
        return None
    return outcome if outcome.winner in (None, *(choice.name for choice in choices)) else None


def _decision(case: _Case) -> Decision:
    site, outcome, winner = case.site, case.outcome, case.winner
    assert outcome is not None
    return Decision(
        op=case.entry.op,
        problem=case.entry.summary,
        winner=outcome.winner or (site.stock_name if site else "stock"),
        ours=winner is not None,
        reason=outcome.reason,
        fused=winner.site.fused(winner.with_prologue) if winner else (),
        times=outcome.times,
        refusals={**(site.refusals if site else {}), **case.refusals, **outcome.refusals},
    )
