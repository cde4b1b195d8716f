"""With dynamic sizes, the graph's code chooses among the winners at each call:

if s0 >= 32:
    large_tiles.run(...)
elif s0 >= 16:
    small_tiles.run(...)
else:
    extern_kernels.mm(...)
    pointwise.run(...)

Where a merged kernel loses, the branch holds what its members would have run. A fusion group's condition,
such as that TF32 is still allowed, is a test before all others.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch._inductor import ir
from torch._inductor.codegen.common import WorkspaceArg
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import WrapperLine, pexpr
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V

from inductor_ext import _patches
from inductor_ext.codegen.template_kernel import TemplateKernel
from inductor_ext.fusion.group import FusionGroup

from .benchmark.generate import RequestCache
from .benchmark.request import BenchmarkRequest, Kernel, LibraryCall
from .choices import Choice

#: The least work for which a choice runs. None stands for stock, or for the members of a merged group.
Branch = tuple[int, Choice | None]


def thresholds(winners: Sequence[tuple[int, str | None]]) -> dict[int, int]:
    """Takes the work and the winner of each shape bucket. Maps those that start a branch to its least work.

    Two kernels of ours share the gap between their buckets. Next to stock, ours runs only as far as it was
    seen to win.
    """
    starts = {0: 0}
    for i, ((below, lower), (above, upper)) in enumerate(itertools.pairwise(winners), 1):
        if lower != upper:
            starts[i] = (
                above if lower is None else below + 1 if upper is None else math.isqrt(below * above) + 1
            )
    return starts


def chosen_at(branches: Sequence[Branch], work: int) -> Choice | None:
    return next((choice for least, choice in reversed(branches) if work >= least), None)


class Dispatch(Choice):
    """Branches by size. Inductor generates our last kernel, and plans memory for all branches."""

    def __init__(
        self, requests: RequestCache, branches: Sequence[Branch], code_at: Callable[[int], BenchmarkRequest]
    ) -> None:
        """`branches` are by rising work. `code_at` gives the code of the branch that starts at some work."""
        # If any branch takes in the producer, each branch must launch or compute it.
        ours = [(least, choice) for least, choice in reversed(branches) if choice]
        start, main = max(ours, key=lambda branch: branch[1].with_prologue)
        super().__init__(main.group, main.strategy, main.config, main.with_prologue)
        work = pexpr(main.group.work)
        calls = [
            (f"{work} >= {least}", None if least == start else code_at(least))
            for least, _ in reversed(branches)
        ]
        if main.group.condition:
            calls.insert(0, (f"not ({main.group.condition})", requests.stock))
        self.kernel_class = functools.partial(_Branching, _Branches(main.group, main.with_prologue, calls))


@dataclasses.dataclass
class _Indent(WrapperLine):
    levels: int

    def codegen(self, code: IndentedBuffer) -> None:
        code.do_indent(self.levels)


@dataclasses.dataclass(frozen=True)
class _Branches:
    group: FusionGroup
    with_producer: bool
    """Whether the group's producer belongs to the branches. Otherwise it has run before them."""
    calls: Sequence[tuple[str, BenchmarkRequest | None]]
    """The test and the code of each branch.

    The last test always holds. None is the kernel that Inductor calls.
    """

    def write(self, call_main: Callable[[], None]) -> None:
        wrapper = V.graph.wrapper_code
        for i, (test, request) in enumerate(self.calls, 1):
            wrapper.writeline(
                "else:" if i == len(self.calls) else f"elif {test}:" if i > 1 else f"if {test}:"
            )
            wrapper.writeline(_Indent(1))
            if request:
                self._call(request)
            else:
                call_main()
            wrapper.writeline(_Indent(-1))

    def _call(self, request: BenchmarkRequest) -> None:
        """Writes one branch. Our outputs are allocated by now, but stock's kernels may need more buffers."""
        wrapper, group = V.graph.wrapper_code, self.group
        ops = {op.buffer.get_name(): op.buffer for op in group.ops}
        producers = [group.producer] if group.producer else []
        kernels = [*producers * self.with_producer, *group.kernels]
        written = [name for kernel in kernels for name in kernel.get_buffer_names()]
        sums = [*group.epilogue.sums, *filter(None, [group.problem.operand_sum])]
        outputs = [*(store.buffer for store in group.epilogue.stores), *(n for s in sums for n in s.buffers)]
        # Where a kernel works in place, an output ends up in the memory of an earlier result.
        heirs = {request.home(name): name for name in outputs}
        memory = [name for name in written if name in request.buffer_names and request.home(name) == name]
        from_libraries = {call.result.buffer for call in request.library_calls if call.allocates}
        for name in (name for name in memory if name not in from_libraries and name not in outputs):
            buffer = ops.get(name) or V.graph.get_buffer(name)
            wrapper.writeline(
                _alias(buffer, heirs[name]) if name in heirs else wrapper.make_buffer_allocation(buffer)
            )
        for step in request.steps[0 if self.with_producer else len(producers) :]:
            if isinstance(step, LibraryCall):
                op = ops[step.result.buffer]
                operands = dict.fromkeys(it.get_name() for it in op.inputs if it.get_name() not in outputs)
                with _named({name: request.home(name) for name in operands if request.home(name) != name}):
                    _call_library(op, heirs.get(step.result.buffer))
            else:
                _launch(step)
        for name in memory:
            if name not in outputs:
                wrapper.writeline(f"del {name}")


