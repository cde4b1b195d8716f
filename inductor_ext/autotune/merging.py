"""Makes tuning tasks of the groups that a fusion pattern proposes, and keeps or undoes each merge."""

from collections.abc import Sequence

from inductor_ext.fusion import merge
from inductor_ext.fusion.schedule import Schedule

from .benchmark.generate import RequestCache
from .task import ShapeBucket, TuningTask, reason_for


def propose(
    pattern: merge.FusionPattern, tasks: Sequence[TuningTask], schedule: Schedule
) -> list[TuningTask]:
    free, merged = {id(task.group): task for task in tasks if task.group and task.own}, []
    while free:
        task = free.pop(next(iter(free)))
        assert task.group
        try:
            if proposal := pattern.propose(
                task.group, [other.group for other in free.values() if other.group], schedule
            ):
                group = merge.merge(pattern.NAME, proposal, schedule)
                members = [*(free.pop(id(member)) for member in group.members[:-1]), task]
                merged.append(
                    TuningTask(
                        group.pending_op,
                        group,
                        ShapeBucket(RequestCache(group), {}, members),
                        notes=task.notes,
                    )
                )
                schedule.claim(group.kernels)
        except Exception as error:
            task.notes[pattern.NAME] = reason_for(error)
    return merged


def adopt(merged: TuningTask, tasks: list[TuningTask]) -> list[TuningTask]:
    *others, last = map(id, merged.members)
    return [merged if id(task) == last else task for task in tasks if id(task) not in others]


def reject(merged: TuningTask, schedule: Schedule) -> None:
    assert merged.group
    merged.notes[merged.group.pattern] = merged.fallback_reason or ""
    schedule.release(merged.group.kernels)
    for member in merged.group.members:
        schedule.claim(member.kernels)
