"""From ATen ops to Inductor's IR: one module per family of ops."""

from collections.abc import Callable
from typing import Any

from .fx_passes.post_grad import activation as decomposed_activation
from .fx_passes.post_grad import (
    attention,
    bmm_to_mm,
    combine,
    experts,
    gqa,
    gradient_layout,
    group_ends,
    loss_gradient,
    max_pool_gradient,
    shared_cast,
    tied_embedding,
)
from .fx_passes.pre_grad import conv1d, sdpa, unused_logits, upsample_conv
from .kernel import conv, conv_backward, grouped_mm, log_softmax, mm, scaled_mm
from .layout import (
    cat,
    group_norm,
    permute,
    pooling,
    realize,
    separable_pool,
    strided_reads,
    upsample,
)
from .pointwise import activation, linspace, shrink, special

#: Each is called with the lowering that it replaces, then the op's arguments.
LOWERINGS: dict[Any, Callable[..., Any]] = {
    **activation.LOWERINGS,
    **cat.LOWERINGS,
    **conv.LOWERINGS,
    **conv_backward.LOWERINGS,
    **scaled_mm.LOWERINGS,
    **permute.LOWERINGS,
    **group_norm.LOWERINGS,
    **grouped_mm.LOWERINGS,
    **linspace.LOWERINGS,
    **log_softmax.LOWERINGS,
    **mm.LOWERINGS,
    **pooling.LOWERINGS,
    **realize.LOWERINGS,
    **separable_pool.LOWERINGS,
    **shrink.LOWERINGS,
    **special.LOWERINGS,
    **strided_reads.LOWERINGS,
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
    *gqa.GRAPH_REWRITES,
    *bmm_to_mm.GRAPH_REWRITES,
    *experts.GRAPH_REWRITES,
    *tied_embedding.GRAPH_REWRITES,
    *combine.GRAPH_REWRITES,
    *group_ends.GRAPH_REWRITES,
    *shared_cast.GRAPH_REWRITES,
    *max_pool_gradient.GRAPH_REWRITES,
]

#: Changes to Dynamo's graph, before it is traced into ATen ops. Each says whether it made any.
EARLY_REWRITES = [sdpa.rewrite, conv1d.rewrite, upsample_conv.rewrite, unused_logits.report]

#: Passes over the graph of ATen ops, after stock's patterns and ours.
LATE_REWRITES = [attention.rewrite, loss_gradient.rewrite]
