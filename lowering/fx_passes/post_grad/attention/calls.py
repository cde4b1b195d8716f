"""Makes a `Call` of the parts that were found in the graph."""

import math
from collections.abc import Mapping, Sequence

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext._failure import Unsupported
from inductor_ext.lowering.kernel.attention.call import Call, Result, Source
from inductor_ext.problem.device import Device
from inductor_ext.problem.dtypes import HALVES
from inductor_ext.problem.tensor import TMA_ALIGNMENT
from inductor_ext.templates.attention.problem import Shape, heads_in_common

from . import sources
from .sources import aten, expression, sizes

_WIDEST_HEAD = 512
_HEAD_STEP = 8
_HIGHEST_CAP = 256  # a capped score is off by up to 2**-22 of the cap


def result(node: Node, order: Sequence[int] | None = None) -> Result:
    example = node.meta["val"]
    strides = tuple(map(expression, example.stride()))
    return Result(node, sizes(node), strides, example.dtype, tuple(order or range(example.dim())))


def result_where_it_is_read(node: Node) -> Result:
    """The copy that joins the heads, if nothing else reads the node. The kernel then stores there."""
    if (swap := only_user(node)) and swap.target is aten.permute.default:
        order = [d % len(swap.args[1]) for d in swap.args[1]]
        if (copy := only_user(swap)) and copy.target is aten.clone.default:
            return result(copy, [order.index(d) for d in range(len(order))])
    return result(node)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def assemble(
    node: Node,
    operands: Mapping[str, Source],
    terms: Sequence[Source],
    results: Mapping[str, Result],
    *,
    heads: sympy.Expr,
    group: sympy.Expr | None = None,
    scale: float | None,
    cap: float | None = None,
    causal: bool = False,
    without_keys: float = 0.0,
    takes_float32: bool = False,
) -> Call:
    """Raises `Unsupported` if no kernel of ours can take the call. By default, `group` is the largest."""
    operands = {
        name: it if name == "logsumexp" else sources.without_repeats(it) for name, it in operands.items()
    }
    terms = [sources.without_repeats(term, spreads=True) for term in terms]
    query, key, value = (operands[name] for name in ("query", "key", "value"))
    (queries, key_size), (keys, value_size) = _matrix(query), _matrix(value)
    head_scale = [operands["head_scale"]] if "head_scale" in operands else []
    dtypes = (*HALVES, torch.float32) if takes_float32 else HALVES
    _require_dtypes([query, key, value], [*terms, *head_scale], next(iter(results.values())), dtypes)
    if not all(size.is_number for size in (key_size, value_size)):
        raise Unsupported("the head size is dynamic")
    if any(size % _HEAD_STEP or not 0 < size <= _WIDEST_HEAD for size in (key_size, value_size)):
        raise Unsupported(f"the head size is no multiple of {_HEAD_STEP} up to {_WIDEST_HEAD}")
    scale = int(key_size) ** -0.5 if scale is None else scale
    if not (isinstance(scale, int | float) and 2.0**-64 <= abs(scale) <= 2.0**16):
        raise Unsupported("the scale is symbolic, zero or extreme")
    if cap is not None and not 1 / _HIGHEST_CAP <= cap <= _HIGHEST_CAP:
        raise Unsupported("the soft cap is extreme")
    mask = _mask_among(terms)
    shape = Shape(
        Device.of(query.example.device),
        query.example.dtype,
        heads,
        group or sympy.gcd(heads_in_common(key.broadcasts), heads_in_common(value.broadcasts)),
        queries,
        keys,
        int(key_size),
        int(value_size),
        float(scale),
        cap,
        causal,
        bias_bytes=sum(
            max(it.example.itemsize, 2) for it in terms if _matrix(it)[0] != 1 and not _is_bits(it, mask)
        ),
        rows_are_aligned=all(map(_has_aligned_rows, (query, key, value))),
        needs_logsumexp="logsumexp" in results,
        without_keys=without_keys,
        hints=_hints([*operands.values(), *terms], node),
    )
    if 0 in map(shape.hint, (heads, queries, keys)):
        raise Unsupported("the problem is empty")
    if not query.example.fake_mode.shape_env.evaluate_expr(sympy.Eq(_matrix(key)[0], keys)):
        raise Unsupported("its keys and values differ in length")
    return Call(node, shape, operands, tuple(term for term in terms if term is not mask), mask, results)


def _matrix(source: Source) -> tuple[sympy.Expr, sympy.Expr]:
    own = (sympy.S.One if d in source.repeated else size for d, size in enumerate(sizes(source.node)))
    rows, columns = (sympy.S.One, sympy.S.One, *own)[-2:]
    return (columns, rows) if source.transposed else (rows, columns)


def _has_aligned_rows(source: Source) -> bool:
    example = source.example
    strides = list(example.stride())
    along_a_row = strides.pop(-2 if source.transposed else -1)
    steps = (example.storage_offset(), *strides)
    unit = TMA_ALIGNMENT // example.itemsize
    return expression(along_a_row) == 1 and all(statically_known_true(step % unit == 0) for step in steps)


def _require_dtypes(
    operands: Sequence[Source], terms: Sequence[Source], output: Result, dtypes: Sequence[torch.dtype]
) -> None:
    if output.dtype not in dtypes or any(it.example.dtype != output.dtype for it in operands):
        raise Unsupported("the operands and the result are not all float16, or all bfloat16")
    if any(term.example.dtype not in (torch.bool, torch.float32, *HALVES) for term in terms):
        raise Unsupported("a bias or a scale is neither boolean nor a float of at most 32 bits")
    if any(term.example.device != operands[0].example.device for term in terms):
        raise Unsupported("a bias or a scale is on another device")


def _mask_among(terms: Sequence[Source]) -> Source | None:
    """The largest boolean term, or else one that all heads of a sequence share, as a padding mask is.

    A key that a finite mask hides gets weight if another mask hides all the rest, so it cannot be skipped.
    """

    def is_shared(term: Source) -> bool:
        return term.factor == 1 and (heads_in_common(term.broadcasts) != 1 or sizes(term.node)[-3:-2] == (1,))

    masks = [it for it in terms if it.is_boolean or is_shared(it)]
    if len(masks) > 1:
        masks = [it for it in masks if it.is_boolean]
        if any(it.hidden_score > -math.inf for it in masks):
            return None
    return max(masks, key=lambda it: sum(size != 1 for size in _matrix(it)), default=None)


def _is_bits(term: Source, mask: Source | None) -> bool:
    return term is mask and term.is_boolean and term.hidden_score == -math.inf


def _hints(parts: Sequence[Source], node: Node) -> dict[sympy.Symbol, int]:
    """The value of each symbol in this call."""
    shapes = parts[0].example.fake_mode.shape_env
    examples = [*(part.example for part in parts), *(it.meta["val"] for it in node.all_input_nodes)]
    numbers = [n for x in examples if isinstance(x, torch.Tensor) for n in (*x.shape, *x.stride())]
    symbols = {symbol for n in numbers for symbol in expression(n).free_symbols}
    if any(map(shapes.is_unbacked_symint, symbols)):
        raise Unsupported("a size depends on the data, so there is nothing to tune for")
    return {symbol: int(shapes.backed_var_to_val[symbol]) for symbol in sorted(symbols, key=str)}
