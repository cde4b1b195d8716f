"""Brings a graph's decisions into the report, and keeps them with the graph in Inductor's caches."""

import dataclasses
import json
import weakref
from collections.abc import Sequence
from typing import Any

from torch._inductor.virtualized import V

from inductor_ext.report import Decision, add, add_stored

_ATTRIBUTE = "inductor_ext_decisions"
_by_graph: "weakref.WeakKeyDictionary[Any, list[Decision]]" = weakref.WeakKeyDictionary()


def publish(decisions: Sequence[Decision]) -> None:
    graph = V.graph
    while getattr(graph, "parent", None):  # the body of a loop or of a condition
        graph = graph.parent
    if decisions:
        _by_graph.setdefault(graph, []).extend(decisions)
        add(decisions)


def attach(compiled: Any, graph: Any) -> None:
    """As JSON, so that the cache entry can be read without us."""
    if decisions := _by_graph.pop(graph, None):
        setattr(compiled, _ATTRIBUTE, json.dumps(list(map(dataclasses.asdict, decisions))))


def republish(compiled: Any) -> None:
    """For a graph that came from a cache."""
    if stored := getattr(compiled, _ATTRIBUTE, None):
        add_stored(stored)
