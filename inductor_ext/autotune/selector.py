"""Runs our benchmarks through Inductor's `AlgorithmSelectorCache`, so that its instruments see them.

Those are the `AUTOTUNE` table, feedback savers, preprocessing functions, the counters and tlparse.

The way in is `do_autotuning`, which changes no graph and hands all choices to one benchmark function, so they
can be timed in turns. `autotune_select_algorithm` would not do: it takes the plain minimum, and puts that
choice into the graph before the epilogue is known.
"""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.select_algorithm import (
    AlgorithmSelectorCache,
    ExternKernelCaller,
    get_algorithm_selector_cache,
)
from torch._inductor.virtualized import V

from inductor_ext import _patches

C = TypeVar("C", bound=ir.ChoiceCaller)

#: The reason on record where `preprocess` leaves no choice.
FILTERED_OUT = "Inductor's preprocessing functions or name filters removed its choices"

#: Takes the names of choices, and gives microseconds for at least those.
Benchmark = Callable[[Sequence[str]], Mapping[str, float]]


class Program(ExternKernelCaller):
    """A choice that is no single template of ours, such as a vendor's call with the kernels after it.

    Inductor's logs take a choice to be either an extern kernel or a template, which is why it has this base.
    """

    bmreq = None

    def __init__(self, name: str, inputs: Sequence[ir.IRNode], layout: ir.Layout, description: str) -> None:
        ir.ChoiceCaller.__init__(self, name, list(inputs), layout, description)

    def __str__(self) -> str:
        return self.name

    hash_key = call_name = autoheuristic_id = __str__

    def info_dict(self) -> dict[str, Any]:
        return {"backend": "extern", "kernel_call_name": self.name}


class _Selector(AlgorithmSelectorCache):
    """Inductor's selector, with its registered feedback savers, but our benchmark and our cache."""

    def __init__(self, benchmark: Benchmark, known: Mapping[str, float] | None) -> None:
        self.__dict__.update(vars(get_algorithm_selector_cache()))
        self._benchmark, self._known = benchmark, known

    def make_benchmark_fn(self, *args: Any, **kwargs: Any) -> Callable[[Sequence[C]], dict[C, float]]:
        return lambda choices: _in_milliseconds(choices, self._benchmark([c.name for c in choices]))

    def lookup(self, choices: Sequence[C], op: str, key: str, benchmark: Any, **_: Any) -> dict[C, float]:
        """Gives the known times, or measures. Inductor's own cache cannot hold a verified outcome."""
        return benchmark(choices) if self._known is None else _in_milliseconds(choices, self._known)


def _in_milliseconds(choices: Sequence[C], microseconds: Mapping[str, float]) -> dict[C, float]:
    return {choice: microseconds[choice.name] / 1000 for choice in choices}


def autotune(
    op: str,
    key: str,
    choices: Sequence[C],
    build: Callable[[C], object],
    benchmark: Benchmark,
    known: Mapping[str, float] | None = None,
) -> dict[C, float]:
    """Builds and times `choices`, which have equal inputs, and returns milliseconds for each.

    `build` marks a choice as failed if it cannot run. `known` has the times from an earlier run, if any.
    """

    def precompile() -> dict[C, float]:
        seconds = {}
        for choice in choices if known is None else ():
            start = time.perf_counter()
            build(choice)
            seconds[choice] = time.perf_counter() - start
        return seconds

    # Pipelining would send the choices to a subprocess, and return nothing.
    settings = {"pipeline_max_autotune_gemm": False}
    if not (inductor_config.max_autotune or inductor_config.max_autotune_gemm):
        settings["max_autotune_report_choices_stats"] = False  # they go to stderr
    inputs, layout = choices[0].input_nodes, choices[0].layout
    with inductor_config.patch(settings):
        return _Selector(benchmark, known).do_autotuning(op, inputs, layout, None, key, choices, precompile)


def preprocess(choices: Sequence[C]) -> list[C]:
    """Those of `choices` that Inductor's preprocessing functions keep, its name filters among them."""
    kept = list(choices)
    for function in get_algorithm_selector_cache().preprocessing_fns:
        kept = function(kept)
    return [choice for choice in choices if choice in kept]


def without_preprocessing() -> contextlib.AbstractContextManager[None]:
    return _patches.PREPROCESSING.during([], get_algorithm_selector_cache())


def override(best: C, timings: dict[C, float]) -> C:
    """What a user's `InductorChoices` takes in place of `best`. Torch has this hook from 2.12 on."""
    hook = getattr(V.choices, "override_best_choice", None)
    return hook(best, timings) if hook else best
