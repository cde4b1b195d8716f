"""Pointwise code that computes a template's first operand, run on each block as it is loaded."""

import dataclasses
import functools

from .epilogue import Access, Epilogue
from .indexing import EpilogueRegion
from .matrix import Matrix


@dataclasses.dataclass(frozen=True)
class Prologue:
    operand: Matrix
    """What the code would write. Its columns are the product's K."""
    region: EpilogueRegion
    source: Matrix | None = None
    """A product that the template computes first, and the code reads."""
    kept: tuple[str, ...] = ()
    """Those of its buffers that other kernels need. The first program stores them, and holds them whole."""
    earlier: "Prologue | None" = None
    """The code that computes the first operand of `source`, if that is in no buffer either."""

    @property
    def buffers(self) -> set[str]:
        """The names of its buffers, of which only the `kept` reach memory."""
        written = {name for placed in self.region.nodes for name in placed.node.get_buffer_names()}
        written |= self.earlier.buffers if self.earlier else set()
        return written | ({self.source.buffer} if self.source else set())

    @property
    def loads(self) -> tuple[Access, ...]:
        return self.work.loads + (self.earlier.loads if self.earlier else ())

    @functools.cached_property
    def work(self) -> Epilogue:
        """What it reads and computes, in the form of an epilogue."""
        return Epilogue.of(self.source or self.operand, [self.region], unneeded=[])
