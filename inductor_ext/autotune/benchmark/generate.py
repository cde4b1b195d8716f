"""Generates a fusion group's kernels ahead of the graph, so that they can be run on their own."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import sympy
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.codegen.common import InplacedBuffer, TensorArg
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.triton_utils import should_unwrap_unspec_arg
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.select_algorithm import TritonTemplateKernel
from torch._inductor.utils import Placeholder
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet
from torch.utils._pytree import tree_map_only

from inductor_ext import _failure, _patches, _target
from inductor_ext._sizes import hint, plain
from inductor_ext.fusion.group import FusionGroup
from inductor_ext.problem.tensor import real_name

from ..choices import Choice
from . import precompile, spans
from .inputs import Block, View
from .request import BenchmarkRequest, Kernel, LibraryCall

_UNTUNED = {"triton.autotune_pointwise": False}
_WORTH_LEAVING_OUT = 1 << 18  # elements of a buffer that no op touches


class RequestCache:
    """Generates the code of stock and of each choice for one fusion group, once for all sizes."""

    def __init__(self, group: FusionGroup) -> None:
        self.group = group
        self._ours: dict[str, BenchmarkRequest] = {}
        self.refusals: dict[str, str] = {}
        """Why choices could not be generated, by name."""

    @functools.cached_property
    def stock(self) -> BenchmarkRequest:
        return stock(self.group)

    def of(self, choice: Choice) -> BenchmarkRequest:
        if choice.name not in self._ours:
            self._ours[choice.name] = ours(choice)
        return self._ours[choice.name]

    def can_generate(self, choice: Choice) -> bool:
        if choice.name not in self.refusals:
            try:
                self.of(choice)
            except Exception as error:
                self.refusals[choice.name] = _failure.fallback_reason(error, "generating it")
        return choice.name not in self.refusals


def ours(choice: Choice) -> BenchmarkRequest:
    group = choice.group
    with _Generator.session(group) as generator:
        producers = (
            [generator.pointwise(group.producer)] if group.producer and not choice.with_prologue else []
        )
        return BenchmarkRequest.of(
            choice.name, [*producers, generator.template(choice.make_kernel_render, group.node, [])]
        )


def stock(group: FusionGroup) -> BenchmarkRequest:
    if group.members:
        return apart(group, group.stock_name, list(map(stock, group.members)))
    own, *readers = group.kernels
    with _Generator.session(group) as generator:
        kernels = list(map(generator.pointwise, readers))
        if not group.node.is_template():
            producers = [generator.pointwise(group.producer)] if group.producer else []
            return BenchmarkRequest.of(group.stock_name, [*producers, library_call(group.buffer), *kernels])
        first = generator.template(group.buffer.make_kernel_render, group.node, own.get_nodes()[1:])
        return BenchmarkRequest.of(group.stock_name, [first, *kernels])


def apart(group: FusionGroup, name: str, members: Sequence[BenchmarkRequest]) -> BenchmarkRequest:
    """Joins the requests for the members of a merged group, with stock's kernels for the rest of it."""
    with _Generator.session(group) as generator:
        before, after = (list(map(generator.pointwise, kernels)) for kernels in (group.before, group.after))
    return BenchmarkRequest.of(
        name, [*before, *(step for member in members for step in member.steps), *after]
    )


def view(node: ir.IRNode) -> View:
    layout = node.get_layout()
    return View(real_name(node.get_name()), tuple(layout.size), tuple(layout.stride), layout.offset)


def blocks(group: FusionGroup, *requests: BenchmarkRequest) -> dict[str, Block]:
    names = sorted(set().union(*(request.buffer_names for request in requests)))
    layouts = {name: V.graph.get_buffer(name).get_layout() for name in names}
    rising = (
        {real_name(group.problem.offsets.buffer): group.problem.output.size[1]}
        if group.problem.offsets
        else {}
    )
    found = {
        name: Block(at.storage_size(), at.dtype, str(at.device), rising.get(name))
        for name, at in layouts.items()
    }
    if gather := group.problem.gather:
        picks = real_name(gather.picks.buffer)
        found[picks] = dataclasses.replace(found[picks], below=gather.source.size[1] * gather.divisor)
    reused = {
        name for request in requests for kernel in request.kernels for name in kernel.overwrites.values()
    }
    for name, (start, end) in spans.of(group).items():
        if (
            name in found
            and name not in reused
            and hint(found[name].length) - (end - start) >= _WORTH_LEAVING_OUT
        ):
            found[name] = dataclasses.replace(found[name], length=sympy.Integer(end - start), start=start)
    return found


