"""Matmuls that read one float32 tensor under autocast share its cast.

before:  q = x.half() @ wq; k = x.half() @ wk; v = x.half() @ wv
after:   y = x.half(); q = y @ wq; k = y @ wk; v = y @ wv

Older releases of torch merge equal casts only in training. In inference they store a copy for each matmul,
and the fusion patterns cannot see that those have the same operand.
"""

import itertools
from collections.abc import Iterator

import torch
from torch._inductor.pattern_matcher import Arg, CallFunction, Match, is_mutation_op
from torch.fx import Node

from inductor_ext import _compat, _record, _target
from inductor_ext.lowering.layout import _users
from inductor_ext.problem.dtypes import HALVES

NAME = "shared_cast"

aten = torch.ops.aten

_CAST = torch.ops.prims.convert_element_type.default
_MATMULS = (aten.mm.default, aten.addmm.default)
_MOST_BETWEEN = 2  # other matmuls, such as a LoRA adapter's. The copy holds its memory while they run.


def _is_only_multiplied(cast: Node) -> bool:
    """Whether only matmuls read it. Then stock stores it, and neither returns it nor updates it in place."""
    return bool(cast.users) and all(reader.target in _MATMULS for reader in _users.consumers(cast, past=()))


def _back_to(first: Node, last: Node) -> Iterator[Node]:
    while (last := last.prev) is not first:
        yield last


def _earlier(cast: Node) -> Node | None:
    """An equal cast that can take this one's place."""
    equals = [it for it in cast.args[0].users if (it.target, it.args) == (_CAST, cast.args) and it < cast]
    if not equals or not _is_only_multiplied(other := max(equals)):
        return None
    between, readers = list(_back_to(other, cast)), set(_users.consumers(other, past=()))
    since_last_read = itertools.takewhile(lambda node: node not in readers, between)
    is_near = sum(node.target in _MATMULS for node in since_last_read) <= _MOST_BETWEEN
    same_stream = other.meta.get("custom") == cast.meta.get("custom")
    return other if is_near and same_stream and not any(map(is_mutation_op, between)) else None


def _applies(match: Match) -> bool:
    cast, (source, dtype) = match.output_node(), match.args
    return (
        not _compat.stock_shares_casts()
        and dtype in HALVES
        and getattr(source.meta.get("val"), "dtype", None) == torch.float32
        and _target.may_rewrite(NAME, cast.meta["val"].device)
        and _is_only_multiplied(cast)
        and _earlier(cast) is not None
    )


def _share(match: Match, *_: object) -> None:
    cast = match.output_node()
    _record.rule(NAME, cast)
    cast.replace_all_uses_with(_earlier(cast))
    match.graph.erase_node(cast)


GRAPH_REWRITES = [(CallFunction(_CAST, Arg(), Arg()), _applies, _share)]
