"""Where in a compile the current thread is, for hooks that must not act everywhere."""

import contextlib
import contextvars
from collections.abc import Iterator

from torch.fx import Graph

_in_inductor = contextvars.ContextVar("in_inductor", default=False)
_standalone = contextvars.ContextVar("standalone", default=False)
_outermost: contextvars.ContextVar[Graph | None] = contextvars.ContextVar("outermost", default=None)


@contextlib.contextmanager
def inductor_compile() -> Iterator[None]:
    inside, outermost = _in_inductor.set(True), _outermost.set(None)  # a pass may start another compile
    try:
        yield
    finally:
        _outermost.reset(outermost)
        _in_inductor.reset(inside)


def in_inductor() -> bool:
    """Whether Inductor is compiling. The dispatcher and decompositions also serve `make_fx` and export."""
    return _in_inductor.get()


@contextlib.contextmanager
def standalone() -> Iterator[None]:
    """For compiling a region by itself, in the middle of another compile. None of our optimisations acts."""
    token = _standalone.set(True)
    try:
        yield
    finally:
        _standalone.reset(token)


def in_standalone() -> bool:
    return _standalone.get()


@contextlib.contextmanager
def passes_over(graph: Graph) -> Iterator[None]:
    """Marks `graph` as the outermost one, unless this block is nested in the passes over another."""
    token = _outermost.set(_outermost.get() or graph)
    try:
        yield
    finally:
        _outermost.reset(token)


def is_outermost(graph: Graph) -> bool:
    """Whether the graph is not the body of a higher-order op, such as `torch.cond` or `flex_attention`."""
    return _outermost.get() is graph
