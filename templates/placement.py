"""Puts pointwise code into the coordinates of the result that it reads.

Inductor indexes an epilogue by one flat number. Indexing it by (batch, row, column) shows what each
access really depends on: a per-column operand is loaded and worked on as one row, and an output that is
a plain matrix can be stored by TMA. It also lets the code walk the result in any order, or only some of
its columns, so that code behind a view, a transpose or a split fuses.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy
from torch._inductor.ops_handler import MockHandler, WrapperHandler
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from .matrix import COORDINATES, ROWS, Matrix, within
from .strategy import Refusal
from .tensor import equal, is_multiple

# Candidates are timed on random data, on which these could fault or assert. A fault ends the process.
_DATA_DEPENDENT = frozenset({"indirect_indexing", "check_bounds", "bucketize", "device_assert_async"})
_VARYING = "varying"
_WINDOW_ALIGNMENT = 64  # every strategy has a tile whose width divides this


@dataclasses.dataclass(frozen=True)
class Step:
    node: SchedulerNode
    indices: tuple[sympy.Expr, ...]
    """The node's loop variables, in terms of the template's coordinates."""


@dataclasses.dataclass(frozen=True)
class Part:
    """One of stock's pointwise kernels, on a window of the result. Its `cols` count from `start`."""

    steps: tuple[Step, ...]
    start: int
    size: tuple[sympy.Expr, ...]
    """(batch, rows, cols)"""


def place(nodes: Sequence[SchedulerNode], output: Matrix) -> Part:
    """Raises `Refusal` unless the nodes visit each element of a window once, all in the same order.

    They either read `output`, as an epilogue does, or write it, as a prologue does.
    """
    if any(free_unbacked_symbols(node.get_ranges()[0]) for node in nodes):
        raise Refusal("a size depends on the data")
    reads = [
        (node, dep)
        for node in nodes
        for dep in node.read_writes.reads_and_writes()
        if dep.name == output.buffer
    ]
    if len({dep.normalize() for _, dep in reads}) != 1:
        raise Refusal("it reads the result in more than one order")
    first = reads[0][0]
    sizes = first.get_ranges()[0]
    loops = sympy.symbols(f"loop:{len(sizes)}", integer=True, nonnegative=True)
    trace = Trace.of([Step(first, loops)])
    read = next(i for name, i in (*trace.loads, *trace.stores.items()) if name == output.buffer)
    read = sympy.expand(within(read, loops, sizes))
    window = _window(read.subs(dict.fromkeys(loops, 0)), sympy.prod(sizes), output)
    # Inductor fused these nodes on the understanding that they count through their elements in step.
    digits = list(zip(_invert(read, loops, sizes, window), sizes, strict=True))[::-1]
    steps = tuple(Step(node, tuple(_regroup(digits, node.get_ranges()[0][::-1])[::-1])) for node in nodes)
    if unsafe := _DATA_DEPENDENT.intersection(Trace.of(steps).ops):
        raise Refusal(f"it depends on the data in a way that cannot be timed safely ({min(unsafe)})")
    return Part(steps, int(window.offset - output.offset), window.size)


def _window(origin: sympy.Expr, elements: sympy.Expr, output: Matrix) -> Matrix:
    """The columns that start at address `origin` and hold `elements`, if tiles can cover just those."""
    batches, rows, cols = output.size
    start, width = (
        origin - output.offset,
        sympy.cancel(V.graph.sizevars.simplify(elements) / (batches * rows)),
    )
    static = all(value.is_Integer for value in (start, width, cols)) and output.stride[2] == 1
    if static and 0 <= start <= cols - width and start % _WINDOW_ALIGNMENT == width % _WINDOW_ALIGNMENT == 0:
        return dataclasses.replace(output, offset=origin, size=(batches, rows, width))
    return output


