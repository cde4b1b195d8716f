"""What the rewrites of matmuls ask about a site."""

from collections.abc import Iterator

from torch._inductor.scheduler import BaseSchedulerNode

from inductor_ext.select import Schedule, Site
from inductor_ext.templates.matmul import Problem


def single(site: Site) -> Problem | None:
    """Its problem, if that is one matmul with one set of weights."""
    problem = site.problem
    if type(problem) is Problem and len(problem.all_weights) == 1 and not problem.offsets:
        return problem
    return None


def alike(left: Problem, right: Problem) -> bool:
    """Whether they have the same first operand, and one kernel's code can read the rest of both."""

    def form(p: Problem) -> tuple[object, ...]:
        return p.a, p.b.dtype, p.b.stride, p.output.dtype, p.tf32, p.fast_sums

    return form(left) == form(right)


def pointwise_readers(site: Site, schedule: Schedule) -> Iterator[BaseSchedulerNode]:
    """Those of the product that the site's own epilogue could not take."""
    return (k for k in schedule.free_readers(site.problem.output.buffer) if not k.is_reduction())
