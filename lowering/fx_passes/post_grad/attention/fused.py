"""Reads the ops to which `scaled_dot_product_attention` dispatches, and their backward passes."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.operator_schemas import normalize_function
from torch.utils._sympy.functions import FloorDiv

from inductor_ext._failure import Unsupported
from inductor_ext.lowering import subgraph
from inductor_ext.lowering.kernel.attention.call import Call, Source
from inductor_ext.templates.attention.problem import HIDES

from . import calls, sources
from .sources import aten, sizes

CUDNN = aten._scaled_dot_product_cudnn_attention.default
EFFICIENT = aten._scaled_dot_product_efficient_attention.default
FLASH = aten._scaled_dot_product_flash_attention.default

#: The forward op of each backward op that takes a mask.
FORWARD_OF = {
    aten._scaled_dot_product_cudnn_attention_backward.default: CUDNN,
    aten._scaled_dot_product_efficient_attention_backward.default: EFFICIENT,
}
OPS = (CUDNN, EFFICIENT, FLASH, *FORWARD_OF)

_GRADIENTS = ("grad_query", "grad_key", "grad_value", "grad_bias")


def arguments(node: Node) -> dict[str, Any]:
    named = normalize_function(node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)
    return dict(named.kwargs)


def read_results(node: Node) -> dict[int, Node]:
    """Those of the op's results that the graph reads, by position."""
    read = {user.args[1]: user for user in node.users if user.target is operator.getitem and user.users}
    if len(read) != sum(bool(user.users) for user in node.users):
        raise Unsupported("its results are read in an unusual way")
    return read


def parse(node: Node) -> Call | None:
    """None if the op is of no interest. Raises `Unsupported` if it is, but cannot be taken."""
    given, read = arguments(node), read_results(node)
    is_backward, bias = node.target in FORWARD_OF, given.get("attn_bias")
    if not read or (is_backward and bias is None):
        return None
    if given["dropout_p"] or given.get("return_debug_mask"):
        raise Unsupported("it has dropout")
    images, heads, queries, _ = sizes(given["query"])
    if node.target is FLASH and given["is_causal"] and queries != sizes(given["key"])[2]:
        raise Unsupported("its causal mask ends in the last key")  # ours, like SDPA's, starts at the first
    if not is_backward and not all(map(sources.is_tensor, read.values())):
        raise Unsupported("a result that is no tensor is read")
    in_training = is_backward or 1 in read
    operands = {
        name: _operand(given[name], given["query"], in_training) for name in ("query", "key", "value")
    }
    # Both passes must add the same bias, and they are chosen apart. So a sum is not taken apart in training.
    terms = (
        [] if bias is None else sources.terms(Source(bias), not in_training, _hiding(node, bias, is_backward))
    )
    terms = [_over_all_heads(term, bias, given["query"]) for term in terms]
    common = {"heads": images * heads, "scale": given["scale"], "causal": given["is_causal"]}
    if not is_backward:
        if 0 not in read:
            return None
        results = {"output": calls.result_where_it_is_read(read[0])}
        results |= {"logsumexp": calls.result(read[1])} if in_training else {}
        # That op makes each float32 product from three in TF32, as we do, whether or not TF32 is allowed.
        takes_float32 = node.target is EFFICIENT and not in_training
        return calls.assemble(node, operands, terms, results, takes_float32=takes_float32, **common)
    if sizes(given["key"])[1] != sizes(given["value"])[1] or not {0, 1, 2} <= read.keys():
        raise Unsupported("only some of its gradients are needed, or its keys and values have unlike heads")
    if 3 in read and sizes(read[3]) != (images, heads, queries, sizes(given["key"])[2]):
        raise Unsupported("its bias's gradient is smaller than its scores")
    saved = {"grad_output": node.args[0], "output": given["out"], "logsumexp": given["logsumexp"]}
    operands |= {name: Source(it) for name, it in saved.items()}
    results = {_GRADIENTS[i]: calls.result_where_it_is_read(read[i]) for i in sorted(read)}
    return calls.assemble(
        node, operands, terms, results, group=FloorDiv(heads, sizes(given["key"])[1]), **common
    )


def _operand(node: Node, query: Node, in_training: bool) -> Source:
    """Reads past a copy that repeats heads. Any other copy may cost stock nothing, as it fuses."""
    (images, heads), (own_images, own_heads) = sizes(query)[:2], sizes(node)[:2]
    if own_images != images:
        raise Unsupported("its operands' batches differ")
    shared = (
        (((images * own_heads, False), (FloorDiv(heads, own_heads), True)),) if own_heads != heads else ()
    )
    source = Source(node, shared)
    earlier = sources.follow(source)
    return earlier if earlier.broadcasts != shared and not in_training else source


def _over_all_heads(term: Source, bias: Node, query: Node) -> Source:
    """Adds the broadcast that the op itself makes of its bias."""
    first = sources.broadcast(Source(query), bias).broadcasts
    return dataclasses.replace(term, broadcasts=first + term.broadcasts)


def _hiding(node: Node, bias: Node, is_backward: bool) -> float:
    """The highest constant that stands for False. SDPA gives cuDNN a finite one.

    A backward pass adds that as it is, since cuDNN's forward pass gives weights to the keys of a row that
    sees none.
    """
    made = sources.follow(Source(bias), spreads=True).node
    callers = [function for _, function in made.meta.get("source_fn_stack", ())]
    by_sdpa = callers[-1:] == [F.scaled_dot_product_attention]
    return HIDES if node.target is CUDNN and by_sdpa and not is_backward else -math.inf


def unused_tensors(node: Node) -> list[Node]:
    """The arguments of a backward op that only dropout and nested tensors need."""
    given = arguments(node) if node.target in FORWARD_OF else {}
    unused = (it for name, it in given.items() if name.startswith(("philox", "cum_seq")))
    return list(dict.fromkeys(filter(sources.is_tensor, unused)))


def forward_pass(call: Call) -> Callable[..., dict[Node, torch.Tensor]]:
    """For a backward pass: takes values for its inputs, and gives those that the forward pass must supply."""
    given = arguments(call.node)
    operands = [given[name] for name in ("query", "key", "value", "attn_bias")]
    make_operands, op = (
        subgraph.function(call.inputs, operands, call.shape.hints),
        FORWARD_OF[call.node.target],
    )

    def run(*tensors: torch.Tensor) -> dict[Node, torch.Tensor]:
        output, logsumexp, *_ = op(
            *make_operands(*tensors), True, 0.0, given["is_causal"], scale=given["scale"]
        )
        return {given["out"]: output, given["logsumexp"]: logsumexp}

    return run
