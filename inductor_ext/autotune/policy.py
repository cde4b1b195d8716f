"""By how much a template must beat the baseline of its fusion group, by estimate or by measurement."""

import dataclasses
from collections.abc import Callable, Mapping

from inductor_ext import _switches, _target, config
from inductor_ext.fusion.group import FusionGroup
from inductor_ext.report import OVER_BUDGET
from inductor_ext.templates.heuristics import arch

from .benchmark.request import BenchmarkRequest
from .benchmark.timer import Timing
from .choices import Choice
from .outcome import Outcome

TIE = 0.01  # times that are closer than this share count as equal
NOISE = 0.03  # stock stays unless beaten by this share of its time
_MODEL_MARGIN = 0.05  # as NOISE, for an estimate
_BUDGET_MARGIN = 0.15  # the same, where the budget rules out timing: the default must not be slower
_SUMS_MARGIN = 0.3  # the same, for a kernel with column sums, whose estimate is often that much too low


@dataclasses.dataclass(frozen=True)
class Baseline:
    """What our choices must beat: stock, or for a merged group the best that was found for its parts."""

    name: str
    recipe: str
    """The names of our kernels in it, for the cache key. Empty if it has none."""
    cycles: float
    generate: Callable[[], BenchmarkRequest]


def must_win(group: FusionGroup, baseline: Baseline) -> bool:
    """Whether our best choice is kept at any speed: under `force`, or if ATEN is no allowed back end."""
    by_the_vendor = not (baseline.recipe or group.members or group.node.is_template())
    return _target.forced() or (
        by_the_vendor and not _switches.allows_backend("ATEN", group.pending_op.convolves)
    )


def by_estimate(group: FusionGroup, choice: Choice, baseline: Baseline) -> Outcome:
    margin, why = (_BUDGET_MARGIN, f"; {OVER_BUDGET}") if _target.is_over_budget() else (_MODEL_MARGIN, "")
    if must_win(group, baseline):
        return Outcome(choice.name, f"forced, and chosen by the cost model{why}")
    if group.needs_timing and _target.current is _target.Target.GPU:
        return Outcome(None, f"it is kept only if it is timed{why}")
    margin = (_SUMS_MARGIN if group.epilogue.sums else margin) + group.trust.added_margin
    if choice.config.cycles < (1 - margin) * baseline.cycles:
        return Outcome(choice.name, f"estimated faster than {baseline.name}{why}")
    return Outcome(None, f"no clear gain by the cost model{why}")


def without_tuning(group: FusionGroup, best: Choice, baseline: Baseline) -> Outcome | None:
    """The outcome, if the baseline stays and no kernel needs to be built to know that."""
    if not _target.may_time():
        outcome = by_estimate(group, best, baseline)
        return None if outcome.winner else outcome  # a winner must be verified
    if not _may_skip(group, baseline):
        return None
    trust, skip_reason = group.trust, None
    if best.config.cycles > (trust.hopeless_merged if group.members else trust.hopeless) * baseline.cycles:
        skip_reason = f"estimated far slower than {baseline.name}"
    elif trust.knows_vendor and not group.members:
        skip_reason = group.problem.why_no_win(group.epilogue)
    return Outcome(None, f"not tuned: {skip_reason}") if skip_reason else None


def worth_building(group: FusionGroup, choices: list[Choice], baseline: Baseline) -> list[Choice]:
    """The choices without the hopeless ones. The first stays, for `without_tuning` to judge."""
    if not _may_skip(group, baseline):
        return choices
    limit = group.trust.hopeless * baseline.cycles
    return [*choices[:1], *(choice for choice in choices[1:] if choice.config.cycles <= limit)]


def _may_skip(group: FusionGroup, baseline: Baseline) -> bool:
    """Whether a choice may be left untimed because it is not expected to beat the baseline."""
    return config.effort == "quick" and not must_win(group, baseline)


def gpu_time(group: FusionGroup, timing: Timing) -> float:
    """The time in the state of the L2 cache that the group meets in the model."""
    return timing.cold if group.weights_are_cold else timing.warm


def by_time(
    group: FusionGroup,
    ours: BenchmarkRequest,
    baseline: Baseline,
    other: BenchmarkRequest,
    timings: Mapping[str, Timing],
) -> Outcome:
    """Judges `ours` against `other`, which is the code of `baseline`."""
    mine, theirs = timings[ours.name], timings[other.name]
    my_time, their_time = gpu_time(group, mine), gpu_time(group, theirs)
    speed = f"{their_time / my_time:.2f}x {other.name}"
    # A merged kernel with dynamic sizes is kept at a tie, since it may gain at the other sizes.
    limit = 1 + TIE if group.members and group.dynamic else 1 - NOISE
    if baseline.recipe:  # its parts are ours, and have beaten stock already
        limit = max(limit, 1 - TIE)
    if must_win(group, baseline):
        return Outcome(ours.name, f"forced, at {speed}")
    if my_time > limit * their_time:
        return Outcome(None, f"our best ran at {speed}")
    gap = arch.of(group.problem.device).launch_gap_us
    if my_time > limit * _in_a_cuda_graph(their_time, other, ours, gap):
        return Outcome(None, f"our best ran at {speed}, which CUDA graphs would undo")
    either_state = not (group.weights_are_cold and group.weights_exceed_l2)
    if either_state and max(mine.warm / theirs.warm, mine.cold / theirs.cold) > max(1, limit):
        return Outcome(None, "our best wins only with the weights in, or only with them out of, the L2 cache")
    # Without CUDA graphs, a small kernel takes as long as its launch.
    if mine.host > max(their_time, theirs.host):
        return Outcome(None, "our best takes longer to launch than stock takes")
    return Outcome(ours.name, speed)


def _in_a_cuda_graph(time: float, other: BenchmarkRequest, ours: BenchmarkRequest, gap: float) -> float:
    """The `time` of `other`, less the gaps between those of its launches that `ours` does not have."""
    extra = len(other.steps) - len(ours.steps)
    # cuDNN's larger kernels come after a memset.
    convolves = any(call.function.startswith("convolution") for call in other.library_calls)
    return time - min(extra * gap, 0.2 * time) - convolves * min(gap, 0.05 * time)