def library_call(node: ir.ExternKernel) -> LibraryCall:
    function = node.python_kernel_name.removeprefix("extern_kernels.")
    allocates = not isinstance(node, ir.ExternKernelOut)
    options = tree_map_only(sympy.Expr, hint, dict(node.kwargs))  # stock leaves a dilation symbolic
    return LibraryCall(function, tuple(map(view, node.inputs)), options, view(node), allocates)


class _Generated(Exception):
    """Stops the generation of a kernel before it reaches the wrapper."""


class _Generator(TritonScheduling):
    """Generates kernels as the graph's own backend would, and leaves no trace in the graph."""

    @classmethod
    @contextlib.contextmanager
    def session(cls, group: FusionGroup) -> Iterator["_Generator"]:
        scheduler = group.node.scheduler
        # As one branch of several, stock must leave its inputs alone, since their memory is planned for all.
        readers = [*group.kernels, *filter(None, [group.producer])]
        reads = OrderedSet(dep.name for kernel in readers for dep in kernel.read_writes.reads)
        inputs = reads - OrderedSet(name for kernel in group.kernels for name in kernel.get_buffer_names())
        spared = V.graph.never_reuse_buffers | (inputs if group.may_branch else OrderedSet())
        with (
            _patches.NEVER_REUSED.during(spared, V.graph),
            _patches.CURRENT_DEVICE.during(group.node.get_device(), V.graph),
            _patches.COMPUTE_SIZE.during(lambda size: None, V.graph.wrapper_code),
            _patches.REMOVED_OPS.during(OrderedSet(), scheduler),
            _patches.KERNEL_COUNT.during(0),
            inductor_config.patch({"benchmark_kernel": False, "triton.multi_kernel": 0}),
            inductor_config.patch({} if _target.may_time() else _UNTUNED),
        ):
            yield cls(scheduler)

    def define_kernel(self, source: str, schedule: Any, kernel: Any) -> str:
        raise _Generated(source, schedule, kernel)

    def pointwise(self, node: BaseSchedulerNode) -> Kernel:
        try:
            self.codegen_node(node)
        except _Generated as generated:
            source, schedule, kernel = generated.args
        return _describe(source, schedule, kernel, [tree.numel for tree in kernel.active_range_trees()])

    def template(self, make: Callable[..., Any], node: BaseSchedulerNode, epilogue: list[Any]) -> Kernel:
        kernel: TritonTemplateKernel
        kernel, render = make(node.node, hint_override=None)
        source = self._codegen_single_template(kernel, render, node, epilogue, [], only_gen_src_code=True)
        return _describe(source, [node, *epilogue], kernel, kernel.additional_call_args_and_types()[0])


def _describe(source: str, schedule: Any, kernel: Any, extents: Iterable[Any]) -> Kernel:
    origin = source, schedule, kernel
    for placeholder in (Placeholder.KERNEL_NAME, Placeholder.DESCRIPTIVE_NAME):
        source = source.replace(str(placeholder), precompile.NAME)
    with V.set_kernel_handler(kernel):
        signature = kernel.args.python_argdefs()[2]
    tensors = tuple(real_name(argument.buffer) for argument in signature if isinstance(argument, TensorArg))
    shared = [buffer for buffer in kernel.args.inplace_buffers.values() if isinstance(buffer, InplacedBuffer)]
    return Kernel(
        source,
        tensors,
        by_value=tuple(filter(should_unwrap_unspec_arg, tensors)),
        sizes=tuple(map(plain, kernel.args.sizevars)),
        workspaces=tuple(Block(w.count, w.dtype, str(w.device)) for w in kernel.args.workspace_args),
        extents=tuple(map(plain, extents)),
        overwrites={real_name(b.other_names[-1]): real_name(b.other_names[0]) for b in shared},
        pdl=bool(kernel.triton_meta.get("launch_pdl")),
        origin=origin,
    )
