"""Compiles the kernels that are to be benchmarked, side by side in Inductor's workers."""

import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CodeCacheFuture, LambdaFuture

from inductor_ext import _patches

from .. import stopwatch

NAME = "triton_"  # of every kernel that is benchmarked


class Built(dict[str, Any]):
    """Maps a kernel's source to the compiled kernel, or to its exception. A lookup waits for the compile."""

    def __init__(self) -> None:
        super().__init__()
        self._started: dict[str, Any] = {}

    def start(self, sources: Iterable[str]) -> None:
        for source in sources:
            if source not in self._started:
                wait_for_the_workers()
                self._started[source] = _attempt(AsyncCompile().triton, NAME, source)

    def is_started(self, source: str) -> bool:
        return source in self._started

    @stopwatch.step("waiting for builds")
    def first_ready(self, batches: Sequence[Iterable[str]]) -> int:
        """The position of the first batch of started sources whose builds have all ended. Waits for one."""
        while True:
            running = [self._running(sources) for sources in batches]
            if not all(running):
                return running.index([])
            concurrent.futures.wait(itertools.chain(*running), return_when=concurrent.futures.FIRST_COMPLETED)

    def _running(self, sources: Iterable[str]) -> list[concurrent.futures.Future[Any]]:
        builds = (self._started[source] for source in sources)
        return [
            it.future for it in builds if isinstance(it, LambdaFuture) and it.future and not it.future.done()
        ]

    @stopwatch.step("waiting for builds")
    def __missing__(self, source: str) -> Any:
        self.start([source])
        kernel = self._started[source]
        self[source] = _attempt(kernel.result) if isinstance(kernel, CodeCacheFuture) else kernel
        return self[source]

    def failure(self, sources: Iterable[str]) -> Exception | None:
        return next((self[source] for source in sources if isinstance(self[source], Exception)), None)

    def spills(self, source: str) -> int:
        """The registers that each thread of a built kernel keeps in local memory, by the driver's count."""
        return max((launcher.n_spills or 0 for launcher in self[source].launchers), default=0)


@stopwatch.step("starting workers", on_budget=False)
def wait_for_the_workers() -> None:
    """Until they have started, Inductor would build each kernel in this process, one after another."""
    AsyncCompile.wait_pool_ready()


def _attempt(step: Callable[..., Any], *args: Any) -> Any:
    try:
        return step(*args)
    except Exception as error:
        return error


@contextlib.contextmanager
def unbundled() -> Iterator[None]:
    """Keeps the kernels that are compiled in the block out of the graph's cache entry."""
    with (
        _patches.BUNDLED_BINARIES.during(None),
        _patches.BUNDLED_TUNERS.during(None),
        _patches.BUNDLED_WINNERS.during(None),
    ):
        yield