@contextlib.contextmanager
def _named(homes: Mapping[str, str]) -> Iterator[None]:
    """Defines the names of results that were computed in place, for a library call that reads them."""
    wrapper = V.graph.wrapper_code
    for name, home in homes.items():
        wrapper.writeline(_alias(V.graph.get_buffer(name), home))
    yield
    for name in homes:
        wrapper.writeline(f"del {name}")


def _call_library(op: ir.ExternKernel, heir: str | None) -> None:
    """Writes a library call.

    If it allocates its result, that replaces the output `heir`, which shares memory.
    """
    wrapper = V.graph.wrapper_code
    if isinstance(op, ir.ExternKernelOut):
        wrapper.generate_extern_kernel_out(op)
        return
    if heir:
        wrapper.writeline(f"del {heir}")
    wrapper.generate_extern_kernel_alloc(op)
    if heir and heir != op.get_name():
        wrapper.writeline(_alias(V.graph.get_buffer(heir), op.get_name()))


def _alias(buffer: ir.Buffer, memory: str) -> str:
    size, stride = map(V.graph.wrapper_code.codegen_shape_tuple, (buffer.get_size(), buffer.get_stride()))
    return f"{buffer.get_name()} = reinterpret_tensor({memory}, {size}, {stride}, 0)"


def _launch(kernel: Kernel) -> None:
    name = TritonScheduling(V.graph.scheduler).define_kernel(*kernel.origin)
    generated = kernel.origin[-1]
    spaces = generated.args.workspace_args
    with _unplanned(spaces):
        V.graph.wrapper_code.generate_kernel_call(
            name,
            [*kernel.memory, *kernel.sizes, *(space.outer_name for space in spaces), *kernel.extents],
            arg_types=[
                *map(V.graph.get_dtype, kernel.memory),
                *map(type, kernel.sizes),
                *(space.dtype for space in spaces),
                *map(type, kernel.extents),
            ],
            triton_meta=generated.triton_meta,
        )


@contextlib.contextmanager
def _unplanned(workspaces: Sequence[WorkspaceArg]) -> Iterator[None]:
    """Allocates and frees workspaces inside a branch. Inductor would reuse their memory outside it."""
    wrapper = V.graph.wrapper_code
    for space in workspaces:
        wrapper.writeline(
            wrapper.make_allocation(space.outer_name, space.device, space.dtype, (space.count,), (1,))
        )
    yield
    for space in workspaces:
        wrapper.writeline(f"del {space.outer_name}")


class _Branching(TemplateKernel):
    def __init__(self, branches: _Branches, *args: Any) -> None:
        super().__init__(*args)
        self._branches = branches

    def call_kernel(self, *args: Any, **kwargs: Any) -> None:
        call = functools.partial(super().call_kernel, *args, **kwargs)
        with _patches.TEMPLATE_WORKSPACE.during(None, self):
            self._branches.write(_unplanned(self.args.workspace_args)(call))
