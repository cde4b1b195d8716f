"""Finds each op's site in a schedule."""

import contextlib
import dataclasses
from collections.abc import Sequence

from torch._inductor import ir
from torch._inductor.scheduler import BaseSchedulerNode
from torch.utils._ordered_set import OrderedSet

from inductor_ext import _switches
from inductor_ext._failure import Refusal
from inductor_ext.problem.base import Problem
from inductor_ext.problem.epilogue import Epilogue
from inductor_ext.problem.indexing import Part, place
from inductor_ext.problem.prologue import Prologue

from .group import Site
from .origins import op_names
from .pending import Entry
from .schedule import Schedule, require_fusible

_MOST_PROLOGUE_LOADS = 12  # of whole blocks. A 3x3 pooling has 9. Many more spill, and are slow to build.


def plan(schedule: Schedule, name: str, entry: Entry) -> Site:
    """Raises `Refusal` if no template can take the op.

    Sites must be planned from the last to the first. A kernel that reads two results then goes to the
    later one, and needs neither to be moved.
    """
    if not _switches.allows_triton(entry.convolves):
        raise Refusal("TRITON is not in Inductor's list of back ends for it")
    own = schedule.writer[name]
    node, *attached = own.get_nodes()
    stock_kernel = isinstance(node.node, ir.ExternKernelOut | ir.ExternKernelAlloc | ir.TritonTemplateBuffer)
    if name not in node.get_buffer_names() or not stock_kernel or any(n.is_reduction() for n in attached):
        raise Refusal("max-autotune chose a kernel that cannot be raced")
    if any(output.get_mutations() for n in attached for output in n.get_outputs()):
        raise Refusal("max-autotune has fused an update in place into it")
    problem = entry.problem(node.node.inputs, node.node)
    kernels, parts, refusals = [own], [place(attached, problem.output)] if attached else [], {}
    for reader in schedule.pointwise_readers(name):
        try:
            parts.append(_part(schedule, reader, kernels, problem))
            kernels.append(reader)
        except Refusal as refusal:
            refusals[f"fusing {'+'.join(op_names(reader.get_nodes(), node)) or 'a copy'}"] = str(refusal)
    schedule.claim(kernels)
    epilogue = Epilogue.of(problem.output, parts, schedule.unneeded(kernels))
    return Site(entry, node, tuple(kernels), problem, epilogue, refusals)


def with_prologue(schedule: Schedule, site: Site) -> Site:
    """Adds the kernel that computes nothing but the first operand, if no site has it as its epilogue.

    So this comes after all sites are planned.
    """
    operand = site.problem.computable
    if (
        not operand
        or site.dynamic
        or site.node.is_template()
        or operand.buffer == site.problem.weights.buffer
    ):
        return site
    feeder = schedule.private_feeder(operand.buffer, site.node)
    if feeder and schedule.can_be_one([feeder, *site.kernels]):
        with contextlib.suppress(Refusal):
            part = place(feeder.get_nodes(), operand)
            prologue = Prologue(operand, part)
            if part.size == operand.size and len(prologue.work.tile_loads) <= _MOST_PROLOGUE_LOADS:
                schedule.claim([*site.kernels, feeder])
                return dataclasses.replace(site, feeder=feeder, prologue=prologue)
    return site


def _part(
    schedule: Schedule, reader: BaseSchedulerNode, kernels: list[BaseSchedulerNode], problem: Problem
) -> Part:
    own, *others = kernels
    require_fusible([own, reader])
    # Even an input that the op does not read may share its memory with an operand in a later call.
    if any(output.get_mutations() for output in reader.get_outputs()):
        raise Refusal("it overwrites memory that the kernel may still read")
    attached = own.get_buffer_names() - OrderedSet([problem.output.buffer])
    reads_more = any(dep.name in attached for dep in reader.unmet_dependencies)
    if reads_more or {*others} & {*schedule.sources(reader)} or not schedule.can_be_one([*kernels, reader]):
        raise Refusal("it also needs something that is computed from the result")
    return place(reader.get_nodes(), problem.output)


def crowd_the_cache(sites: Sequence[Site]) -> bool:
    """Whether their weights are twice what L2 holds, or more."""
    weights = {w for site in sites if site.weights_are_cold for w in site.problem.all_weights}
    return bool(weights) and sum(w.bytes for w in weights) >= 2 * sites[0].problem.device.l2_bytes
