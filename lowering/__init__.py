"""From ATen ops to Inductor's IR: one module per family of ops."""

from collections.abc import Callable
from typing import Any

from inductor_ext.select import Rewrite

from . import (
    activation,
    cat,
    conv,
    conv_backward,
    eight_bit,
    group_norm,
    grouped,
    linspace,
    mm,
    pooling,
    shrink,
    special,
    strided_reads,
    upsample,
)
from .rewrites import activation as decomposed_activation
from .rewrites import (
    attention,
    bias,
    columns,
    conv1d,
    gate,
    gradient_layout,
    heads,
    hidden,
    norm,
    residual,
    rotary,
    scales,
    shared_heads,
    shared_weights,
    siblings,
    tables,
    weights,
)

#: Each is called with the lowering that it replaces, then the op's arguments.
LOWERINGS: dict[Any, Callable[..., Any]] = {
    **activation.LOWERINGS,
    **cat.LOWERINGS,
    **conv.LOWERINGS,
    **conv_backward.LOWERINGS,
    **eight_bit.LOWERINGS,
    **gradient_layout.LOWERINGS,
    **group_norm.LOWERINGS,
    **grouped.LOWERINGS,
    **linspace.LOWERINGS,
    **mm.LOWERINGS,
    **pooling.LOWERINGS,
    **residual.LOWERINGS,
    **scales.LOWERINGS,
    **shrink.LOWERINGS,
    **special.LOWERINGS,
    **strided_reads.LOWERINGS,
    **tables.LOWERINGS,
    **upsample.LOWERINGS,
}

#: Ops that stock decomposes, with the test of their arguments under which they must reach us whole.
KEPT_WHOLE: dict[Any, Callable[..., bool]] = {
    **group_norm.KEPT_WHOLE,
    **linspace.KEPT_WHOLE,
    **shrink.KEPT_WHOLE,
    **upsample.KEPT_WHOLE,
}

#: Overloads that stock decomposes itself, each with a call of the one that we keep whole, or NotImplemented.
REROUTED: dict[Any, Callable[..., Any]] = {**upsample.REROUTED}

#: (pattern, test of a match, change to the graph), for ops that were kept whole and must be decomposed.
EXPANSIONS = [*upsample.EXPANSIONS]

#: (pattern, test of a match, lowering of a match)
REWRITES = [*decomposed_activation.REWRITES]

#: (pattern, test of a match, change to the graph)
GRAPH_REWRITES: list[tuple[Any, Callable[..., bool], Any]] = [
    *gradient_layout.GRAPH_REWRITES,
    *shared_heads.GRAPH_REWRITES,
    *shared_weights.GRAPH_REWRITES,
]

#: Changes to Dynamo's graph, before it is traced into ATen ops. Each says whether it made any.
EARLY_REWRITES = [attention.rewrite, conv1d.rewrite]

#: Each works on what those before it have left.
MERGERS: tuple[Rewrite, ...] = (weights, heads, rotary, norm, gate, siblings, hidden, columns, bias)
