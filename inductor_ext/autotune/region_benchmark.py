"""Builds, times and verifies the candidates for one region."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence

import torch
from torch._inductor import ir
from torch.fx import GraphModule

from inductor_ext import _describe, _optimisations, _target
from inductor_ext.problem.device import Device

from . import cache, selector, stopwatch
from .benchmark import precompile, standalone, timer
from .benchmark.inputs import Block, Buffers, View, random_normal
from .benchmark.standalone import Operand
from .benchmark.timer import Timing
from .outcome import Outcome
from .policy import TIE
from .region import Candidate, Region, optimisation
from .selector import Program
from .tuner import Tuner

STOCK = "stock"
_SHARED = ", its shared part"
_ROUNDS = 15


def untimed(region: Region, name: str, why: str = "") -> Outcome:
    """The outcome for a candidate that is not timed."""
    if region.needs_timing and not (_target.forced() or _target.current is _target.Target.TEXT):
        return Outcome(None, f"not timed{f', as {why}' if why else ''}")
    return Outcome(
        name, f"by rule{f', as {why}' if why else ''}: {_optimisations.REGIONS[optimisation(name)]}"
    )


def _operands_of(candidate: Candidate, stocks: Sequence[Operand]) -> list[Operand]:
    own = {position: Operand.like(example) for position, example in candidate.layouts.items()}
    return [own.get(position) or operand for position, operand in enumerate(stocks)]


def _laid_out(x: torch.Tensor, operand: Operand) -> torch.Tensor:
    return x if x.stride() == operand.stride else x.new_empty_strided(operand.size, operand.stride).copy_(x)


class RegionTuner(Tuner):
    """Compiles stock's code and each candidate as a graph of its own. Works inside `standalone.isolated`."""

    def __init__(self, region: Region, operands: Sequence[Operand]) -> None:
        nodes = [ir.InputBuffer(name=f"input{i}", layout=x.layout) for i, x in enumerate(operands)]
        self._candidates = {candidate.name: candidate for candidate in region.candidates}
        choices = selector.preprocess(
            [
                Program(name, nodes, nodes[0].layout, _optimisations.REGIONS[optimisation(name)])
                for name in self._candidates
            ]
        )
        self._operands = {STOCK: operands} | {c.name: _operands_of(c, operands) for c in region.candidates}
        layouts = [[(x.size, x.stride, x.dtype) for x in its] for its in self._operands.values()]
        names, device = [choice.name for choice in choices], Device.of(operands[0].device)
        key = cache.key(names, layouts, region.arguments, region.limit, device)
        super().__init__(
            _describe.op(region.node), key, [Program(STOCK, nodes, nodes[0].layout, "baseline")], choices
        )
        self.region, self.operands = region, operands
        orders = [[(ir.get_fill_order(stride), dtype) for _, stride, dtype in its] for its in layouts]
        self.kind = cache.key(self.op, names, orders, region.arguments, region.limit, device)
        self.elements = max(1, sum(math.prod(operand.size) for operand in operands))
        self.codes: dict[str, standalone.Wrapper] = {}
        """The wrapper code that has been generated, by side."""
        self._functions: dict[str, Callable[..., Sequence[torch.Tensor]]] = {}
        self._worst: dict[str, float] = {}
        """Each candidate's time on the worst inputs, as a multiple of stock's."""

    @functools.cached_property
    def _stocks_graph(self) -> GraphModule:
        return standalone.trace(self.region.stock, self._operands[STOCK])

    @property
    def _cases(self) -> list[Callable[..., object]]:
        return [case for case in (self.region.prepare, self.region.prepare_worst_case) if case]

    def _inputs(self, prepare: Callable[..., object]) -> dict[str, list[torch.Tensor]]:
        """Random tensors, by side. The user's tensors and random state are not touched."""
        operands = {f"input{i}": operand for i, operand in enumerate(self._operands[STOCK])}
        blocks = {
            name: Block(x.layout.storage_size(), x.dtype, str(x.device)) for name, x in operands.items()
        }
        buffers = Buffers(blocks, random_normal(1), positive=())
        inputs = [buffers.view(View(name, x.size, x.stride, 0)) for name, x in operands.items()]
        prepare(*inputs)
        return {name: list(map(_laid_out, inputs, its)) for name, its in self._operands.items()}

    def generate(self) -> None:
        """Generates the code of all that is to be timed. Its kernels start to build."""
        precompile.wait_for_the_workers()
        self._code(STOCK)
        for name in list(self.choices)[: None if _target.may_time() else 1]:
            with contextlib.suppress(Exception):  # `build` meets the error again
                for side in self._sides(name):
                    self._code(side)

    def _sides(self, name: str) -> list[str]:
        """The candidate, then its shared part if it has one. That is named after the first that has it."""
        shared = self._candidates[name].shared
        first = next(it.name for it in self.region.candidates if it.shared is shared)
        return [name, first + _SHARED] if shared and _target.may_time() else [name]

    def _code(self, side: str) -> standalone.Wrapper:
        if side not in self.codes:
            self.codes[side] = standalone.generate(self._graph(side))
        return self.codes[side]

    def _graph(self, side: str) -> GraphModule:
        if side == STOCK:
            return self._stocks_graph
        candidate = self._candidates[side.removesuffix(_SHARED)]
        if candidate.shared and side.endswith(_SHARED):
            return standalone.of_part(candidate.shared, like=self._stocks_graph)
        if candidate.is_lowering:
            return standalone.of_lowering(candidate.function, like=self._stocks_graph)
        return standalone.trace(candidate.function, self._operands[side])

    def run(self) -> Outcome:
        device = self._operands[STOCK][0].device
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            self.generate()
            self._functions[STOCK] = standalone.load(self._code(STOCK))
            if _target.may_time():
                self._warm_up()
            return super().run()

    @stopwatch.step("first launches", on_budget=False)
    def _warm_up(self) -> None:
        """Runs stock while the candidates are still building. Its first call loads libraries, and tunes."""
        self._launch(STOCK, self._inputs(self.region.prepare))()

    def build(self, name: str) -> bool:
        for side in self._sides(name):
            if side not in self._functions:
                self._functions[side] = standalone.load(self._code(side))
        return True

    def _launch(
        self, side: str, inputs: Mapping[str, Sequence[torch.Tensor]]
    ) -> Callable[[], Sequence[torch.Tensor]]:
        return functools.partial(self._functions[side], *inputs[side.removesuffix(_SHARED)])

    def time(self, names: Sequence[str]) -> dict[str, Timing]:
        usual, *others = (self._time(names, case) for case in self._cases)
        for worst in others:
            self._worst = {name: worst[name].warm / worst[STOCK].warm for name in names}
        return usual

    def _time(self, names: Sequence[str], prepare: Callable[..., object]) -> dict[str, Timing]:
        """A candidate is charged with its share of the part that it shares."""
        inputs, sides = (
            self._inputs(prepare),
            [STOCK, *(side for name in names for side in self._sides(name))],
        )
        measure = timer.measure_apart if self.region.overlaps else timer.measure
        timings = measure({side: [self._launch(side, inputs)] for side in sides}, None, _ROUNDS)
        for name in names:
            for shared in self._sides(name)[1:]:
                timings[name] = timings[name].less(timings[shared].scaled(1 - 1 / self.region.sharers))
        return {name: timings[name] for name in (STOCK, *names)}

    def judge(self, name: str, timings: Mapping[str, Timing]) -> Outcome:
        if not timings:
            return untimed(self.region, name)
        ours, stock = timings[name].warm, timings[STOCK].warm
        speed = f"{stock / ours:.2f}x {STOCK}"
        if _target.forced():
            return Outcome(name, f"forced, at {speed}")
        if ours > self.region.limit * stock:
            return Outcome(None, f"{name} ran at {speed}")
        if (worst := self._worst.get(name, 0)) > 1 + TIE:
            return Outcome(None, f"{name} ran at {speed}, but at {1 / worst:.2f}x on its worst inputs")
        return Outcome(name, speed)

    def verify(self, name: str) -> str | None:
        if all(self._agrees(name, self._inputs(case)) for case in self._cases):
            return None
        where = f"{self.op} {_describe.result(self.region.node)}"
        warnings.warn(
            f"inductor_ext dropped {name} for {where}: the result differs from stock's.", stacklevel=1
        )
        return "its result differs from stock's"

    def _agrees(self, name: str, inputs: Mapping[str, Sequence[torch.Tensor]]) -> bool:
        # Ours runs first, so that memory which it fails to write cannot hold stock's result of this run.
        results = zip(self._launch(name, inputs)(), self._launch(STOCK, inputs)(), strict=True)
        return all(
            (got.shape, got.dtype) == (wanted.shape, wanted.dtype) and self.region.agrees(got, wanted)
            for got, wanted in results
        )
