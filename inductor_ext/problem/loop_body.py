"""What some of Inductor's pointwise code reads, computes and writes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy
from torch._inductor.ops_handler import MockHandler, WrapperHandler
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from inductor_ext._failure import Unsupported

from .matrix import COLS, ROWS

_BOTH = "cr"


@dataclasses.dataclass(frozen=True)
class PlacedNode:
    node: SchedulerNode
    indices: tuple[sympy.Expr, ...]
    """The node's loop variables, those of a reduction last, in terms of the template's coordinates."""

    def run(self) -> None:
        """Runs the node's body under the current ops handler."""
        kept = len(self.node.get_ranges()[0])
        self.node._body(list(self.indices[:kept]), list(self.indices[kept:]))


class Trace(WrapperHandler):
    """An ops handler that lists what nodes load, compute and store, without generating code."""

    def __init__(self) -> None:
        super().__init__(MockHandler())
        self.ops: list[str] = []
        self.ops_per_element: list[str] = []
        """`ops` without those whose value is the same for every row, or for every column."""
        self.loads: list[tuple[str, sympy.Expr]] = []
        self.stores: dict[str, sympy.Expr] = {}

    @staticmethod
    def of(placed_nodes: Sequence[PlacedNode]) -> "Trace":
        trace = Trace()
        with V.set_ops_handler(trace):
            for placed in placed_nodes:
                placed.run()
        return trace

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.ops.append(name)
        if name == "load":
            self.loads.append((args[0], args[1]))
        elif name in ("store", "store_reduction"):
            if any(args[3:]) or kwargs.get("mode"):
                raise Unsupported("it accumulates with atomics")
            self.stores[args[0]] = args[1]
        # A bare name for every operand, or the mock's nested strings would grow exponentially.
        result = super()._default(name, args, kwargs)
        axes = "".join(sorted({axis for operand in tree_leaves(args) for axis in _axes(operand)}))
        self.ops_per_element += [name] * (axes == _BOTH)
        if name == "reduction":
            return "@r" if args[2] == "sum" else ("@r",) * 3
        return f"@{axes}" if isinstance(result, str) else result


def _axes(operand: Any) -> str:
    """Says along which axes an operand varies: "c" for columns, "r" for rows, both or neither."""
    if isinstance(operand, sympy.Expr):
        return "c" * operand.has(COLS) + "r" * operand.has(ROWS)
    if isinstance(operand, str) and operand.startswith("@"):
        return operand[1:]
    return _BOTH if callable(operand) else ""
