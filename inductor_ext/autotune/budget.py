"""The seconds that timing may add to the compile of one graph.

A budget limits tuning twice. The plan picks what is timed from nominal costs, so it is the same in every
compile of a graph. The deadline goes by the clock, and matters only where the machine is slower than planned.
Building and verifying what the cost model chooses is not counted, since no budget can do without it.
"""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator

from torch._inductor.async_compile import get_compile_threads
from torch.fx import GraphModule

from inductor_ext import config
from inductor_ext._context import setting

from . import stopwatch

# The default plan. Stock's compile time grows with the count of nodes too.
_LEAST_SECONDS, _SECONDS_PER_NODE = 2.0, 0.002
_WORKERS = 16  # it is made for so many on every machine, so that all time the same candidates
DEADLINE = 5.0  # times the default plan, with that many workers

_PLANNED_SHARE = 0.7  # of a budget that the user sets. The rest is for errors in the nominal costs.


@dataclasses.dataclass(frozen=True)
class Cost:
    """Nominal seconds. The compile workers run beside the main process, so the two do not add up."""

    main: float = 0.0
    builds: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.main + other.main, self.builds + other.builds)


@dataclasses.dataclass
class Budget:
    plan: float
    """The nominal seconds that may be reserved."""
    deadline: float
    """The seconds that may be spent."""
    workers: int
    reserved: Cost = Cost()
    spent: float = 0.0
    cutoff: float | None = None
    """Once the plan is full, the least gain for a second of tuning that it has accepted."""
    _running: bool = False

    @staticmethod
    def of(nodes: int) -> "Budget":
        """The budget that the settings give to a graph of so many nodes."""
        workers = max(get_compile_threads(), 1)
        if config.budget is not None:
            return Budget(_PLANNED_SHARE * config.budget, config.budget, workers)
        plan = math.inf if config.effort == "full" else max(_LEAST_SECONDS, _SECONDS_PER_NODE * nodes)
        return Budget(plan, DEADLINE * plan * max(_WORKERS / workers, 1), _WORKERS)

    @property
    def is_spent(self) -> bool:
        return self.spent >= self.deadline

    def has_room_for(self, cost: Cost, share: float = 1.0) -> bool:
        """Whether `cost` fits into that share of the plan, beside what is reserved."""
        total = self.reserved + cost
        return max(total.main, total.builds / self.workers) <= share * self.plan

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        """Counts the time of the block towards the deadline. Blocks may be nested."""
        start, nested, self._running = stopwatch.now(), self._running, True
        try:
            yield
        finally:
            if not nested:
                self.spent, self._running = self.spent + stopwatch.now() - start, False


_current: contextvars.ContextVar[Budget | None] = contextvars.ContextVar("budget", default=None)
_before_tracing = contextvars.ContextVar("before_tracing", default=False)


def current() -> Budget:
    return _current.get() or Budget.of(0)  # there is none if someone drives Inductor's lowering by hand


@contextlib.contextmanager
def for_a_graph(module: GraphModule, before_tracing: bool = False) -> Iterator[None]:
    """Gives the block its budget. What Dynamo's graph has used counts for the first ATen graph of it."""
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    budget, outer = Budget.of(sum(len(graph.nodes) for graph in graphs)), _current.get()
    if outer and _before_tracing.get():
        budget.reserved, budget.spent, outer.reserved, outer.spent = outer.reserved, outer.spent, Cost(), 0.0
    with setting(_current, budget), setting(_before_tracing, before_tracing):
        yield
