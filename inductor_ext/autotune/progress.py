"""A progress bar, shown only on a terminal and only once tuning has taken a while."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

_PATIENCE = 3.0  # seconds
_WIDTH = 24

T = TypeVar("T")


class Progress:
    def __init__(self) -> None:
        self._start, self._shown = time.monotonic(), False

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown:
            self._show("")

    def over(self, items: Sequence[T], doing: str) -> Iterator[T]:
        for done, item in enumerate(items):
            seconds = time.monotonic() - self._start
            if seconds >= _PATIENCE and sys.stderr and sys.stderr.isatty():
                bar = ("#" * (_WIDTH * done // len(items))).ljust(_WIDTH)
                self._show(f"inductor_ext: {doing} [{bar}] {done}/{len(items)}, {seconds:.0f} s")
            yield item

    def _show(self, line: str) -> None:
        self._shown = True
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
