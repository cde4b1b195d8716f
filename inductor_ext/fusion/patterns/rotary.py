"""Rotary embedding, or any code that reads each column beside one whose number differs in a single bit.

before:  q = x @ w; q * cos + cat([-q[..., 32:], q[..., :32]], -1) * sin
after:   one kernel, whose tiles hold whole heads
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.virtualized import V

from inductor_ext._failure import Unsupported
from inductor_ext.problem.indexing import EpilogueRegion, Source, place_by_one_read, visits
from inductor_ext.problem.matrix import COLS, Matrix, simplify
from inductor_ext.templates import matmul

from ..group import FusionGroup
from ..merge import Proposal
from ..schedule import Schedule
from . import _matmul

NAME = "rotary"

_FARTHEST = 64  # columns between partners
_TESTS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne", "and_", "or_")}
_TESTS |= {"logical_and": operator.and_, "bitwise_and": operator.and_}


def propose(group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule) -> Proposal | None:
    problem = _matmul.single(group)
    if not problem or not problem.n.is_number or problem.output.stride[2] != 1:
        return None
    for reader in schedule.pointwise_readers(problem.output.buffer):
        reads = list(visits(reader.get_nodes(), problem.output.buffer))
        # A gate also reads the result twice, but has half as many elements.
        if len(reads) > 1 and (sympy.prod(reads[0].sizes) - sympy.prod(problem.output.size)).expand() == 0:
            region = _with_partners(place_by_one_read(reader.get_nodes(), problem.output), problem.output)
            return Proposal(
                [group], problem, [*group.epilogue.regions, region], matmul.WIDENED, after=[reader]
            )
    return None


def _with_partners(region: EpilogueRegion, output: Matrix) -> EpilogueRegion:
    with V.set_ops_handler(reads := _Distances(output)):
        for placed in region.nodes:
            placed.run()
    sources = {}
    for index, distances in reads.by_index.items():
        distance, *others = distances or {0}
        if others or distance & (distance - 1) or not 0 <= distance <= _FARTHEST:
            raise Unsupported("the columns that it reads together do not pair up within a tile")
        sources[output.buffer, index] = Source(partner=distance)
    return dataclasses.replace(region, sources=sources)


class _Distances(DefaultHandler):
    """Runs the index arithmetic. A value is a list by column, or None if it depends on more than that."""

    def __init__(self, output: Matrix) -> None:
        self._output, self._columns = output, range(int(output.size[2]))
        self._reading = [True for _ in self._columns]
        self.by_index: dict[sympy.Expr, set[int]] = {}
        """For each index at which the result is read, the bits in which its column differs from the own one.
        """

    def index_expr(self, index: sympy.Expr, dtype: Any) -> list[int] | None:
        index = simplify(index, self._output.size).expand()
        if index.free_symbols - {COLS}:
            return None
        return list(map(eval(f"lambda {COLS}: {pexpr(index)}"), self._columns))

    def constant(self, value: Any, dtype: Any) -> list[Any]:
        return [value for _ in self._columns]

    def masked(self, mask: list[bool] | None, body: Callable[[], Any], other: Any) -> None:
        outer = self._reading
        self._reading = list(map(operator.and_, outer, mask or outer))
        body()
        self._reading = outer

    def load(self, name: str, index: sympy.Expr) -> None:
        if name == self._output.buffer:
            read = self.index_expr(index - self._output.index + COLS, None)
            if read is None:
                raise Unsupported("it reads the result in more than one row")
            taken = zip(self._columns, read, self._reading, strict=True)
            self.by_index.setdefault(index, set()).update(own ^ other for own, other, used in taken if used)

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[bool] | None:
        known = name in _TESTS and all(isinstance(arg, list) for arg in args)
        return list(map(_TESTS[name], *args)) if known else None
