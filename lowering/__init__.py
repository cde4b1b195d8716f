"""From ATen ops to Inductor's IR: one module per family of ops."""

from collections.abc import Callable
from typing import Any

from . import activation, conv, group_norm, linspace, mm, shrink, special
from .rewrites import activation as decomposed_activation

#: Each is called with the lowering that it replaces, then the op's arguments.
LOWERINGS: dict[Any, Callable[..., Any]] = {
    **activation.LOWERINGS,
    **conv.LOWERINGS,
    **group_norm.LOWERINGS,
    **linspace.LOWERINGS,
    **mm.LOWERINGS,
    **shrink.LOWERINGS,
    **special.LOWERINGS,
}

#: Ops that stock decomposes, with the test of their arguments under which they must reach us whole.
KEPT_WHOLE: dict[Any, Callable[..., bool]] = {
    **group_norm.KEPT_WHOLE,
    **linspace.KEPT_WHOLE,
    **shrink.KEPT_WHOLE,
}

#: (pattern, test of a match, lowering of a match)
REWRITES = [*decomposed_activation.REWRITES]
