"""Decides every site of one graph, installs the winners, and records why."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V

from inductor_ext import _compat, _switches, _target
from inductor_ext._failure import Refusal
from inductor_ext.fusion import merge, pending, planner
from inductor_ext.fusion.schedule import Schedule

from . import cache, install, record, reporting, shape_buckets, tuning
from .benchmark import tf32
from .benchmark.generate import Rivals
from .benchmark.precompile import Built
from .progress import Progress
from .task import Case, Heat, reason_for

_Judge = Callable[[Sequence[Heat]], None]


def settle(scheduler: Scheduler, rewrites: Sequence[merge.Rewrite]) -> None:
    book, start = pending.take(), time.perf_counter()
    computed = {name for kernel in scheduler.nodes for name in kernel.get_buffer_names()}
    ops = {name: Case(entry) for name, entry in book.entries.items() if name in computed}
    try:
        cases = _decide(scheduler, ops, rewrites) if ops else []
        made = {id(op): decision for case in cases for op, decision in reporting.of(case)}
        if winners := [case.choice for case in cases if case.choice]:
            install.winners(scheduler, winners)
    except Exception as error:
        reason = reason_for(error)
        ops = {name: Case(case.entry, excuse=reason) for name, case in ops.items()}
        made = {id(op): decision for case in ops.values() for op, decision in reporting.of(case)}
    share = round((time.perf_counter() - start) / max(len(ops), 1), 3)
    timed = (dataclasses.replace(made[id(op)], tuning_seconds=share) for op in ops.values())
    record.publish([*book.decisions, *timed])


def _decide(scheduler: Scheduler, ops: Mapping[str, Case], rewrites: Sequence[merge.Rewrite]) -> list[Case]:
    """Each op, then each rewrite in turn. Leaves the scheduler as it is, so that all of this can fail."""
    schedule = Schedule(scheduler)
    cases = _plan(scheduler, schedule, ops)
    with Progress() as progress:
        tune = functools.partial(tuning.decide, built=Built(), progress=progress)
        # An estimate waits for no kernel. So only those that are left at the end are built, all at once.
        choose: _Judge = tune if _target.may_time() else tuning.estimate
        ahead = functools.partial(_likely_mergers, rewrites, cases, schedule)
        _race(list(ops.values()), functools.partial(tune, ahead=ahead) if choose is tune else choose)
        for rewrite in rewrites:
            merged = _propose(rewrite, cases, schedule)
            _race(merged, choose)
            for case in merged:
                if case.choice:
                    cases = _adopt(case, cases)
                else:
                    _reject(case, schedule)
        unchecked = _target.current is _target.Target.GPU and not _target.may_time()
        return _confirm(cases, tune, schedule) if unchecked else cases


def _likely_mergers(
    rewrites: Sequence[merge.Rewrite], cases: Sequence[Case], schedule: Schedule
) -> Iterator[Heat]:
    """One of each kind that the rewrites would propose if none were kept before it. Leaves no trace."""
    static = [dataclasses.replace(case, notes={}) for case in cases if case.site and not case.site.dynamic]
    for rewrite in rewrites:
        heats = (case.own for case in _propose(rewrite, static, schedule.copy()) if case.own)
        yield from {(h.rivals.site.entry.summary, h.rivals.site.fused(False)): h for h in heats}.values()


def _confirm(cases: Sequence[Case], check: _Judge, schedule: Schedule) -> list[Case]:
    """A merged site whose kernels all fail the check falls apart again."""
    _race([case for case in reversed(cases) if case.choice], check)
    confirmed = []
    for case in cases:
        if case.members and not case.choice:
            _reject(case, schedule)
            confirmed += _confirm(case.members[::-1], check, schedule)
        else:
            confirmed.append(case)
    return confirmed


def _race(cases: Sequence[Case], judge: _Judge) -> None:
    groups = _equal(cases)
    for leader, *_ in groups:
        with leader.attempt():
            leader.heats = leader.heats or _heats(leader)
    judge([heat for leader, *_ in groups for heat in leader.heats])
    for leader, *others in groups:
        for case in others:
            case.follow(leader)
    for case in _open(cases):
        with case.attempt():
            case.conclude()


def _open(cases: Iterable[Case]) -> list[Case]:
    return [case for case in cases if case.excuse is None]


def _plan(scheduler: Scheduler, schedule: Schedule, ops: Mapping[str, Case]) -> list[Case]:
    """The cases, from the last to the first."""
    if V.graph.fx_wrapper:
        raise Refusal("our kernels cannot be launched from an FX wrapper")
    if _switches.batch_invariant():
        raise Refusal("batch_invariant is set, and our choice of a kernel depends on the batch")
    if _compat.spans_streams_or_pools(scheduler):
        raise Refusal("the graph uses several streams or memory pools")
    names = sorted(ops, key=lambda name: -schedule.position[schedule.writer[name]])
    for name in names:
        with (case := ops[name]).attempt():
            case.site = planner.plan(schedule, name, case.entry)
    crowded = planner.crowd_the_cache([case.site for case in ops.values() if case.site])
    for case in (ops[name] for name in names):
        with case.attempt():
            if case.site:
                site = dataclasses.replace(case.site, crowded=crowded)
                case.site = tf32.following_the_switch(
                    tf32.like_the_vendors(planner.with_prologue(schedule, site))
                )
                case.own = Heat(Rivals(case.site), {})
    return [ops[name] for name in names]


def _propose(rewrite: merge.Rewrite, cases: Sequence[Case], schedule: Schedule) -> list[Case]:
    free, merged = {id(case.site): case for case in cases if case.site and case.own}, []
    while free:
        case = free.pop(next(iter(free)))
        assert case.site
        try:
            if merger := rewrite.propose(
                case.site, [other.site for other in free.values() if other.site], schedule
            ):
                site = merge.merge(rewrite.NAME, merger, schedule)
                members = [*(free.pop(id(member)) for member in site.members[:-1]), case]
                merged.append(Case(site.entry, site, Heat(Rivals(site), {}, members), notes=case.notes))
                schedule.claim(site.kernels)
        except Exception as error:
            case.notes[rewrite.NAME] = reason_for(error)
    return merged


def _adopt(merged: Case, cases: list[Case]) -> list[Case]:
    *others, last = map(id, merged.members)
    return [merged if id(case) == last else case for case in cases if id(case) not in others]


def _reject(merged: Case, schedule: Schedule) -> None:
    assert merged.site
    merged.notes[merged.site.rewrite] = merged.excuse or ""
    schedule.release(merged.site.kernels)
    for member in merged.site.members:
        schedule.claim(member.kernels)


def _equal(cases: Iterable[Case]) -> list[list[Case]]:
    groups: dict[str, list[Case]] = {}
    for case in _open(cases):
        with case.attempt():
            assert case.site and case.own
            fingerprint = cache.fingerprint(case.site, case.own.rivals.of(case.own.favourite))
            groups.setdefault(fingerprint + case.own.rival.recipe, []).append(case)
    return list(groups.values())


def _heats(case: Case) -> list[Heat]:
    assert case.site
    ladder = shape_buckets.ladder(case.site)
    if len(ladder) > 1 and _switches.eager_bits():
        raise Refusal("eager's bits are asked for, which cannot be checked at every dynamic size")
    if len(ladder) > 1 and V.graph.cpp_wrapper:
        if not _target.forced():
            raise Refusal("its sizes are dynamic, and only the Python wrapper can choose a kernel by size")
        ladder = ladder[-1:]
    ranked = [heat for heat in map(case.heat_at, ladder) if heat.choices]
    # Ranking may have added guards.
    return [heat for heat in ranked if not heat.sizes or shape_buckets.allowed(heat.sizes)] or [
        case.heat_at({})
    ]
