"""A batch of products with one weight is a single matmul.

before:  bmm(x.transpose(0, 1), w.expand(tokens, -1, -1)), with one short matrix for each token
after:   x.flatten(0, 1) @ w, and the pointwise code after it reads the rows where they are

PyTorch makes the first of `linear` on a transposed input, as in `nn.MultiheadAttention`, if the weight needs
no gradient.
"""

import functools

import torch
from torch._inductor.pattern_matcher import Arg, CallFunction, Match
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from inductor_ext import _switches, _target
from inductor_ext.autotune import region_tuner
from inductor_ext.autotune.benchmark.verify import TF32_NOISE
from inductor_ext.autotune.region import Candidate, Region, close
from inductor_ext.lowering.layout import _users


def _applies(match: Match) -> bool:
    x, weights = (node.meta["val"] for node in match.args)
    batches, rows, _ = x.shape
    foldable = batches > 1, rows > 1, x.stride(1) == batches * x.stride(0), weights.stride(0) == 0
    return (
        _target.may_rewrite("bmm_to_mm", x.device)
        and all(map(statically_known_true, foldable))
        and _read_in_any_order(match.output_node())
    )


def _read_in_any_order(node: Node) -> bool:
    """Whether only pointwise code reads the node, through any views. Any other reader could need a copy."""
    readers = _users.consumers(node, past=())
    return all(torch.Tag.pointwise in getattr(reader.target, "tags", ()) for reader in readers)


def _as_one(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    batches, rows, depth = x.shape
    product = x.transpose(0, 1).reshape(rows * batches, depth) @ weights[0]
    return product.reshape(rows, batches, weights.shape[2]).transpose(0, 1).contiguous()


def _fold(match: Match, x: Node, weights: Node) -> None:
    precision = _switches.matmul_precision()
    may_round = x.meta["val"].dtype == torch.float32 and precision == "tf32"
    # The negation stands for the pointwise code that reads the product, in whichever order it lies.
    region = Region(
        match.output_node(),
        [x.meta["val"], weights.meta["val"]],
        lambda x, weights: -torch.bmm(x, weights),
        [Candidate("bmm_to_mm", lambda x, weights: -_as_one(x, weights))],
        arguments=precision,
        agrees=functools.partial(close, rounding=TF32_NOISE) if may_round else close,
    )
    if region_tuner.choose(region):
        match.replace_by_example(_as_one, [x, weights])


GRAPH_REWRITES = [(CallFunction(torch.ops.aten.bmm.default, Arg(), Arg()), _applies, _fold)]
