"""The gather of each expert's tokens, in the grouped product that reads them.

before:  rows = tokens[order // k].masked_fill(unused, 0); grouped_mm(rows, w, offsets)
after:   one kernel, which reads each row where it lies
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config as inductor_config
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from inductor_ext.problem.epilogue import Access
from inductor_ext.problem.gather import Gather
from inductor_ext.problem.indexing import EpilogueRegion, place_by, visits
from inductor_ext.problem.matrix import ROWS, Matrix
from inductor_ext.templates.matmul import Problem, pingpong, tensor_core

from ..group import FusionGroup
from ..merge import Proposal
from ..schedule import Schedule

NAME = "gather"

_PICKED = sympy.Symbol("picked", integer=True, nonnegative=True)
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


@dataclasses.dataclass(frozen=True)
class _Op:
    name: str
    args: tuple[Any, ...]


class _Expression(DefaultHandler):
    """Turns a node's code into trees of `_Op`."""

    def __init__(self) -> None:
        self.stored: list[_Op] = []
        self.indices: list[tuple[_Op, sympy.Expr]] = []
        """Each value that is used as an index, with the size of its dimension."""

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Op:
        if name == "store":
            self.stored.append(args[2])
        return _Op(name, args)

    def indirect_indexing(self, x: _Op, size: Any, check: bool = True, wrap_neg: bool = True) -> sympy.Symbol:
        self.indices.append((x, size))
        return _PICKED


def propose(group: FusionGroup, earlier: Sequence[FusionGroup], schedule: Schedule) -> Proposal | None:
    problem = group.problem
    if type(problem) is not Problem or not problem.offsets or not inductor_config.prologue_fusion:
        return None
    producer = schedule.writer.get(problem.a.buffer)
    if not (producer and schedule.is_free(producer) and not producer.is_reduction()):
        return None
    node, *others = producer.get_nodes()
    if others or not node._body.indirect_vars:
        return None
    read_again = any(load.buffer == problem.a.buffer for load in group.epilogue.loads)
    if read_again or problem.a.buffer not in schedule.unneeded([producer, *group.kernels]):
        return None
    if not (gather := _parse(node, problem.a)):
        return None
    gathering, strategies = dataclasses.replace(problem, gather=gather), (tensor_core, pingpong)
    return Proposal(
        [group], gathering, group.epilogue.regions, strategies, before=[producer], needs_timing=True
    )


def _parse(node: SchedulerNode, operand: Matrix) -> Gather | None:
    """What the node does to make `operand`, if that is nothing but a gather of whole rows."""
    region = place_by(next(visits([node], operand.buffer)), [node], operand, head=0, indirect=True)
    with V.set_ops_handler(code := _Expression()):
        region.nodes[0].run()
    if region.size != operand.size or len(code.indices) != 1:
        return None
    ((index, count),), (value,), zeroed = code.indices, code.stored, None
    match value:
        case _Op("where", (condition, _Op("constant", (0, _)), otherwise)):
            value, zeroed = otherwise, _test(condition, region)
            if not zeroed:
                return None
    divisor = 1
    match index:
        case _Op("floordiv", (dividend, _Op("constant", (int(constant), _)))) if constant > 0:
            index, divisor = dividend, constant
    source, picks = _rows(value, count, operand), _column(index, region)
    if not (source and picks and picks.dtype in (torch.int32, torch.int64)):
        return None
    return Gather(source, picks, divisor, *zeroed or ())


def _rows(value: _Op, count: sympy.Expr, operand: Matrix) -> Matrix | None:
    """The matrix of `count` rows whose picked row `value` loads, if its rows are aligned."""
    if value.name != "load" or value.args[1].has(ROWS):
        return None
    size = (operand.size[0], count, operand.size[2])
    region = EpilogueRegion((), 0, size)
    source = Access.of(value.args[0], value.args[1].subs(_PICKED, ROWS), region).as_matrix()
    fits = source and source.dtype == operand.dtype and source.stride[2] == 1 and not source.why_not_tma()
    return source if fits else None


def _column(value: _Op, region: EpilogueRegion) -> Matrix | None:
    """The integers or booleans that `value` loads, if it loads one for each row."""
    if value.name != "load" or value.args[1].has(_PICKED):
        return None
    column = Access.of(value.args[0], value.args[1], region).as_matrix()
    if not column or column.stride[2] != 0 or column.dtype.is_floating_point:
        return None
    return column.columns(0, sympy.S.One)


def _test(condition: _Op, region: EpilogueRegion) -> tuple[Matrix, str] | None:
    test = "!= 0"
    match condition:
        case _Op(name, (tested, _Op("constant", (int(constant), _)))) if name in _COMPARISONS:
            condition, test = tested, f"{_COMPARISONS[name]} {constant}"
    column = _column(condition, region)
    return (column, test) if column else None
