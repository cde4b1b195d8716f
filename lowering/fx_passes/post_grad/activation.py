"""GELU, its gradient and SiLU with 16-bit results, found again in their decompositions.

before:  (x * 0.5 * (erf(x * 0.707) + 1)).to(bfloat16)
after:   cheap_gelu(x).to(bfloat16)
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings, make_pointwise
from torch._inductor.pattern_matcher import CallFunction, KeywordArg, Match, PatternExpr

from inductor_ext import _record, _target
from inductor_ext.lowering.fallback import guarded
from inductor_ext.lowering.pointwise.math import activations
from inductor_ext.problem.dtypes import HALVES

aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type.default


def _call(op: Any) -> Callable[..., PatternExpr]:
    return lambda *args: CallFunction(op, *args)


_add, _mul, _div = map(_call, (aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor))
_erf, _tanh, _exp, _neg = map(
    _call, (aten.erf.default, aten.tanh.default, aten.exp.default, aten.neg.default)
)
_x = KeywordArg("x")
_cubic = _add(_x, _mul(_mul(_mul(_x, _x), _x), 0.044715))

_twice_cdf = _add(_erf(_mul(_x, 0.7071067811865476)), 1)
_density = _mul(_exp(_mul(_mul(_x, _x), -0.5)), 0.3989422804014327)

_FORMS = {
    activations.gelu: _mul(_mul(_x, 0.5), _twice_cdf),
    activations.gelu_slope: _mul(KeywordArg("grad"), _add(_mul(_twice_cdf, 0.5), _mul(_x, _density))),
    activations.gelu_tanh: _mul(_mul(_x, 0.5), _add(_tanh(_mul(_cubic, 0.7978845608028654)), 1)),
    activations.silu: _div(_x, _add(_exp(_neg(_x)), 1)),
}


def _applies(match: Match) -> bool:
    x = match.kwargs["x"].meta["val"]
    return (
        match.kwargs["dtype"] in HALVES
        and x.dtype == torch.float32
        and _target.may_approximate("activation", x.device)
        # A pattern does not see keyword arguments that it does not name, such as add's alpha.
        and not any(node.kwargs for node in match.nodes)
    )


def _by_stock(pattern: Any, values: Mapping[str, Any]) -> Any:
    """Lowers the ops that a pattern matched, which have left the graph."""
    if isinstance(pattern, CallFunction):
        return lowerings[pattern.fns[0]](*(_by_stock(arg, values) for arg in pattern.args))
    return values[pattern.name] if isinstance(pattern, KeywordArg) else pattern


def _rewrite(cheap: Callable[[Any], Any], form: PatternExpr) -> tuple[PatternExpr, Any, Any]:
    pattern = CallFunction(_CONVERT, form, KeywordArg("dtype"))

    def ours(_: Any, x: ir.TensorBox, dtype: torch.dtype, grad: Any = None) -> ir.TensorBox:
        if grad is None:
            return make_pointwise(cheap, override_return_dtype=dtype)(x)
        return lowerings[_CONVERT](lowerings[aten.mul](grad, make_pointwise(cheap)(x)), dtype)

    def stock(x: ir.TensorBox, **others: Any) -> Any:
        return _by_stock(pattern, {"x": x, **others})

    def lower(match: Match, x: ir.TensorBox, **others: Any) -> Any:
        _record.rule("activation", match.output_node())
        return guarded(cheap.__name__, ours, stock, x, **others)

    lower.__name__ = cheap.__name__
    return pattern, _applies, lower


REWRITES = [_rewrite(cheap, form) for cheap, form in _FORMS.items()]
