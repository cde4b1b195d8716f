"""Compiles trial kernels, side by side in Inductor's workers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CodeCacheFuture

from inductor_ext import _patches

NAME = "triton_"  # of every trial kernel


class Built(dict[str, Any]):
    """Each source's kernel, or the exception that it raised. Looking one up waits for it."""

    def __init__(self) -> None:
        super().__init__()
        self._started: dict[str, Any] = {}

    def start(self, sources: Iterable[str]) -> None:
        for source in sources:
            if source not in self._started:
                AsyncCompile.wait_pool_ready()
                self._started[source] = _attempt(AsyncCompile().triton, NAME, source)

    def __missing__(self, source: str) -> Any:
        self.start([source])
        kernel = self._started[source]
        self[source] = _attempt(kernel.result) if isinstance(kernel, CodeCacheFuture) else kernel
        return self[source]

    def failure(self, sources: Iterable[str]) -> Exception | None:
        return next((self[source] for source in sources if isinstance(self[source], Exception)), None)


def _attempt(step: Callable[..., Any], *args: Any) -> Any:
    try:
        return step(*args)
    except Exception as error:
        return error


@contextlib.contextmanager
def unbundled() -> Iterator[None]:
    """Keeps trial kernels out of the graph's cache entry."""
    with (
        _patches.BUNDLED_BINARIES.during(None),
        _patches.BUNDLED_TUNERS.during(None),
        _patches.BUNDLED_WINNERS.during(None),
    ):
        yield
