"""Tunes one fusion group: our templates, with the epilogue inside, against stock's kernels."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch

from inductor_ext import _failure, _switches, _target
from inductor_ext._failure import Unsupported
from inductor_ext._sizes import hint
from inductor_ext.problem.tensor import real_name
from inductor_ext.templates.heuristics import arch

from . import policy
from .benchmark import generate, repro, tf32, timer
from .benchmark.inputs import Buffers, random_normal
from .benchmark.precompile import Built
from .benchmark.request import BenchmarkRequest
from .benchmark.timer import Timing
from .benchmark.verify import Check
from .choices import Choice
from .outcome import Outcome
from .policy import Baseline
from .selector import Program
from .tuner import Tuner, report_build_failure

_PRESCREENING_ROUNDS, _FINAL_ROUNDS = 5, 15
_FINALISTS = 3
# Registers. The cost model cannot count spills. Most kernels that it picks have none, and a few have dozens.
_MOST_UNTIMED_SPILLS = 64

#: Starts the reason of a choice that failed verification.
DIFFERS = "its result differs"
#: Starts the reason of an untimed choice that spills too many registers.
SPILLS = "it spills"


class GroupTuner(Tuner):
    def __init__(
        self,
        key: str,
        requests: generate.RequestCache,
        choices: Sequence[Choice],
        baseline: Baseline,
        built: Built,
    ) -> None:
        group = requests.group
        baselines = [
            Program(name, group.buffer.inputs, group.buffer.layout, "baseline")
            for name in dict.fromkeys([group.stock_name, baseline.name])
        ]
        super().__init__(group.pending_op.op, key, baselines, choices)
        self.group, self.requests, self.built, self._baseline = group, requests, built, baseline
        self._wrong: list[Check] = []

    @property
    def sources(self) -> list[str]:
        """The text of the kernels that are sure to run, so that they can be compiled ahead."""
        names = itertools.islice(filter(self._has_code, self.choices), None if _target.may_time() else 1)
        requests = self.requests.stock, self._to_beat, *map(self.request, names)
        return [source for request in requests for source in request.sources]

    def request(self, name: str) -> BenchmarkRequest:
        return self.requests.of(self.choices[name])

    def _has_code(self, name: str) -> bool:
        return self.requests.can_generate(self.choices[name])

    @functools.cached_property
    def _to_beat(self) -> BenchmarkRequest:
        return self._baseline.generate() if _target.may_time() else self.requests.stock

    def run(self) -> Outcome:
        with self._against(self._to_beat):
            return super().run()

    def check(self, name: str) -> Outcome:
        """Builds and verifies one choice, and times nothing. It is the winner if it passes."""
        with self._against(self.requests.stock):
            error = self.built.failure(self.request(name).sources)
            reason = report_build_failure(error) if error else self.verify(name)
        return Outcome(None, reason, refusals={name: reason}) if reason else Outcome(name, "verified")

    @contextlib.contextmanager
    def _against(self, baseline: BenchmarkRequest) -> Iterator[None]:
        """Raises unless stock's code runs at these sizes. After the block, it warns of wrong results."""
        if failure := self.built.failure(self.requests.stock.sources + baseline.sources):
            raise failure
        if self.group.dynamic:
            self._require_stock_to_run()
            tf32.require_at_these_sizes(self.group)
        yield
        if self._wrong:
            repro.warn(f"{self.op} {self.group.pending_op.summary}", self._wrong)

    def _require_stock_to_run(self) -> None:
        """A library may reject sizes that no guard rules out, as `_int_mm` does 16 rows or fewer.

        Those stay with stock, and so raise PyTorch's own error.
        """
        stock = self.requests.stock
        buffers = self._buffers(stock)
        for launch in [call.bind(self.built, buffers) for call in stock.library_calls]:
            try:
                launch()
            except RuntimeError as error:
                if type(error) is not RuntimeError:  # such as a lack of memory
                    raise
                raise Unsupported(
                    f"{self.group.pending_op.vendor} rejects these sizes: {_failure.describe(error)}"
                ) from error

    def _buffers(self, *requests: BenchmarkRequest) -> Buffers:
        fill = random_normal(hint(self.group.problem.sum_length))
        return Buffers(generate.blocks(self.group, *requests), fill, self.group.positive)

    def build(self, name: str) -> bool:
        if self._has_code(name) and (error := self.built.failure(self.request(name).sources)):
            raise error
        return self._has_code(name)

    def gpu_time(self, timing: Timing) -> float:
        return policy.gpu_time(self.group, timing)

    def rank(self, name: str, timings: Mapping[str, Timing]) -> float:
        """The gain from an early launch counts among our choices only. The baseline is beaten as measured."""
        gain = arch.of(self.group.problem.device).pdl_gain_us
        return self.gpu_time(timings[name]) - gain * self.choices[name].config.pdl

    def judge(self, name: str, timings: Mapping[str, Timing]) -> Outcome:
        if not timings:
            return policy.by_estimate(self.group, self.choices[name], self._baseline)
        return policy.by_time(self.group, self.request(name), self._baseline, self._to_beat, timings)

    def why_untrusted(self, name: str) -> str | None:
        if policy.must_win(self.group, self._baseline):
            return None
        ours = set(self.request(name).sources) - set(self.requests.stock.sources)
        spills = max(map(self.built.spills, ours), default=0)
        return f"{SPILLS} {spills} registers, and was not timed" if spills > _MOST_UNTIMED_SPILLS else None

    def verify(self, name: str) -> str | None:
        stock = self.requests.stock
        check = Check.of(self.choices[name], self.requests)
        if not check.passes(self.built):
            self._wrong.append(check)
            return f"{DIFFERS} from that of {stock.name}"
        if _switches.eager_bits() and not check.gives_the_same_bits(self.built):
            return f"eager's bits are asked for, and it does not give those of {stock.name}"
        return None

    def time(self, names: Sequence[str]) -> dict[str, Timing]:
        """A short prescreening of all choices, then a longer final round of the best few."""
        baselines = {request.name: request for request in (self.requests.stock, self._to_beat)}
        requests = [*baselines.values(), *map(self.request, names)]
        copies, evict = self._copies_of_the_weights(requests)
        launches = {request.name: [request.bind(self.built, copy) for copy in copies] for request in requests}
        pdl = any(kernel.pdl for request in requests for kernel in request.kernels)
        measure = timer.measure_apart if pdl else timer.measure
        timings = measure(launches, evict, _PRESCREENING_ROUNDS)
        finalists = [*baselines, *sorted(names, key=lambda name: self.rank(name, timings))[:_FINALISTS]]
        final = measure({name: launches[name] for name in finalists}, evict, _FINAL_ROUNDS)
        # The clock may have drifted between the two rounds, and the finalists show how far.
        before, after = (sum(self.gpu_time(times[name]) for name in finalists) for times in (timings, final))
        # If something has disturbed the prescreening, the others must still stay behind the last finalist.
        last = self.gpu_time(final[finalists[-1]]) / self.gpu_time(timings[finalists[-1]])
        return {name: final.get(name, it.scaled(max(after / before, last))) for name, it in timings.items()}

    def _copies_of_the_weights(
        self, requests: Sequence[BenchmarkRequest]
    ) -> tuple[list[Buffers], timer.Launch | None]:
        """Buffers for each launch of a cold turn, and a call that empties L2. Large problems need neither."""
        problem, buffers = self.group.problem, self._buffers(*requests)
        for request in requests:  # allocates the buffers, so that the copies share them
            request.bind(self.built, buffers)
        weights, l2 = {real_name(w.buffer) for w in problem.all_weights}, problem.device.l2_bytes
        all_weights = sum(buffers[w].nbytes for w in weights)
        read = all_weights * problem.share_of_weights_read
        accesses = *self.group.epilogue.loads, *self.group.epilogue.stores
        sparse = {real_name(access.buffer) for access in accesses if access.indirect}  # such as a KV cache
        others = sum(memory.nbytes for name, memory in buffers.items() if name not in weights | sparse)
        if read > l2 or read + others > 2 * l2:
            return [buffers], None
        if problem.offsets and all_weights > l2:  # each launch reads other groups' weights
            offsets = real_name(problem.offsets.buffer)
            copies = [buffers.with_groups_shifted(offsets, i + 1) for i in range(timer.MOST_LAUNCHES)]
        else:
            copies = [buffers.with_copies_of(weights) for _ in range(timer.MOST_LAUNCHES)]
        return [buffers, *copies], buffers[min(weights)].new_zeros(l2 // 2, dtype=torch.float32).max
