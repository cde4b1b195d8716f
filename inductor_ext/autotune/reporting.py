"""What the report says of a case."""

import dataclasses

from torch._inductor.codegen.wrapper import pexpr

from inductor_ext.report import Decision

from .race import Outcome
from .task import APART, Case


def of(case: Case) -> list[tuple[Case, Decision]]:
    """For each op in it, the op's own case and its decision. A merged site's times go to its last op."""
    own, (*others, last) = _own(case), _ops(case)
    reason = f"in one kernel with {own.op} {own.problem}"
    shared = dataclasses.replace(own, reason=reason, fused=(), times={}, margin=None)

    def shared_by(op: Case) -> Decision:
        entry, notes = op.entry, dict(op.notes)
        return dataclasses.replace(
            shared, op=entry.op, problem=entry.summary, source=entry.source, refusals=notes
        )

    return [*((op, shared_by(op)) for op in others), (last, own)]


def _ops(case: Case) -> list[Case]:
    return [op for member in case.members for op in _ops(member)] or [case]


def _own(case: Case) -> Decision:
    """With dynamic sizes, all but `by_size` is for those of the call being compiled."""
    site, outcome = case.site, _outcome(case)
    stock, times = site.stock_name if site else "stock", dict(outcome.times)
    best = min((time for name, time in times.items() if name not in (stock, APART)), default=0)
    ours = times.get(outcome.winner or "", best)
    refusals = dict(site.refusals) if site else {}
    refusals |= case.own.refusals | case.own.rivals.refusals if case.own else {}
    return Decision(
        op=case.entry.op,
        problem=case.entry.summary,
        winner=outcome.winner or stock,
        ours=outcome.winner is not None,
        reason=outcome.reason,
        fused=site.fused(case.choice.with_prologue) if site and case.choice and outcome.winner else (),
        times=times,
        refusals=refusals | outcome.refusals | case.notes,
        source=case.entry.source,
        margin=round(times[stock] / ours, 3) if ours else None,
        by_size=_by_size(case),
    )


def _outcome(case: Case) -> Outcome:
    outcomes = (heat.outcome for heat in (case.own, *case.heats) if heat and heat.outcome)
    return Outcome(None, case.excuse) if case.excuse else next(outcomes, Outcome(None, ""))


def _by_size(case: Case) -> dict[str, str]:
    if not case.site or len(case.branches) < 2:
        return {}
    work, (_, *later) = pexpr(case.site.work), [least for least, _ in case.branches]
    sizes = [f"{work} < {later[0]}", *(f"{work} >= {least}" for least in later)]
    names = [choice.name if choice else case.site.stock_name for _, choice in case.branches]
    return dict(zip(sizes, names, strict=True))
