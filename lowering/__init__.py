"""From ATen ops to Inductor's IR: one module per family of ops."""

from collections.abc import Callable
from typing import Any

from inductor_ext.select import Rewrite

from . import activation, conv, conv_backward, eight_bit, group_norm, grouped, linspace, mm, shrink, special
from .rewrites import activation as decomposed_activation
from .rewrites import (
    bias,
    columns,
    gate,
    gradient_layout,
    heads,
    hidden,
    norm,
    residual,
    rotary,
    siblings,
    tables,
    weights,
)

#: Each is called with the lowering that it replaces, then the op's arguments.
LOWERINGS: dict[Any, Callable[..., Any]] = {
    **activation.LOWERINGS,
    **conv.LOWERINGS,
    **conv_backward.LOWERINGS,
    **eight_bit.LOWERINGS,
    **gradient_layout.LOWERINGS,
    **group_norm.LOWERINGS,
    **grouped.LOWERINGS,
    **linspace.LOWERINGS,
    **mm.LOWERINGS,
    **residual.LOWERINGS,
    **shrink.LOWERINGS,
    **special.LOWERINGS,
    **tables.LOWERINGS,
}

#: Ops that stock decomposes, with the test of their arguments under which they must reach us whole.
KEPT_WHOLE: dict[Any, Callable[..., bool]] = {
    **group_norm.KEPT_WHOLE,
    **linspace.KEPT_WHOLE,
    **shrink.KEPT_WHOLE,
}

#: (pattern, test of a match, lowering of a match)
REWRITES = [*decomposed_activation.REWRITES]

#: (pattern, test of a match, change to the graph)
GRAPH_REWRITES = [*gradient_layout.GRAPH_REWRITES]

#: Each works on what those before it have left.
MERGERS: tuple[Rewrite, ...] = (weights, heads, rotary, norm, gate, siblings, hidden, columns, bias)
