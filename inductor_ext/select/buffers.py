"""Random tensors that stand in for a graph's buffers. The user's tensors and random state are not touched."""

import math
import zlib
from collections.abc import Callable, Collection

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from inductor_ext._compat import hint
from inductor_ext.templates.parts.maths import FLOATS

Fill = Callable[[torch.Tensor, torch.Generator], object]


class Buffers(dict[str, torch.Tensor]):
    """Flat memory by buffer name, made on first use. The same name gets the same values every time."""

    def __init__(self, fill: Fill, positive: Collection[str], outputs: Collection[str] = ()) -> None:
        """A variance must be `positive`, or the result is NaNs, which show nothing."""
        super().__init__()
        self._fill, self._positive, self._outputs = fill, positive, outputs

    def __missing__(self, name: str) -> torch.Tensor:
        if real_name := V.graph.scheduler.mutation_real_name.get(name):
            return self[real_name]
        layout = V.graph.get_buffer(name).get_layout()
        length = hint(layout.storage_size())
        generator = torch.Generator(layout.device).manual_seed(zlib.crc32(name.encode()))
        if layout.dtype.is_floating_point:
            dtype = layout.dtype if layout.dtype in FLOATS else torch.float16
            memory = torch.full((length,), math.nan, dtype=dtype, device=layout.device)
            if name not in self._outputs:
                self._fill(memory, generator)
            if name in self._positive:
                memory.abs_().add_(0.25)
        else:
            memory = torch.empty(length, dtype=torch.uint8, device=layout.device).random_(
                2, generator=generator
            )
        return self.setdefault(name, memory.to(layout.dtype))

    def view(self, node: ir.IRNode) -> torch.Tensor:
        layout = node.get_layout()
        size, stride = ([hint(value) for value in values] for values in (layout.size, layout.stride))
        return self[node.get_name()].as_strided(size, stride, hint(layout.offset))

    def with_copy_of(self, name: str) -> "Buffers":
        """The same memory, apart from one buffer."""
        other = Buffers(self._fill, self._positive, self._outputs)
        other.update({**self, name: self[name].clone()})
        return other


def lifelike(depth: int) -> Fill:
    """Normal values whose sums of `depth` products have a spread of 1. A GPU's clock depends on the data."""
    return lambda memory, generator: memory.normal_(0, depth**-0.25, generator=generator)


def exactly_summable(depth: int) -> Fill:
    """Quarters, few enough that sums of `depth` products are exact in bfloat16, in any order."""
    share = min(0.6, 20 / math.sqrt(depth))
    reach = 0.5 / (1 - share)
    return lambda memory, generator: memory.uniform_(-reach, reach, generator=generator).round_().mul_(0.25)
