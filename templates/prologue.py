"""Pointwise code that computes a template's first operand, run on each block as it is loaded."""

import dataclasses
import functools

import sympy
from torch._inductor.virtualized import V

from inductor_ext._sizes import hint

from .device import Device
from .epilogue import Epilogue
from .matmul import cost
from .matrix import Matrix
from .placement import Part
from .strategy import Config

_LOADING = 6  # instructions for each element, to bring it through registers


@dataclasses.dataclass(frozen=True)
class Prologue:
    operand: Matrix
    """What the code would write. Its columns are the product's K."""
    part: Part
    source: Matrix | None = None
    """A product that the template computes first, and the code reads."""

    @property
    def buffers(self) -> set[str]:
        """Those that never reach memory."""
        written = {name for step in self.part.steps for name in step.node.get_buffer_names()}
        return written | ({self.source.buffer} if self.source else set())

    @functools.cached_property
    def work(self) -> Epilogue:
        """What it reads and computes."""
        return Epilogue.of(self.source or self.operand, [self.part], unneeded=[])

    def surely_saves(self, config: Config, output: Matrix) -> bool:
        """Not if it runs again for many columns of tiles, or reads a factor for each image and channel.

        Then it gains a little on some tiles and takes twice as long on others, which only a race shows.
        """
        elements = hint(sympy.prod(self.operand.size))
        shared = any(2 * hint(V.graph.get_numel(load.buffer)) < elements for load in self.work.tile_loads)
        return not shared and hint(output.size[2]) <= 2 * config.constants["BLOCK_N"]

    def saving(self, config: Config, output: Matrix, device: Device) -> float:
        """Cycles, against a kernel of its own. Each column of tiles runs the code again."""
        elements, work = hint(sympy.prod(self.operand.size)) / device.sms, self.work
        repeats = -(-hint(output.size[2]) // config.constants["BLOCK_N"])
        alone = cost.LAUNCH + elements * 2 * self.operand.dtype.itemsize / cost.MEMORY_BYTES
        return alone - repeats * elements * (work.instructions + _LOADING) / cost.LANES
