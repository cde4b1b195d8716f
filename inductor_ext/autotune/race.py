"""Decides one fusion group: our choices, with the epilogue inside, against stock's kernels."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

import torch

from inductor_ext import _failure, _switches, _target, config
from inductor_ext._failure import Unsupported
from inductor_ext._sizes import hint
from inductor_ext.fusion.group import FusionGroup
from inductor_ext.problem.tensor import real_name

from .benchmark import generate, repro, tf32, timer
from .benchmark.inputs import Buffers, random_normal
from .benchmark.precompile import Built
from .benchmark.request import BenchmarkRequest
from .benchmark.verify import Check
from .choices import Choice

_NOISE = 0.03  # stock stays unless beaten by this share of its time
_TIE = 0.01  # times that are closer than this share count as equal
_MODEL_MARGIN = 0.05  # as _NOISE, for an estimate
_SUMS_MARGIN = 0.3  # the same, for a kernel with column sums, whose estimate is often that much too low
_HOPELESS = 1.25  # times the estimate for its parts, beyond which a merged fusion group is not worth a race
_PRESCREENING_ROUNDS, _FINAL_ROUNDS = 5, 15
_FINALISTS = 3
_PDL_GAIN = 1.0  # microseconds that a kernel gains in a model, and not in a race, if it overlaps
_GAP = 1.3  # microseconds that a CUDA graph saves on a launch


@dataclasses.dataclass(frozen=True)
class Outcome:
    winner: str | None
    """The name of one of our choices, or None for stock."""
    reason: str
    times: dict[str, float] = dataclasses.field(default_factory=dict)
    refusals: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Baseline:
    """What our choices must beat: stock, or for a merged group the best that was found for its parts."""

    name: str
    recipe: str
    """Tells it from other cache for equal fusion groups."""
    cycles: float
    generate: Callable[[], BenchmarkRequest]


def by_estimate(group: FusionGroup, choice: Choice, baseline: Baseline) -> Outcome:
    if _target.forced():
        return Outcome(choice.name, "forced, and chosen by the cost model")
    if (
        choice.config.cycles
        < (1 - (_SUMS_MARGIN if group.epilogue.sums else _MODEL_MARGIN)) * baseline.cycles
    ):
        return Outcome(choice.name, f"estimated faster than {baseline.name}")
    return Outcome(None, "no clear gain by the cost model")


def foregone(group: FusionGroup, best: Choice, baseline: Baseline) -> Outcome | None:
    """The outcome, if it takes no kernel to find it."""
    if not _target.may_time():
        outcome = by_estimate(group, best, baseline)
        return None if outcome.winner else outcome  # a winner must be verified
    if config.effort != "quick" or _target.forced():
        return None
    if group.members:
        hopeless = best.config.cycles > _HOPELESS * baseline.cycles
        reason = f"estimated far slower than {baseline.name}" if hopeless else None
    else:
        reason = group.problem.why_no_win(group.epilogue)
    return Outcome(None, f"not tuned: {reason}") if reason else None


class Race:
    def __init__(self, cache: generate.RequestCache, choices: Sequence[Choice], baseline: Baseline) -> None:
        self._cache, self._site, self._stock, self._estimate = cache, cache.group, cache.stock, baseline
        self._choices = {choice.name: choice for choice in choices}
        self._timed = list(filter(self._exists, self._choices)) if _target.may_time() else []
        self._rival = baseline.generate() if self._timed else self._stock

    @property
    def sources(self) -> list[str]:
        """Of the kernels that are sure to run."""
        names = self._timed or itertools.islice(filter(self._exists, self._choices), 1)
        requests = self._stock, self._rival, *map(self._ours, names)
        return [source for request in requests for source in request.sources]

    def _exists(self, name: str) -> bool:
        return self._cache.can_generate(self._choices[name])

    def _ours(self, name: str) -> BenchmarkRequest:
        return self._cache.of(self._choices[name])

    def run(self, built: Built) -> Outcome:
        if failure := built.failure(self._stock.sources + self._rival.sources):
            raise failure
        if self._site.dynamic:
            self._require_stock_to_run(built)
            tf32.require_at_these_sizes(self._site)
        errors: dict[str, Exception] = {}
        refusals: dict[str, str] = {}

        def builds(name: str) -> bool:
            if self._exists(name) and (error := built.failure(self._ours(name).sources)):
                errors[name] = error
            return self._exists(name) and name not in errors

        timed = list(filter(builds, self._timed))
        timings = self._time(timed, built) if timed else {}
        times = {name: round(self._gpu(timing), 2) for name, timing in timings.items()}
        outcome, wrong = Outcome(None, "no candidate is left"), []
        # Choices are in the cost model's order, which decides among those too close to tell apart.
        merits = {name: self._merit(name, timings) for name in timed}
        tie = min(merits.values(), default=0) * (1 + _TIE)
        for name in filter(builds, sorted(self._choices, key=lambda name: max(merits.get(name, 0), tie))):
            verdict = (
                self._judge(name, timings)
                if timings
                else by_estimate(self._site, self._choices[name], self._estimate)
            )
            if verdict.winner is None:
                outcome = outcome if outcome.times else dataclasses.replace(verdict, times=times)
            elif not (check := Check.of(self._site, self._ours(name), self._stock)).passes(built):
                wrong.append(check)
            elif _switches.eager_bits() and not check.gives_the_same_bits(built):
                refusals[name] = (
                    f"eager's bits are asked for, and it does not give those of {self._stock.name}"
                )
            else:
                outcome = verdict
                break
        if wrong:
            repro.warn(f"{self._site.pending_op.op} {self._site.pending_op.summary}", wrong)
        if _target.forced() and len(errors) == len(self._choices):
            raise next(iter(errors.values()))
        for name, error in errors.items():
            refusals[name] = f"did not build: {_failure.describe(error)}"
            if "OutOfResources" not in refusals[name]:  # some candidates are expected not to fit
                _failure.warn(error, "building a kernel")
        refusals |= {
            check.ours.name: f"its result differs from that of {self._stock.name}" for check in wrong
        }
        return dataclasses.replace(outcome, times=times, refusals=refusals)

    def _require_stock_to_run(self, built: Built) -> None:
        """A library may reject sizes that no guard rules out, as `_int_mm` does 16 rows or fewer.

        Those stay with stock, and so raise PyTorch's own error.
        """
        group = self._site
        buffers = Buffers(
            generate.blocks(group, self._stock), random_normal(hint(group.problem.sum_length)), group.positive
        )
        for launch in [call.bind(built, buffers) for call in self._stock.library_calls]:
            try:
                launch()
            except RuntimeError as error:
                if type(error) is not RuntimeError:  # such as a lack of memory
                    raise
                raise Unsupported(
                    f"{group.pending_op.vendor} rejects these sizes: {_failure.describe(error)}"
                ) from error

    def _gpu(self, timing: timer.Timing) -> float:
        return timing.cold if self._site.weights_are_cold else timing.warm

    def _merit(self, name: str, timings: Mapping[str, timer.Timing]) -> float:
        """What orders our choices. Against the rival only the measured time counts."""
        return self._gpu(timings[name]) - _PDL_GAIN * self._choices[name].config.pdl

    def _judge(self, name: str, timings: Mapping[str, timer.Timing]) -> Outcome:
        ours, baseline = timings[name], timings[self._rival.name]
        share = self._gpu(ours) / self._gpu(baseline)
        speed = f"{1 / share:.2f}x {self._rival.name}"
        # A merged fusion group with dynamic sizes must win at all of them, so a tie is enough at each.
        limit = 1 + _TIE if self._site.members and self._site.dynamic else 1 - _NOISE
        if self._estimate.recipe:  # its parts are ours, and have beaten stock already
            limit = max(limit, 1 - _TIE)
        if _target.forced():
            return Outcome(name, f"forced, at {speed}")
        if share > limit:
            return Outcome(None, f"our best ran at {speed}")
        if self._gpu(ours) > limit * self._in_a_graph(self._gpu(baseline), self._ours(name)):
            return Outcome(None, f"our best ran at {speed}, which CUDA graphs would undo")
        either_state = not (self._site.weights_are_cold and self._site.weights_exceed_l2)
        if either_state and max(ours.warm / baseline.warm, ours.cold / baseline.cold) > max(1, limit):
            return Outcome(
                None, "our best wins only with the weights in, or only with them out of, the L2 cache"
            )
        # Without CUDA graphs, a small kernel takes as long as its launch.
        if ours.host > max(self._gpu(baseline), baseline.host):
            return Outcome(None, "our best takes longer to launch than stock takes")
        return Outcome(name, speed)

    def _in_a_graph(self, baseline_time: float, ours: BenchmarkRequest) -> float:
        """The rival's time without the gaps between launches that ours does not have."""
        extra = len(self._rival.steps) - len(ours.steps)
        # cuDNN's larger kernels come after a memset.
        convolves = any(call.function.startswith("convolution") for call in self._rival.library_calls)
        return (
            baseline_time
            - min(extra * _GAP, 0.2 * baseline_time)
            - convolves * min(_GAP, 0.05 * baseline_time)
        )

    def _time(self, names: Sequence[str], built: Built) -> dict[str, timer.Timing]:
        group, problem = self._site, self._site.problem
        others = {request.name: request for request in (self._stock, self._rival)}
        requests = [*others.values(), *map(self._ours, names)]
        buffers = Buffers(
            generate.blocks(group, *requests), random_normal(hint(problem.sum_length)), group.positive
        )
        for request in requests:  # makes the buffers, so that the copies share them
            request.bind(built, buffers)
        copies, evict = [buffers], None
        held, l2 = {real_name(weights.buffer) for weights in problem.all_weights}, problem.device.l2_bytes
        if (
            sum(buffers[name].nbytes for name in held) <= l2
            and sum(m.nbytes for m in buffers.values()) <= 2 * l2
        ):
            copies += [buffers.with_copies_of(held) for _ in range(timer.MOST_LAUNCHES)]
            evict = buffers[min(held)].new_zeros(l2 // 2, dtype=torch.float32).max
        launches = {request.name: [request.bind(built, copy) for copy in copies] for request in requests}
        pdl = any(kernel.pdl for request in requests for kernel in request.kernels)
        measure = timer.measure_apart if pdl else timer.measure
        timings = measure(launches, evict, _PRESCREENING_ROUNDS)
        finalists = [*others, *sorted(names, key=lambda name: self._merit(name, timings))[:_FINALISTS]]
        final = measure({name: launches[name] for name in finalists}, evict, _FINAL_ROUNDS)
        # The clock may have drifted between the two, and the finalists show how far.
        before, after = (sum(self._gpu(bucket[name]) for name in finalists) for bucket in (timings, final))
        return {name: final.get(name, timing.scaled(after / before)) for name, timing in timings.items()}
