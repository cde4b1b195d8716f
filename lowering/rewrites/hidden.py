"""A narrow MLP, as in the early stages of ConvNeXt and Swin.

before:  h = act(x @ w1); h @ w2
after:   one kernel, in which `h` never reaches memory
"""

from collections.abc import Sequence

from inductor_ext.select import Merger, Schedule, Site
from inductor_ext.templates.matmul import chain
from inductor_ext.templates.placement import Part
from inductor_ext.templates.prologue import Prologue

from . import products

NAME = "hidden layer"


def propose(site: Site, earlier: Sequence[Site], schedule: Schedule) -> Merger | None:
    last = products.single(site)
    if not last or not last.n.is_number or last.n > chain.WIDEST or site.epilogue.reach:
        return None
    source = next(
        (other for other in earlier if last.a.buffer in [s.buffer for s in other.epilogue.stores]), None
    )
    if not source or not (first := products.single(source)):
        return None
    middle = source.epilogue
    narrow = first.k.is_number and first.k <= chain.WIDEST and first.n.is_number and first.n > first.k
    plain = (
        first.alpha == first.beta == 1
        and not first.scales
        and not (first.bias and any(first.bias.stride[:2]))
    )
    halves = {m.dtype for p in (first, last) for m in (p.a, p.b, p.output)} == {
        last.dtype
    } and last.dtype.itemsize == 2
    private = last.a.buffer in schedule.unneeded([*source.kernels, *site.kernels])
    alone = [store.as_matrix() for store in middle.stores] == [last.a]
    if (
        not (narrow and plain and halves and private and alone)
        or middle.windows
        or middle.reduces
        or middle.reach
    ):
        return None
    prologue = Prologue(last.a, Part(tuple(middle.steps), 0, last.a.size), source=first.output)
    problem = chain.Chain(**vars(last) | {"prologue": prologue, "first": first})
    return Merger([source, site], problem, site.epilogue.parts, [chain])
