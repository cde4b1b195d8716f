"""Decides one site: our choices, with the epilogue inside, against stock's kernels."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._inductor import config as inductor_config

from inductor_ext import _target, config
from inductor_ext._compat import hint

from . import timer, trial, verify
from .buffers import Buffers, lifelike
from .rank import Choice
from .site import Site

_NOISE = 0.03  # stock stays unless beaten by this share of its time
_TIE = 0.01  # times that are closer than this share count as equal
_MODEL_MARGIN = 0.15  # as _NOISE, for an estimate
_HEAT_ROUNDS, _FINAL_ROUNDS = 5, 15
_FINALISTS = 3


@dataclasses.dataclass(frozen=True)
class Outcome:
    winner: str | None
    """The name of one of our choices, or None for stock."""
    reason: str
    times: dict[str, float] = dataclasses.field(default_factory=dict)
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)


def may_time() -> bool:
    """A timed choice can differ from one compile to the next, and with it the last bits of the result."""
    repeatable = inductor_config.deterministic or torch.are_deterministic_algorithms_enabled()
    return config.effort != "none" and not repeatable


def by_estimate(site: Site, choice: Choice) -> Outcome:
    if _target.forced():
        return Outcome(choice.name, "forced, and chosen by the cost model")
    share = choice.config.cycles / site.problem.stock_cycles(site.epilogue)
    if site.epilogue.steps and share < 1 - _MODEL_MARGIN:
        return Outcome(choice.name, f"estimated faster than {site.stock_name}")
    return Outcome(None, "no clear gain by the cost model")


class Race:
    def __init__(self, site: Site, choices: Sequence[Choice]) -> None:
        self._site, self._choices = site, {choice.name: choice for choice in choices}
        self._stock = trial.stock(site)
        self._ours = {choice.name: trial.ours(choice) for choice in choices}

    @property
    def sources(self) -> list[str]:
        return [
            kernel.source
            for contender in (self._stock, *self._ours.values())
            for kernel in contender.all_kernels
        ]

    def run(self, built: Mapping[str, Any]) -> Outcome:
        if failure := _failure(self._stock, built):
            raise failure
        failures = {name: _failure(contender, built) for name, contender in self._ours.items()}
        refusals = {name: f"did not build: {describe(error)}" for name, error in failures.items() if error}
        names = [name for name in self._ours if name not in refusals]
        timings = self._time(names, built) if names and may_time() else {}
        times = {name: round(self._gpu(timing), 2) for name, timing in timings.items()}
        outcome = Outcome(None, "no candidate is left")
        # Names are in the cost model's order, which decides among those too close to tell apart.
        tie = min((times.get(name, 0) for name in names), default=0) * (1 + _TIE)
        for name in sorted(names, key=lambda name: max(times.get(name, 0), tie)):
            verdict = self._judge(name, timings) if timings else by_estimate(self._site, self._choices[name])
            if verdict.winner is None:
                outcome = outcome if outcome.times else dataclasses.replace(verdict, times=times)
            elif verify.agrees(self._site, self._ours[name], self._stock, built):
                outcome = verdict
                break
            else:
                refusals[name] = f"its result differs from that of {self._stock.name}"
                problem = f"{self._site.entry.op} {self._site.entry.summary}"
                warnings.warn(f"inductor_ext dropped {name} for {problem}: {refusals[name]}", stacklevel=1)
        return dataclasses.replace(outcome, times=times, refusals=refusals)

    def _gpu(self, timing: timer.Timing) -> float:
        return timing.cold if self._site.weights_are_cold else timing.warm

    def _judge(self, name: str, timings: Mapping[str, timer.Timing]) -> Outcome:
        ours, stock = timings[name], timings[self._stock.name]
        share = self._gpu(ours) / self._gpu(stock)
        speed = f"{1 / share:.2f}x {self._stock.name}"
        if _target.forced():
            return Outcome(name, f"forced, at {speed}")
        if share > 1 - _NOISE:
            return Outcome(None, f"our best ran at {speed}")
        if ours.warm > stock.warm or ours.cold > stock.cold:
            return Outcome(
                None, "our best wins only with the weights in, or only with them out of, the L2 cache"
            )
        # Without CUDA graphs, a small kernel takes as long as its launch.
        if ours.host > max(self._gpu(stock), stock.host):
            return Outcome(None, "our best takes longer to launch than stock takes")
        return Outcome(name, speed)

    def _time(self, names: Sequence[str], built: Mapping[str, Any]) -> dict[str, timer.Timing]:
        problem = self._site.problem
        buffers = Buffers(lifelike(hint(problem.depth)), self._site.per_column)
        contenders = [self._stock, *(self._ours[name] for name in names)]
        self._stock.bind(built, buffers)  # makes the buffers, so that the copies share them
        copies, evict = [buffers], None
        weights, l2 = buffers[problem.weights.buffer], problem.device.l2_bytes
        if weights.nbytes <= l2 and sum(memory.nbytes for memory in buffers.values()) <= 2 * l2:
            copies += [buffers.with_copy_of(problem.weights.buffer) for _ in range(timer.MOST_LAUNCHES)]
            evict = torch.zeros(l2 // 2, dtype=torch.float32, device=weights.device).max
        rivals = {
            contender.name: [contender.bind(built, copy) for copy in copies] for contender in contenders
        }
        timings = timer.measure(rivals, evict, _HEAT_ROUNDS)
        finalists = [self._stock.name, *sorted(names, key=lambda name: self._gpu(timings[name]))[:_FINALISTS]]
        final = timer.measure({name: rivals[name] for name in finalists}, evict, _FINAL_ROUNDS)
        # The clock may have drifted between the two, and the finalists show how far.
        before, after = (sum(self._gpu(heat[name]) for name in finalists) for heat in (timings, final))
        return {name: final.get(name, timing.scaled(after / before)) for name, timing in timings.items()}


def _failure(contender: trial.Contender, built: Mapping[str, Any]) -> Exception | None:
    kernels = (built[kernel.source] for kernel in contender.all_kernels)
    return next((kernel for kernel in kernels if isinstance(kernel, Exception)), None)


def describe(error: Exception) -> str:
    """Compilers quote the source first, and say what is wrong with it last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
    return f"{type(error).__name__}: {lines[-1][:300] if lines else ''}"
