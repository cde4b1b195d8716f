"""The steps that every timed optimisation passes: build, time against a baseline, verify, keep or drop."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from torch._inductor.ir import ChoiceCaller

from inductor_ext import _failure, _target

from . import budget, policy, selector, stopwatch
from .benchmark.timer import Timing
from .outcome import DID_NOT_BUILD, Outcome


class Tuner(abc.ABC):
    """Decides one part of a graph. A subclass says how its choices are built, timed, judged and verified."""

    def __init__(
        self, op: str, key: str, baselines: Sequence[ChoiceCaller], choices: Sequence[ChoiceCaller]
    ) -> None:
        """The last of `baselines` is the one to beat. `choices` come best first by their estimates."""
        self.op, self.key, self.baselines = op, key, baselines
        self.choices = {choice.name: choice for choice in choices}
        self._timings: dict[str, Timing] = {}
        self._errors: dict[str, Exception] = {}

    @abc.abstractmethod
    def build(self, name: str) -> bool:
        """Compiles a choice, and raises if that fails. False if there is no code for it."""

    @abc.abstractmethod
    def time(self, names: Sequence[str]) -> dict[str, Timing]:
        """Times these choices and all baselines, in turns."""

    @abc.abstractmethod
    def judge(self, name: str, timings: Mapping[str, Timing]) -> Outcome:
        """Whether the choice beats the baseline. `timings` is empty if nothing may be timed."""

    @abc.abstractmethod
    def verify(self, name: str) -> str | None:
        """Compares the choice's results with stock's. Returns what is wrong with them, if anything."""

    def why_untrusted(self, name: str) -> str | None:
        """Why a choice that has been built may not be kept on its estimate alone, or None if it may."""
        return None

    def gpu_time(self, timing: Timing) -> float:
        return timing.warm

    def rank(self, name: str, timings: Mapping[str, Timing]) -> float:
        """Orders our choices among themselves, lowest first."""
        return self.gpu_time(timings[name])

    def run(self) -> Outcome:
        """The fastest choice that beats the baseline and gives the right results, if there is one."""
        milliseconds = self._autotune(None) if _target.may_time() else {}
        timings = dict(self._timings)
        outcome, refusals = None, {}
        for verdict in self._verdicts(timings, milliseconds):
            if verdict.winner is None:
                outcome = outcome or verdict
            elif reason := self._fault(verdict.winner, is_timed=bool(timings)):
                refusals[verdict.winner] = reason
            else:
                outcome = verdict
                break
        times = {name: round(self.gpu_time(timing), 2) for name, timing in timings.items()}
        outcome = outcome or Outcome(None, "no candidate is left")
        return dataclasses.replace(outcome, times=times, refusals=refusals | self._build_failures())

    def replay(self, outcome: Outcome) -> None:
        """Shows a cached outcome to Inductor's feedback savers, as it does with its own cached timings."""
        if outcome.times:
            self._autotune(outcome.times)

    def _autotune(self, known: Mapping[str, float] | None) -> dict[ChoiceCaller, float]:
        def build(choice: ChoiceCaller) -> None:
            if choice.name in self.choices and not self._builds(choice.name):
                choice.mark_failed()

        def benchmark(names: Sequence[str]) -> dict[str, float]:
            with budget.current().spending(), stopwatch.step("timing"):
                timings = self.time([name for name in names if name in self.choices])
            self._timings = self._timings or timings  # a feedback saver may ask for a second measurement
            return {name: self.gpu_time(timing) for name, timing in timings.items()}

        choices = [c for c in (*self.baselines, *self.choices.values()) if known is None or c.name in known]
        return selector.autotune(self.op, self.key, choices, build, benchmark, known)

    @stopwatch.step("verifying")
    def _fault(self, name: str, is_timed: bool) -> str | None:
        return (None if is_timed else self.why_untrusted(name)) or self.verify(name)

    def _builds(self, name: str) -> bool:
        try:
            return name not in self._errors and self.build(name)
        except Exception as error:
            self._errors[name] = error
            return False

    def _verdicts(
        self, timings: Mapping[str, Timing], milliseconds: dict[ChoiceCaller, float]
    ) -> Iterator[Outcome]:
        """One for each choice that builds, best first. The estimates order those too close to tell apart."""
        ranks = {name: self.rank(name, timings) for name in self.choices if name in timings}
        tie = min(ranks.values(), default=0) * (1 + policy.TIE)
        order = sorted(ranks, key=lambda name: max(ranks[name], tie)) if timings else list(self.choices)
        if ranks:
            best = self.choices.get(self.judge(order[0], timings).winner or "", self.baselines[-1])
            if (wanted := selector.override(best, milliseconds)) is not best:
                reason = "chosen by InductorChoices.override_best_choice"
                yield Outcome(wanted.name if wanted.name in self.choices else None, reason)
                return
        yield from (self.judge(name, timings) for name in order if self._builds(name))

    def _build_failures(self) -> dict[str, str]:
        if _target.forced() and len(self._errors) == len(self.choices):
            raise next(iter(self._errors.values()))
        return {name: report_build_failure(error) for name, error in self._errors.items()}


def report_build_failure(error: Exception) -> str:
    """Returns the refusal for a choice that did not build, and warns if that was not to be expected."""
    reason = f"{DID_NOT_BUILD}: {_failure.describe(error)}"
    # Some choices are expected not to fit. Each of the two launchers has its own error type for that.
    if "out of resource" not in reason:
        _failure.warn(error, "building a kernel")
    return reason
