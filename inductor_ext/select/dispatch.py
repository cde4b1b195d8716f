"""With dynamic sizes, the graph's code chooses among the winners at each call:

if s0 >= 32:
    large_tiles.run(...)
elif s0 >= 16:
    small_tiles.run(...)
else:
    extern_kernels.mm(...)
    pointwise.run(...)
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch._inductor import ir
from torch._inductor.codegen.common import WorkspaceArg
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import WrapperLine, pexpr
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V

from inductor_ext import _patches
from inductor_ext.templates.kernel import TemplateKernel

from .contender import Contender, Kernel
from .rank import Choice
from .site import Site
from .trial import Rivals


def thresholds(winners: Sequence[tuple[int, str | None]]) -> dict[int, int]:
    """From the work and the winner of each race, the races that start a branch, with the work they start at.

    Two of ours share the gap between them. Next to stock, ours runs only as far as it was seen to win.
    """
    starts = {0: 0}
    for i, ((below, lower), (above, upper)) in enumerate(itertools.pairwise(winners), 1):
        if lower != upper:
            starts[i] = (
                above if lower is None else below + 1 if upper is None else math.isqrt(below * above) + 1
            )
    return starts


class Dispatch(Choice):
    """Inductor generates the last of our kernels as the op, and so plans the memory for all branches."""

    def __init__(self, rivals: Rivals, branches: Sequence[tuple[int, Choice | None]]) -> None:
        """Each branch has the least work that it takes, in rising order. None stands for stock."""
        main = next(choice for _, choice in reversed(branches) if choice)
        super().__init__(main.site, main.strategy, main.config)
        calls = [
            (least, None if choice is main else rivals.of(choice) if choice else rivals.stock)
            for least, choice in reversed(branches)
        ]
        self.kernel_class = functools.partial(_Branching, _Branches(main.site, calls))


@dataclasses.dataclass
class _Indent(WrapperLine):
    levels: int

    def codegen(self, code: IndentedBuffer) -> None:
        code.do_indent(self.levels)


@dataclasses.dataclass(frozen=True)
class _Branches:
    site: Site
    calls: Sequence[tuple[int, Contender | None]]

    def write(self, call_main: Callable[[], None]) -> None:
        wrapper = V.graph.wrapper_code
        for i, (least, contender) in enumerate(self.calls):
            test = f"{pexpr(self.site.work)} >= {least}"
            wrapper.writeline(f"if {test}:" if i == 0 else f"elif {test}:" if least else "else:")
            wrapper.writeline(_Indent(1))
            if contender:
                self._call(contender)
            else:
                call_main()
            wrapper.writeline(_Indent(-1))

    def _call(self, contender: Contender) -> None:
        """Our outputs are allocated by now. Stock's kernels may need the bare product as well."""
        wrapper, node, library = (
            V.graph.wrapper_code,
            self.site.buffer,
            next(iter(contender.library_calls), None),
        )
        product, stored = node.get_name(), [store.buffer for store in self.site.epilogue.stores]
        heir = next((name for name in stored if name != product == contender.home(name)), None)
        extra = product in contender.buffer_names and product not in stored
        if library and library.allocates:
            if replaced := heir if extra else product:
                wrapper.writeline(f"del {replaced}")
            wrapper.generate_extern_kernel_alloc(node)
            if heir:
                wrapper.writeline(_alias(V.graph.get_buffer(heir), product))
        else:
            if extra:
                wrapper.writeline(_alias(node, heir) if heir else wrapper.make_buffer_allocation(node))
            if library:
                wrapper.generate_extern_kernel_out(node)
        for kernel in contender.kernels:
            _launch(kernel)
        if extra:
            wrapper.writeline(f"del {product}")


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
    """Inductor would hand a workspace's memory on to code that also runs when its branch has not."""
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
