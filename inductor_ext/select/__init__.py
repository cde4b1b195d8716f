"""Chooses between our templates and stock's kernels: rank, race, verify, remember.

A lowering lets stock lower its op, and `enter`s the result. When stock has fused the whole graph,
`settle` replaces the kernels that one of ours beats.
"""

from .admission import chained
from .ledger import Entry, enter, follows_an_entry, keep_apart, leave_to_stock, unboxed
from .memory import correct_estimate
from .merging import Merger, Rewrite, require_in_step
from .record import attach, republish
from .schedule import Schedule
from .settlement import settle
from .site import Site

__all__ = [
    "Entry",
    "Merger",
    "Rewrite",
    "Schedule",
    "Site",
    "attach",
    "chained",
    "correct_estimate",
    "enter",
    "follows_an_entry",
    "keep_apart",
    "leave_to_stock",
    "republish",
    "require_in_step",
    "settle",
    "unboxed",
]
