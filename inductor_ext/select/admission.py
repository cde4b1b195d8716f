"""Lets a kernel of ours that overlaps start under stock's kernel before it.

Stock's kernel gains one instruction. It is still launched in the usual way, so it starts when all before it
have ended, and ours waits for its end before touching anything but weights.
"""

import itertools
import re
import weakref
from collections.abc import Iterable
from typing import Any

from torch._inductor import config as inductor_config
from torch._inductor.utils import Placeholder
from torch._inductor.virtualized import V

from .rank import Choice

_SIGNATURE = re.compile(rf"^def {Placeholder.KERNEL_NAME!s}\(.*\):\n", re.MULTILINE)

_overlapping: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


def note(winners: Iterable[Choice]) -> None:
    # With its own dependent launches, stock counts on no more than two kernels running at once.
    if not inductor_config.triton.enable_pdl:
        _overlapping[V.graph] = {w.site.buffer.get_name() for w in winners if w.config.overlaps}


def admitting_next(source: str) -> str:
    """The source of the kernel that is being generated, with that instruction if the next one overlaps."""
    scheduler, names = V.graph.scheduler, _overlapping.get(V.graph)
    if names and (node := scheduler.current_node) and not node.is_template():
        following = dict(itertools.pairwise(scheduler.nodes)).get(node)
        if following and not names.isdisjoint(following.get_buffer_names()):
            return _SIGNATURE.sub(r"\g<0>    tl.extra.cuda.gdc_launch_dependents()\n", source)
    return source
