"""Estimates what fusing a prologue saves."""

import sympy
from torch._inductor.virtualized import V

from inductor_ext._sizes import hint
from inductor_ext.problem.device import Device
from inductor_ext.problem.matrix import Matrix
from inductor_ext.problem.prologue import Prologue

from ..base import Config
from . import arch


def surely_saves(prologue: Prologue, config: Config, output: Matrix) -> bool:
    """Whether fusing the prologue is sure to gain, so that it can be chosen without timing.

    It is not if it runs again for many columns of tiles, or reads a factor for each image and channel. Then
    it gains a little on some tiles and takes twice as long on others.
    """
    elements = hint(sympy.prod(prologue.operand.size))
    shared = any(2 * hint(V.graph.get_numel(load.buffer)) < elements for load in prologue.work.tile_loads)
    return not shared and hint(output.size[2]) <= 2 * config.constants["BLOCK_N"]


def saving(prologue: Prologue, config: Config, output: Matrix, device: Device) -> float:
    """The cycles saved against a kernel of its own. Each column of tiles runs the code again."""
    elements, work = hint(sympy.prod(prologue.operand.size)) / device.sms, prologue.work
    repeats = -(-hint(output.size[2]) // config.constants["BLOCK_N"])
    gpu = arch.of(device)
    alone = gpu.launch + elements * 2 * prologue.operand.dtype.itemsize / gpu.memory_bytes
    return alone - repeats * elements * (work.instructions + gpu.prologue_overhead) / gpu.lanes
