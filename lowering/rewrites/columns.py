"""Sums over all rows of the result: a bias's gradient, and the sums of a batch norm and of its gradient.

before:  y = conv(x, w); partial sums of y; their totals
after:   one kernel for the first two

The code before the sum is Inductor's own, and so is the kernel for the totals.
"""

import contextlib
from collections.abc import Iterator, Sequence

import sympy
import torch
from torch._inductor import ir
from torch._inductor.scheduler import BaseSchedulerNode, SchedulerNode
from torch.utils._sympy.functions import FloorDiv

from inductor_ext.select import Merger, Schedule, Site, require_in_step
from inductor_ext.templates.column_sums import SLOT, ColumnSum
from inductor_ext.templates.matrix import COLS, ROWS, Matrix
from inductor_ext.templates.placement import Part, counted_by, require_safe
from inductor_ext.templates.strategy import Refusal
from inductor_ext.templates.trace import Trace

NAME = "column sums"

_KINDS = ("sum", "welford_reduce", "welford_combine")


def propose(site: Site, earlier: Sequence[Site], schedule: Schedule) -> Merger | None:
    output = site.problem.output
    if site.members or site.feeder or site.dynamic or output.size[0] != 1 or not site.epilogue.elementwise:
        return None
    readers = {reader for store in site.epilogue.stores for reader in schedule.free_readers(store.buffer)}
    parts, taken, refusal = [*site.epilogue.parts], list[BaseSchedulerNode](), None
    for reader in sorted(readers, key=schedule.position.__getitem__):
        reductions = [node for node in reader.get_nodes() if node.is_reduction()]
        if reductions and all(_starts_a_column_sum(node, output) for node in reductions):
            try:
                parts.append(_part(site, reader, parts, [*site.kernels, *taken, reader], schedule))
                taken.append(reader)
            except Refusal as error:
                refusal = error
    if refusal and not taken:
        raise refusal
    return Merger([site], site.problem, parts, site.entry.strategies, after=taken) if taken else None


def _starts_a_column_sum(node: SchedulerNode, output: Matrix) -> bool:
    """Whether it is the first stage of one op that sums as many elements as `output` has into one row."""
    reduction, (_, rows, cols) = node.node.data, output.size
    if not (isinstance(reduction, ir.Reduction) and reduction.reduction_type in _KINDS):
        return False
    op = max(node.node.origins)
    summed = op.args[0].meta.get("val") if op.args and isinstance(op.args[0], torch.fx.Node) else None
    if reduction.dtype != torch.float32 or not isinstance(summed, torch.Tensor):
        return False

    def ends_in_a_row(stage: BaseSchedulerNode) -> bool:
        if not (stage.is_reduction() and max(stage.node.origins) is op):
            return False
        return stage.node.get_numel() == cols or all(map(ends_in_a_row, _users(stage)))

    static = isinstance(summed.numel(), int) and node.node.get_numel().is_number
    return static and summed.numel() == rows * cols and node.node.get_numel() != cols and ends_in_a_row(node)


def _users(node: BaseSchedulerNode) -> list[BaseSchedulerNode]:
    return [user.node for output in node.get_outputs() for user in output.users]


def _part(
    site: Site,
    reader: BaseSchedulerNode,
    parts: Sequence[Part],
    kernels: Sequence[BaseSchedulerNode],
    schedule: Schedule,
) -> Part:
    if not schedule.can_be_one(kernels):
        raise Refusal("it also needs something that is computed from the result")
    for part in _placements(reader.get_nodes(), site.problem.output):
        with contextlib.suppress(Refusal):
            require_in_step(site.problem, [*parts, part], kernels)
            return part
    raise Refusal("it does not sum the columns of the result")


def _placements(nodes: Sequence[SchedulerNode], output: Matrix) -> Iterator[Part]:
    """Stock's loops may count through the columns or through the slots first."""
    reductions, (_, rows, cols) = [node for node in nodes if node.is_reduction()], output.size
    kept, run = map(sympy.prod, reductions[0].get_ranges())
    slots, slot = kept // cols, FloorDiv(ROWS, run)
    if slots * run != rows and len(reductions) < len(nodes):
        return
    for order in (1, -1):
        by_row = counted_by(nodes, [(ROWS - run * slot, run), *[(COLS, cols), (slot, slots)][::order]])
        by_slot = counted_by(reductions, [(sympy.S.Zero, run), *[(COLS, cols), (SLOT, slots)][::order]])
        require_safe(by_row)
        stores, groups = Trace.of(by_slot).stores, dict[frozenset[BaseSchedulerNode], list[str]]()
        # The three parts of a variance have the same readers.
        for node in sorted(reductions, key=lambda node: getattr(node.node.data, "output_index", 0)):
            groups.setdefault(frozenset(_users(node)), []).append(node.node.get_name())
        sums = [
            ColumnSum(tuple(names), tuple(map(stores.__getitem__, names)), int(slots))
            for names in groups.values()
        ]
        yield Part(by_row, 0, output.size, sums=tuple(sums))
