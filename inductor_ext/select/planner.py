"""Finds each op's site in a schedule."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.scheduler import BaseSchedulerNode, FusedSchedulerNode, Scheduler, SchedulerNode
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from inductor_ext.templates.epilogue import Epilogue
from inductor_ext.templates.placement import Part, place
from inductor_ext.templates.prologue import Prologue
from inductor_ext.templates.strategy import Problem, Refusal
from inductor_ext.templates.tensor import real_name

from .ledger import Entry
from .names import op_names
from .site import Site


def _is_pointwise(kernel: BaseSchedulerNode) -> bool:
    plain = type(kernel) in (SchedulerNode, FusedSchedulerNode)
    return plain and not (kernel.is_template() or kernel.is_reduction())


class Planner:
    """Gives out a schedule's pointwise kernels so that any set of its sites can be installed.

    Sites must be planned from the last to the first. A kernel that reads two results then goes to the
    later one, and needs neither to be moved.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._position = {kernel: i for i, kernel in enumerate(scheduler.nodes)}
        self._writer = {name: kernel for kernel in scheduler.nodes for name in kernel.get_buffer_names()}
        self._owner = {node.get_name(): kernel for kernel in scheduler.nodes for node in kernel.get_nodes()}
        self._planned: dict[BaseSchedulerNode, Sequence[BaseSchedulerNode]] = {}

    def last_to_first(self, buffers: Iterable[str]) -> list[str]:
        return sorted(buffers, key=lambda name: -self._position[self._writer[name]])

    def plan(self, name: str, entry: Entry) -> Site:
        """Raises `Refusal` if no template can take the op."""
        own = self._writer[name]
        node, *attached = own.get_nodes()
        stock_kernel = isinstance(
            node.node, ir.ExternKernelOut | ir.ExternKernelAlloc | ir.TritonTemplateBuffer
        )
        if name not in node.get_buffer_names() or not stock_kernel or any(n.is_reduction() for n in attached):
            raise Refusal("max-autotune chose a kernel that cannot be raced")
        problem = entry.problem(node.node.inputs, node.node)
        kernels, parts, refusals = [own], [place(attached, problem.output)] if attached else [], {}
        for reader in self._pointwise_readers(name, own):
            try:
                parts.append(self._part(reader, kernels, problem))
                kernels.append(reader)
            except Refusal as refusal:
                refusals[f"fusing {'+'.join(op_names(reader.get_nodes(), node)) or 'a copy'}"] = str(refusal)
        self._planned.update(dict.fromkeys(kernels, kernels))
        inside = OrderedSet(name for kernel in kernels for name in kernel.get_operation_names())
        written = [name for kernel in kernels for name in kernel.get_buffer_names()]
        unneeded = [
            name for name in written if self._scheduler.can_buffer_be_removed_through_fusion(name, inside)
        ]
        return Site(
            entry, node, tuple(kernels), problem, Epilogue.of(problem.output, parts, unneeded), refusals
        )

    def with_prologue(self, site: Site) -> Site:
        """Adds the kernel that computes nothing but the first operand, if no site has it as its epilogue.

        So this comes after all sites are planned.
        """
        operand = site.problem.computable
        feeder = self._writer.get(operand.buffer) if operand and inductor_config.prologue_fusion else None
        if not operand or feeder is None or feeder in self._planned or not _is_pointwise(feeder):
            return site
        inside = {site.node.get_name(), *feeder.get_operation_names()}
        outputs = feeder.get_outputs()
        private = all(user.get_name() in inside for output in outputs for user in output.users)
        if not private or any(output.get_mutations() or output.get_aliases() for output in outputs):
            return site
        if site.dynamic or site.node.is_template() or operand.buffer == site.problem.weights.buffer:
            return site
        with contextlib.suppress(Refusal):
            part = place(feeder.get_nodes(), operand)
            if part.size == operand.size:
                return dataclasses.replace(site, feeder=feeder, prologue=Prologue(operand, part))
        return site

    def _pointwise_readers(self, name: str, own: BaseSchedulerNode) -> list[BaseSchedulerNode]:
        names = {user.get_name() for user in self._scheduler.name_to_buf[name].users}
        users = {self._owner[user] for user in names & self._owner.keys()}
        readers = [
            kernel
            for kernel in users - {own, *self._planned}
            if _is_pointwise(kernel)
            and kernel.get_device() == own.get_device()
            and any(dep.name == name and hasattr(dep, "var_names") for dep in kernel.read_writes.reads)
        ]
        return sorted(readers, key=self._position.__getitem__)

    def _part(self, reader: BaseSchedulerNode, kernels: list[BaseSchedulerNode], problem: Problem) -> Part:
        names = reader.get_buffer_names() | kernels[0].get_buffer_names()
        if not inductor_config.epilogue_fusion or names & V.graph.no_fuse_buffer_names:
            raise Refusal("Inductor is set not to fuse it")
        used = {real_name(dep.name) for kernel in kernels for dep in kernel.read_writes.reads}
        for target in (name for output in reader.get_outputs() for name in output.get_mutations()):
            if target in used or target not in V.graph.graph_inputs:
                raise Refusal("it overwrites memory that the kernel may still read")
        attached = kernels[0].get_buffer_names() - OrderedSet([problem.output.buffer])
        if self._waits_for(reader, kernels) or any(dep.name in attached for dep in reader.unmet_dependencies):
            raise Refusal("it also needs something that is computed from the result")
        return place(reader.get_nodes(), problem.output)

    def _waits_for(self, reader: BaseSchedulerNode, kernels: list[BaseSchedulerNode]) -> bool:
        """Whether `reader` and `kernels` are ordered other than by its reading the first one's result."""
        first = self._position[kernels[0]]
        sides = [([reader], kernels), (kernels[1:], [reader])]
        for start, goal in sides:
            pending = [
                source for kernel in start for source in self._sources(kernel) if source is not kernels[0]
            ]
            seen = set()
            while pending:
                kernel = pending.pop()
                if kernel in goal:
                    return True
                if kernel not in seen and self._position[kernel] > first:
                    seen.add(kernel)
                    pending += [
                        s for member in self._planned.get(kernel, [kernel]) for s in self._sources(member)
                    ]
        return False

    def _sources(self, kernel: BaseSchedulerNode) -> Iterator[BaseSchedulerNode]:
        return (self._writer[dep.name] for dep in kernel.unmet_dependencies if dep.name in self._writer)
