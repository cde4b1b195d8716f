"""One way to compute a fusion group, as plain data that can be run without the graph."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch
from torch._inductor.select_algorithm import extern_kernels

from inductor_ext._sizes import hint

from .inputs import Block, Buffers, View
from .timer import Launch


@dataclasses.dataclass(frozen=True)
class Kernel:
    source: str
    tensors: tuple[str, ...]
    by_value: tuple[str, ...]
    """Those of `tensors` that are CPU scalars, and so are passed as numbers."""
    sizes: tuple[sympy.Expr, ...]
    workspaces: tuple[Block, ...]
    extents: tuple[sympy.Expr, ...]
    """The last arguments: a template's grid, or the sizes of a pointwise kernel's loops."""
    overwrites: Mapping[str, str]
    """Maps each tensor that is written in place to the one whose memory it takes."""
    pdl: bool = False
    """Whether it is launched before the kernel ahead of it has ended."""
    origin: Any = dataclasses.field(default=None, repr=False, compare=False)
    """What Inductor's `define_kernel` takes to put it into the graph's code."""

    @property
    def memory(self) -> list[str]:
        """The buffers that are passed for `tensors`."""
        return [self.overwrites.get(name, name) for name in self.tensors]

    def bind(self, built: Mapping[str, Any], buffers: Buffers) -> Launch:
        arguments: list[Any] = [
            buffers[name].item() if name in self.by_value else buffers.argument(name) for name in self.memory
        ]
        arguments += map(hint, self.sizes)
        arguments += [torch.zeros(hint(w.length), dtype=w.dtype, device=w.device) for w in self.workspaces]
        arguments += map(hint, self.extents)
        stream = torch.cuda.current_stream().cuda_stream
        return functools.partial(built[self.source].run, *arguments, stream=stream)


@dataclasses.dataclass(frozen=True)
class LibraryCall:
    function: str
    operands: tuple[View, ...]
    options: Mapping[str, Any]
    result: View
    allocates: bool
    """Whether the library makes the result, or takes it as `out`."""
    follows_one_that_allocates: bool = False
    """Whether an operand lies in memory that an earlier call makes, and so may move with each launch."""

    def bind(self, built: Mapping[str, Any], buffers: Buffers) -> Launch:
        function = functools.partial(getattr(extern_kernels, self.function), **self.options)
        if self.follows_one_that_allocates:
            call = functools.partial(_with_new_views, function, list(map(buffers.viewer, self.operands)))
        else:
            call = functools.partial(function, *map(buffers.view, self.operands))
        if not self.allocates:
            return functools.partial(call, out=buffers.view(self.result))
        # The last result is freed first, so that the next gets the same memory.
        memory = buffers[self.result.buffer]
        return lambda: memory.set_().set_(call().untyped_storage())


def _with_new_views(function: Callable[..., Any], viewers: Iterable[Callable[[], Any]], **out: Any) -> Any:
    return function(*(view() for view in viewers), **out)


@dataclasses.dataclass(frozen=True)
class BenchmarkRequest:
    name: str
    steps: tuple[Kernel | LibraryCall, ...]

    @staticmethod
    def of(name: str, steps: Iterable[Kernel | LibraryCall]) -> "BenchmarkRequest":
        """Makes a request of the steps. Where one works in place, later ones read its result from there."""
        homes: dict[str, str] = {}
        made: set[str] = set()
        moved: list[Kernel | LibraryCall] = []
        for step in steps:
            if isinstance(step, Kernel):
                homes |= {output: homes.get(source, source) for output, source in step.overwrites.items()}
                moved.append(
                    dataclasses.replace(step, overwrites={n: homes[n] for n in step.tensors if n in homes})
                )
            else:
                views = [dataclasses.replace(v, buffer=homes.get(v.buffer, v.buffer)) for v in step.operands]
                follows = any(view.buffer in made for view in views)
                moved.append(
                    dataclasses.replace(step, operands=(*views,), follows_one_that_allocates=follows)
                )
                made |= {step.result.buffer} if step.allocates else set()
        return BenchmarkRequest(name, tuple(moved))

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def library_calls(self) -> list[LibraryCall]:
        return [step for step in self.steps if isinstance(step, LibraryCall)]

    @property
    def sources(self) -> list[str]:
        return [kernel.source for kernel in self.kernels]

    @property
    def buffer_names(self) -> set[str]:
        names = {view.buffer for call in self.library_calls for view in (*call.operands, call.result)}
        return names.union(*({*kernel.tensors, *kernel.memory} for kernel in self.kernels))

    def bind(self, built: Mapping[str, Any], buffers: Buffers) -> Launch:
        launches = [step.bind(built, buffers) for step in self.steps]
        return lambda: [launch() for launch in launches]

    def home(self, name: str) -> str:
        """The buffer in whose memory the output `name` ends up."""
        return next((kernel.overwrites[name] for kernel in self.kernels if name in kernel.overwrites), name)

    def at_home(self, output: View) -> View:
        return dataclasses.replace(output, buffer=self.home(output.buffer))
