"""Decides every fusion group of one graph, installs the winners, and records why."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V

from inductor_ext import _compat, _record, _switches, _target
from inductor_ext._failure import Unsupported
from inductor_ext.fusion import merge, pending, planner
from inductor_ext.fusion.schedule import Schedule

from . import cache, extrapolation, install, lookahead, merging, reporting, shape_buckets, stopwatch, tuning
from .benchmark import tf32
from .benchmark.generate import RequestCache
from .benchmark.precompile import Built
from .progress import Progress
from .task import ShapeBucket, TuningTask, reason_for

_Judge = Callable[[Sequence[tuning.Counted]], None]


@stopwatch.step("planning")
def run(scheduler: Scheduler, patterns: Sequence[merge.FusionPattern]) -> None:
    noted, start = pending.take(), time.perf_counter()
    computed = {name for kernel in scheduler.nodes for name in kernel.get_buffer_names()}
    ops = {name: TuningTask(pending_op) for name, pending_op in noted.ops.items() if name in computed}
    try:
        tasks = _decide(scheduler, ops, patterns) if ops else []
        made = {id(op): decision for task in tasks for op, decision in reporting.of(task)}
        if winners := [task.choice for task in tasks if task.choice]:
            install.winners(scheduler, winners)
    except Exception as error:
        reason = reason_for(error)
        ops = {name: TuningTask(task.pending_op, fallback_reason=reason) for name, task in ops.items()}
        made = {id(op): decision for task in ops.values() for op, decision in reporting.of(task)}
    share = round((time.perf_counter() - start) / max(len(ops), 1), 3)
    timed = (dataclasses.replace(made[id(op)], tuning_seconds=share) for op in ops.values())
    _record.decisions([*noted.decisions, *timed])


def _decide(
    scheduler: Scheduler, ops: Mapping[str, TuningTask], patterns: Sequence[merge.FusionPattern]
) -> list[TuningTask]:
    """Tunes each op, then each fusion pattern in turn. Leaves the scheduler as it is, so this may fail."""
    schedule, patterns = Schedule(scheduler), [it for it in patterns if _target.enabled(it.NAME)]
    tasks = _plan(scheduler, schedule, ops)
    with Progress() as progress:
        built = Built()
        tune = functools.partial(tuning.decide, built=built, progress=progress)
        # An estimate waits for no kernel. So only those that are left at the end are built, all at once.
        choose: _Judge = tune if _target.may_time() else tuning.estimate
        choose_for_ops = choose
        if choose is tune:
            later = list(lookahead.merges(patterns, tasks, schedule))
            tuning.start(lookahead.ops(_open(ops.values())), later, built)
            choose_for_ops = functools.partial(tune, later=later)
        _tune(list(ops.values()), choose_for_ops, built)
        for pattern in patterns:
            merged = merging.propose(pattern, tasks, schedule)
            _tune(merged, choose, built)
            for task in merged:
                if task.choice:
                    tasks = merging.adopt(task, tasks)
                else:
                    merging.reject(task, schedule)
        unchecked = _target.current is _target.Target.GPU and not _target.may_time()
        return _confirm(tasks, tune, schedule, built) if unchecked else tasks


def _confirm(
    tasks: Sequence[TuningTask], check: _Judge, schedule: Schedule, built: Built
) -> list[TuningTask]:
    """Verifies what the cost model chose. A merged group whose kernels all fail goes back to its members."""
    _tune([task for task in reversed(tasks) if task.choice], check, built)
    confirmed = []
    for task in tasks:
        if task.members and not task.choice:
            merging.reject(task, schedule)
            confirmed += _confirm(task.members[::-1], check, schedule, built)
        else:
            confirmed.append(task)
    return confirmed


def _tune(tasks: Sequence[TuningTask], judge: _Judge, built: Built) -> None:
    equal = _equal(tasks)
    for leader, *_ in equal:
        with leader.attempt():
            leader.buckets = leader.buckets or shape_buckets.to_tune(leader)
    judge([(bucket, len(alike)) for alike in equal for bucket in alike[0].buckets])
    extrapolation.decide([leader for leader, *_ in equal], None if judge is tuning.estimate else built)
    for leader, *others in equal:
        for task in others:
            task.follow(leader)
    for task in _open(tasks):
        with task.attempt():
            task.conclude()


def _open(tasks: Iterable[TuningTask]) -> list[TuningTask]:
    return [task for task in tasks if task.fallback_reason is None]


def _plan(scheduler: Scheduler, schedule: Schedule, ops: Mapping[str, TuningTask]) -> list[TuningTask]:
    """Finds the fusion group of each op. Returns the tasks from the last op to the first."""
    if V.graph.fx_wrapper:
        raise Unsupported("our kernels cannot be launched from an FX wrapper")
    if _switches.batch_invariant():
        raise Unsupported("batch_invariant is set, and our choice of a kernel depends on the batch")
    if _compat.spans_streams_or_pools(scheduler):
        raise Unsupported("the graph uses several streams or memory pools")
    names = sorted(ops, key=lambda name: -schedule.position[schedule.writer[name]])
    for name in names:
        with (task := ops[name]).attempt():
            task.group = planner.plan(schedule, name, task.pending_op)
    weights_exceed_l2 = planner.weights_exceed_l2([task.group for task in ops.values() if task.group])
    for task in (ops[name] for name in names):
        with task.attempt():
            if task.group:
                group = dataclasses.replace(task.group, weights_exceed_l2=weights_exceed_l2)
                task.group = tf32.following_the_switch(
                    tf32.like_the_vendors(planner.with_prologue(schedule, group))
                )
                task.own = ShapeBucket(RequestCache(task.group), {})
    return [ops[name] for name in names]


@stopwatch.step("generating")
def _equal(tasks: Iterable[TuningTask]) -> list[list[TuningTask]]:
    equal: dict[str, list[TuningTask]] = {}
    for task in _open(tasks):
        with task.attempt():
            assert task.group and task.own
            fingerprint = cache.fingerprint(task.group, task.own.requests.of(task.own.best_estimated))
            equal.setdefault(fingerprint + task.own.baseline.recipe, []).append(task)
    return list(equal.values())