def _invert(
    read: sympy.Expr, loops: Sequence[sympy.Symbol], sizes: Sequence[sympy.Expr], output: Matrix
) -> list[sympy.Expr]:
    """The values of the `loops` at which `read` is the address of element (batch, rows, cols)."""
    refusal = Refusal("it does not read each element of the result exactly once")
    unsolved = {loop: (read.coeff(loop), size) for loop, size in zip(loops, sizes, strict=True) if size != 1}
    if sympy.expand(read - output.offset - sum(loop * stride for loop, (stride, _) in unsolved.items())) != 0:
        raise refusal
    solved = dict.fromkeys(loops, sympy.S.Zero)
    for stride, digits in _dense_runs(output):
        end = stride * sympy.prod(size for _, size in digits)
        chain = {}
        while not equal(stride, end):
            loop = next((loop for loop, (step, _) in unsolved.items() if equal(step, stride)), None)
            if loop is None:
                raise refusal
            chain[loop] = unsolved.pop(loop)[1]
            stride *= chain[loop]
        solved.update(zip(chain, _regroup(digits, list(chain.values())), strict=True))
    if unsolved:
        raise refusal
    return list(solved.values())


#: A number in mixed radix, as (digit, radix) from the least significant digit up.
_Digits = list[tuple[sympy.Expr, sympy.Expr]]


def _dense_runs(output: Matrix) -> list[tuple[sympy.Expr, _Digits]]:
    """The output's dimensions, joined wherever one ends where the next begins, each with its stride."""
    dimensions = [d for d in zip(output.stride, COORDINATES, output.size, strict=True) if d[2] != 1]
    dimensions.sort(key=lambda dimension: V.graph.sizevars.optimization_hint(dimension[0]))
    runs: list[tuple[sympy.Expr, _Digits]] = []
    end = sympy.S.Zero
    for stride, coordinate, size in dimensions:
        if not equal(stride, end):
            runs.append((stride, []))
        runs[-1][1].append((coordinate, size))
        end = stride * size
    return runs


def _regroup(digits: _Digits, radices: Sequence[sympy.Expr]) -> list[sympy.Expr]:
    """The same number in other radices. Digits are merged only where they must be, to keep them simple."""
    result, pending = [], list(digits)
    value, span = sympy.S.Zero, sympy.S.One
    for radix in radices:
        while pending and not (equal(span, radix) or is_multiple(span, radix)):
            digit, size = pending.pop(0)
            value, span = value + span * digit, span * size
        if equal(span, radix):
            result.append(value)
            value, span = sympy.S.Zero, sympy.S.One
        else:
            result.append(ModularIndexing(value, 1, radix))
            value, span = FloorDiv(value, radix), FloorDiv(span, radix)
    return result


class Trace(WrapperHandler):
    """Lists what some steps do, without generating code."""

    def __init__(self) -> None:
        super().__init__(MockHandler())
        self.ops: list[str] = []
        self.ops_per_element: list[str] = []
        """Without those that are the same for every row."""
        self.loads: list[tuple[str, sympy.Expr]] = []
        self.stores: dict[str, sympy.Expr] = {}

    @staticmethod
    def of(steps: Sequence[Step]) -> "Trace":
        trace = Trace()
        with V.set_ops_handler(trace):
            for step in steps:
                step.node._body(list(step.indices), [])
        return trace

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.ops.append(name)
        if name == "load":
            self.loads.append((args[0], args[1]))
        elif name == "store":
            if any(args[3:]) or kwargs.get("mode"):
                raise Refusal("it accumulates with atomics")
            self.stores[args[0]] = args[1]
        # A bare name for every operand, or the mock's nested strings would grow exponentially.
        result = super()._default(name, args, kwargs)
        varies = any(map(_varies, tree_leaves(args)))
        self.ops_per_element += [name] * varies
        return (_VARYING if varies else "uniform") if isinstance(result, str) else result


def _varies(operand: Any) -> bool:
    if isinstance(operand, sympy.Expr):
        return bool(operand.has(ROWS))
    return operand == _VARYING or callable(operand)
