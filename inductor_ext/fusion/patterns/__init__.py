"""Patterns that merge a fusion group with others, or with more of Inductor's kernels."""

from ..merge import FusionPattern
from . import (
    back_to_back,
    bias_grad,
    block_reduction,
    cache_write,
    column_reduction,
    conv_pair,
    dequant,
    gated_mlp,
    gather,
    head_norm,
    image_mean,
    input_norm,
    norm,
    norm_moments,
    rotary,
    shared_input,
    split_heads,
    strided_input,
    two_products,
)

#: Each works on what those before it have left.
PATTERNS: tuple[FusionPattern, ...] = (
    strided_input,
    dequant,
    split_heads,
    rotary,
    norm,
    head_norm,
    cache_write,
    gated_mlp,
    gather,
    shared_input,
    back_to_back,
    conv_pair,
    column_reduction,
    image_mean,
    norm_moments,
    bias_grad,
    two_products,
    block_reduction,
    input_norm,
)
