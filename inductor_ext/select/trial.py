"""Kernels generated and built ahead of the graph, so that they can be run on their own."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir, metrics
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CodeCacheFuture
from torch._inductor.codegen.common import InplacedBuffer, TensorArg, WorkspaceArg
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.triton_utils import should_unwrap_unspec_arg
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.select_algorithm import TritonTemplateKernel, extern_kernels
from torch._inductor.triton_bundler import TritonBundler
from torch._inductor.utils import Placeholder
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from inductor_ext._compat import hint

from .buffers import Buffers
from .rank import Choice
from .site import Site
from .timer import Launch

_NAME = "triton_"


@dataclasses.dataclass(frozen=True)
class Kernel:
    source: str
    tensors: tuple[str, ...]
    sizes: tuple[int, ...]
    workspaces: tuple[WorkspaceArg, ...]
    extents: tuple[int, ...]
    """The last arguments: a template's grid, or the sizes of a pointwise kernel's loops."""
    overwrites: Mapping[str, str]
    """Each output that takes an input's memory, with that input."""

    def bind(self, built: Any, buffers: Buffers) -> Launch:
        tensors = [buffers[self.overwrites.get(name, name)] for name in self.tensors]
        by_value = map(should_unwrap_unspec_arg, self.tensors)
        arguments = [
            tensor.item() if unwrap else tensor for tensor, unwrap in zip(tensors, by_value, strict=True)
        ]
        scratch = [torch.zeros(hint(w.count), dtype=w.dtype, device=w.device) for w in self.workspaces]
        stream = torch.cuda.current_stream().cuda_stream
        return functools.partial(built.run, *arguments, *self.sizes, *scratch, *self.extents, stream=stream)


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to compute a site."""

    name: str
    kernels: tuple[Kernel, ...]
    vendor_call: Any = None
    """The IR node of a library call that runs before the kernels."""
    feeders: tuple[Kernel, ...] = ()
    """They run first of all."""

    @property
    def all_kernels(self) -> tuple[Kernel, ...]:
        return self.feeders + self.kernels

    def bind(self, built: Mapping[str, Any], buffers: Buffers) -> Launch:
        for feeder in self.feeders:
            buffers.update({name: buffers[source] for name, source in feeder.overwrites.items()})
        launches = [kernel.bind(built[kernel.source], buffers) for kernel in self.kernels]
        if self.vendor_call is not None:
            launches.insert(0, _library_call(self.vendor_call, buffers))
        launches[:0] = [feeder.bind(built[feeder.source], buffers) for feeder in self.feeders]
        return lambda: [launch() for launch in launches]

    def home(self, name: str) -> str:
        """The buffer in whose memory the output `name` ends up."""
        return next((kernel.overwrites[name] for kernel in self.kernels if name in kernel.overwrites), name)


def _library_call(node: ir.ExternKernel, buffers: Buffers) -> Launch:
    function = getattr(extern_kernels, node.python_kernel_name.removeprefix("extern_kernels."))
    call = functools.partial(function, *map(buffers.view, node.inputs), **node.kwargs)
    if isinstance(node, ir.ExternKernelOut):
        return functools.partial(call, out=buffers.view(node))
    # The library allocates the result. The last one is freed first, so that it gets the same memory.
    memory = buffers[node.get_name()]
    return lambda: memory.set_().set_(call().untyped_storage())


def ours(choice: Choice) -> Contender:
    site = choice.site
    with _Generator.session(site) as generator:
        feeders = (generator.pointwise(site.feeder),) if site.feeder and not choice.with_prologue else ()
        kernel = generator.template(choice.make_kernel_render, site.node, [])
        return Contender(choice.name, (kernel,), feeders=feeders)


def stock(site: Site) -> Contender:
    own, *readers = site.kernels
    with _Generator.session(site) as generator:
        kernels = tuple(map(generator.pointwise, readers))
        if not site.node.is_template():
            feeders = (generator.pointwise(site.feeder),) if site.feeder else ()
            return Contender(site.stock_name, kernels, site.buffer, feeders)
        first = generator.template(site.buffer.make_kernel_render, site.node, own.get_nodes()[1:])
        return Contender(site.stock_name, (first, *kernels))


def build(sources: Iterable[str]) -> dict[str, Any]:
    """Compile side by side. Gives each source's kernel, or the exception that it raised."""

    def attempt(step: Callable[..., Any], *args: Any) -> Any:
        try:
            return step(*args)
        except Exception as error:
            return error

    AsyncCompile.wait_pool_ready()
    started = {source: attempt(AsyncCompile().triton, _NAME, source) for source in dict.fromkeys(sources)}
    return {
        source: attempt(future.result) if isinstance(future, CodeCacheFuture) else future
        for source, future in started.items()
    }


def unbundled() -> contextlib.AbstractContextManager[Any]:
    """Keeps trial kernels out of the graph's cache entry."""
    return mock.patch.multiple(TritonBundler, _entries=None, _static_autotuners=None)


class _Generated(Exception):
    """Stops the generation of a kernel before it reaches the wrapper."""


class _Generator(TritonScheduling):
    """Generates kernels as the graph's own backend would, and leaves no trace in the graph."""

    @classmethod
    @contextlib.contextmanager
    def session(cls, site: Site) -> Iterator["_Generator"]:
        scheduler = site.node.scheduler
        with (
            mock.patch.object(V.graph, "current_device", site.node.get_device()),
            mock.patch.object(V.graph.wrapper_code, "ensure_size_computed", lambda size: None),
            mock.patch.object(scheduler, "removed_ops", OrderedSet(), create=True),
            mock.patch.object(metrics, "generated_kernel_count", 0),
            inductor_config.patch({"benchmark_kernel": False, "triton.multi_kernel": 0}),
        ):
            yield cls(scheduler)

    def define_kernel(self, source: str, schedule: Any, kernel: Any) -> str:
        raise _Generated(source, kernel)

    def pointwise(self, node: BaseSchedulerNode) -> Kernel:
        try:
            self.codegen_node(node)
        except _Generated as generated:
            source, kernel = generated.args
        return _describe(source, kernel, [tree.numel for tree in kernel.active_range_trees()])

    def template(self, make: Callable[..., Any], node: BaseSchedulerNode, epilogue: list[Any]) -> Kernel:
        kernel: TritonTemplateKernel
        kernel, render = make(node.node, hint_override=None)
        source = self._codegen_single_template(kernel, render, node, epilogue, [], only_gen_src_code=True)
        return _describe(source, kernel, kernel.additional_call_args_and_types()[0])


def _describe(source: str, kernel: Any, extents: Iterable[Any]) -> Kernel:
    for placeholder in (Placeholder.KERNEL_NAME, Placeholder.DESCRIPTIVE_NAME):
        source = source.replace(str(placeholder), _NAME)
    with V.set_kernel_handler(kernel):
        signature = kernel.args.python_argdefs()[2]
    shared = [buffer for buffer in kernel.args.inplace_buffers.values() if isinstance(buffer, InplacedBuffer)]
    return Kernel(
        source,
        tensors=tuple(argument.buffer for argument in signature if isinstance(argument, TensorArg)),
        sizes=tuple(map(hint, kernel.args.sizevars)),
        workspaces=tuple(kernel.args.workspace_args),
        extents=tuple(map(hint, extents)),
        overwrites={buffer.other_names[-1]: buffer.other_names[0] for buffer in shared},
    )
