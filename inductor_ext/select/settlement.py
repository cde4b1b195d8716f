"""Decides every site of one graph, installs the winners, and records why."""

import dataclasses
import time
from collections.abc import Iterable, Mapping

from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V

from inductor_ext import _compat, _target
from inductor_ext.report import Decision
from inductor_ext.templates.strategy import Refusal

from . import ledger, memory, precision, probes, record, store, tuning
from .case import Case, Heat
from .planner import Planner
from .trial import Rivals


def settle(scheduler: Scheduler) -> None:
    book, start = ledger.take(), time.perf_counter()
    computed = {name for kernel in scheduler.nodes for name in kernel.get_buffer_names()}
    cases = {name: Case(entry) for name, entry in book.entries.items() if name in computed}
    try:
        decisions = _decide(scheduler, cases) if cases else []
    except Exception as error:
        for name, case in cases.items():
            cases[name] = Case(case.entry)
            cases[name].give_up(error)
        decisions = [case.decision() for case in cases.values()]
    if winners := [case.choice for case in cases.values() if case.choice]:
        for winner in winners:
            winner.site.install(winner, winner.with_prologue)
        memory.note_change()
        scheduler.nodes = scheduler.topological_sort_schedule(scheduler.nodes)
    share = round((time.perf_counter() - start) / max(len(decisions), 1), 3)
    record.publish([*book.decisions, *(dataclasses.replace(d, tuning_seconds=share) for d in decisions)])


def _decide(scheduler: Scheduler, cases: Mapping[str, Case]) -> list[Decision]:
    """Leaves the schedule as it is, so that all of this can fail."""
    _plan(scheduler, cases)
    groups = _equal(cases.values())
    for leader, *_ in groups:
        with leader.attempt():
            leader.heats = _heats(leader)
    tuning.decide([heat for leader, *_ in groups for heat in leader.heats])
    for leader, *others in groups:
        for case in others:
            case.follow(leader)
    for case in _open(cases.values()):
        with case.attempt():
            case.conclude()
    return [case.decision() for case in cases.values()]


def _open(cases: Iterable[Case]) -> list[Case]:
    return [case for case in cases if case.excuse is None]


def _plan(scheduler: Scheduler, cases: Mapping[str, Case]) -> None:
    if V.graph.fx_wrapper:
        raise Refusal("our kernels cannot be launched from an FX wrapper")
    if _compat.spans_streams_or_pools(scheduler):
        raise Refusal("the graph uses several streams or memory pools")
    planner = Planner(scheduler)
    names = planner.last_to_first(cases)
    for name in names:
        with (case := cases[name]).attempt():
            case.site = planner.plan(name, case.entry)
    for case in (cases[name] for name in names):
        with case.attempt():
            if case.site:
                case.site = precision.like_the_vendors(planner.with_prologue(case.site))
                case.own = Heat(Rivals(case.site), {})


def _equal(cases: Iterable[Case]) -> list[list[Case]]:
    groups: dict[str, list[Case]] = {}
    for case in _open(cases):
        with case.attempt():
            assert case.site and case.own
            fingerprint = store.fingerprint(case.site, case.own.rivals.of(case.own.favourite))
            groups.setdefault(fingerprint, []).append(case)
    return list(groups.values())


def _heats(case: Case) -> list[Heat]:
    assert case.site
    ladder = probes.ladder(case.site)
    if len(ladder) > 1 and V.graph.cpp_wrapper:
        if not _target.forced():
            raise Refusal("its sizes are dynamic, and only the Python wrapper can choose a kernel by size")
        ladder = ladder[-1:]
    ranked = [heat for heat in map(case.heat_at, ladder) if heat.choices]
    # Ranking may have added guards.
    return [heat for heat in ranked if not heat.sizes or probes.allowed(heat.sizes)] or [case.heat_at({})]
