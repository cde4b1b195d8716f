"""Guesses what a graph will have tuned, so that the kernels can start to build early.

Which groups are equal is known only once the code of each has been generated, which takes about as long as
the builds. A wrong guess costs a build, and changes no outcome. Groups with dynamic sizes are left out.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from inductor_ext.fusion import merge
from inductor_ext.fusion.schedule import Schedule

from . import merging, tuning
from .task import TuningTask


def ops(tasks: Iterable[TuningTask]) -> list[tuning.Counted]:
    """The first of each kind of group. Of equal groups, that is the one that is tuned."""
    return [(alike[0].own, len(alike)) for alike in _by_kind(_static(tasks)) if alike[0].own]


def merges(
    patterns: Sequence[merge.FusionPattern], tasks: Sequence[TuningTask], schedule: Schedule
) -> Iterator[tuning.Counted]:
    """Gives one of each kind of merged group that the patterns are likely to propose. Changes no task."""
    static = [dataclasses.replace(task, notes={}) for task in _static(tasks)]
    schedule = schedule.copy()
    for pattern in patterns:
        for alike in _by_kind(merging.propose(pattern, static, schedule)):
            bucket = alike[len(alike) // 2].own  # a model's first and last layers often differ from the rest
            assert bucket
            for member in bucket.members:
                _expect_a_winner(member)
            tuning.estimate([(bucket, len(alike))])
            for task in alike:  # later patterns build on the merges that are expected to win
                if bucket.winner_name:
                    static = merging.adopt(task, static)
                else:
                    merging.reject(task, schedule)
            yield bucket, len(alike)


def _expect_a_winner(task: TuningTask) -> None:
    """Gives a copy of a task the kernel that it is likely to get, which a merged group will have to beat.

    Against stock's kernels a merge would seem to save more than it can, and take the budget from others.
    """
    assert task.own
    for member in task.members:
        _expect_a_winner(member)
    with task.attempt():
        trusted = (choice for choice in task.own.choices if not choice.needs_timing)
        if (best := next(trusted, None)) and best.config.cycles < task.own.baseline.cycles:
            task.branches = [(0, best)]


def _static(tasks: Iterable[TuningTask]) -> list[TuningTask]:
    return [task for task in tasks if task.group and not task.group.dynamic]


def _by_kind(tasks: Iterable[TuningTask]) -> Iterable[list[TuningTask]]:
    kinds: dict[object, list[TuningTask]] = {}
    for task in tasks:
        assert task.group
        kinds.setdefault(task.group.kind, []).append(task)
    return kinds.values()
