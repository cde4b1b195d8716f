"""Turns a tuning task into the report's decisions."""

import dataclasses

from torch._inductor.codegen.wrapper import pexpr

from inductor_ext.report import OVER_BUDGET, Decision

from .outcome import Outcome
from .task import APART, TuningTask


def of(task: TuningTask) -> list[tuple[TuningTask, Decision]]:
    """Returns the task and the decision of each op in `task`. A merged group's times go to its last op."""
    own, (*others, last) = _own(task), _ops(task)
    reason = f"in one kernel with {own.op} {own.problem}"
    reason += f"; {OVER_BUDGET}" * own.reason.endswith(OVER_BUDGET)
    shared = dataclasses.replace(own, reason=reason, fused=(), times={}, margin=None)

    def shared_by(op: TuningTask) -> Decision:
        pending_op, notes = op.pending_op, dict(op.notes)
        return dataclasses.replace(
            shared, op=pending_op.op, problem=pending_op.summary, source=pending_op.source, refusals=notes
        )

    return [*((op, shared_by(op)) for op in others), (last, own)]


def _ops(task: TuningTask) -> list[TuningTask]:
    return [op for member in task.members for op in _ops(member)] or [task]


def _own(task: TuningTask) -> Decision:
    """The task's decision. With dynamic sizes, all but `by_size` is for those of the call being compiled."""
    group, outcome = task.group, _outcome(task)
    stock = group.stock_name if group else "stock"
    refusals = dict(group.refusals) if group else {}
    refusals |= task.own.refusals | task.own.requests.refusals if task.own else {}
    return Decision(
        op=task.pending_op.op,
        problem=task.pending_op.summary,
        winner=outcome.winner or stock,
        ours=outcome.winner is not None,
        reason=outcome.reason,
        fused=group.fused(task.choice.with_prologue) if group and task.choice and outcome.winner else (),
        times=dict(outcome.times),
        refusals=refusals | outcome.refusals | task.notes,
        source=task.pending_op.source,
        margin=outcome.margin(stock, [APART]),
        by_size=_by_size(task),
        optimisations=_optimisations(task),
    )


def _optimisations(task: TuningTask) -> tuple[str, ...]:
    """The strategies and fusions of the kernels that run, at any size."""
    names: list[str] = []
    for choice in (choice for least, _ in task.branches for _, choice in task.running_at(least) if choice):
        names += [choice.strategy.split()[0], *choice.group.patterns]
        names += ["prologue"] * choice.with_prologue + ["pdl"] * choice.config.pdl
    return tuple(dict.fromkeys(names))


def _outcome(task: TuningTask) -> Outcome:
    outcomes = (bucket.outcome for bucket in (task.own, *task.buckets) if bucket and bucket.outcome)
    return Outcome(None, task.fallback_reason) if task.fallback_reason else next(outcomes, Outcome(None, ""))


def _by_size(task: TuningTask) -> dict[str, str]:
    if not task.group or len(task.branches) < 2:
        return {}
    work, (_, *later) = pexpr(task.group.work), [least for least, _ in task.branches]
    sizes = [f"{work} < {later[0]}", *(f"{work} >= {least}" for least in later)]
    return dict(zip(sizes, (_kernels_at(task, least) for least, _ in task.branches), strict=True))


def _kernels_at(task: TuningTask, work: int) -> str:
    running = task.running_at(work)
    named = running if any(choice for _, choice in running) else [(task, None)]
    return " then ".join(choice.name if choice else it.group.stock_name for it, choice in named if it.group)
