"""Tuning on scripted times. Kernels really run, so verification is the real one."""

import collections
import contextlib
import dataclasses
import re
import types
import warnings

import torch

from helpers.support import DEVICE, assert_same, decisions, forced
from helpers.support import quarters as q
from inductor_ext import _stage, _target, config
from inductor_ext.autotune import budget, history, stopwatch
from inductor_ext.autotune.benchmark import inputs, timer
from inductor_ext.autotune.benchmark.timer import Timing
from inductor_ext.codegen.template_kernel import TemplateKernel
from inductor_ext.problem.device import Device

STOCK = "cuBLAS + pointwise"


class Clock:
    """Compiles as on a GPU. `times` gives the timing of a candidate by name."""

    def __init__(self):
        self.times = lambda name: Timing(100, 100, 20) if name == STOCK else Timing(50, 50, 10)
        self.measurements = 0
        self.evictions = []  # whether each measurement had cold turns
        self.seconds_per_measurement = 0  # by the budget's clock, for which nothing else takes time
        self.now = 0

    def measure(self, candidates, evict, rounds):
        self.measurements += 1
        self.evictions.append(evict is not None)
        self.now += self.seconds_per_measurement
        for launches in candidates.values():
            launches[-1]()
        return {name: self.times(name) for name in candidates}

    def run(self, fn=lambda a, b: (a @ b).relu() * 3, **settings):
        torch._dynamo.reset()
        args = q(48, 48), q(48, 48)
        with config.patch({"mode": "auto", "effort": "quick", **settings}), decisions() as made:
            assert_same(torch.compile(fn)(*args), fn(*args))
        return made


def _as_a_tensor(buffers, name, argument=inputs.Buffers.argument):
    """Triton's interpreter takes no bare address."""
    if torch.is_tensor(address := argument(buffers, name)):
        return address
    memory = buffers[name]
    size = memory.data_ptr() + memory.nbytes - address
    return memory.new_empty(0).set_(
        torch._C._construct_storage_from_data_pointer(address, memory.device, size)
    )


@contextlib.contextmanager
def scripted(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timer, "measure", clock.measure)
    monkeypatch.setattr(history, "_found", collections.defaultdict(dict))
    monkeypatch.setattr(stopwatch, "now", lambda: clock.now)
    monkeypatch.setattr(budget, "get_compile_threads", lambda: 16)
    with forced("tensor_core (32|64)x"), _target.compiling_for(_target.Target.GPU):
        if DEVICE == "cpu":
            monkeypatch.setattr(_target, "serves", lambda device: not _stage.in_standalone())
            monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
            monkeypatch.setattr(torch.cuda, "current_stream", lambda: types.SimpleNamespace(cuda_stream=0))
            monkeypatch.setattr(inputs.Buffers, "argument", _as_a_tensor)
        yield clock


def resize_l2(monkeypatch, size):
    of = Device.of
    monkeypatch.setattr(Device, "of", lambda device: dataclasses.replace(of(device), l2_bytes=size))


def sabotage(monkeypatch, name, old, new):
    """Edit the text of the candidates whose name starts with a match of `name`."""
    epilogue_code = TemplateKernel.epilogue_code

    def edited(kernel):
        code = epilogue_code(kernel)
        return code.replace(old, new) if re.match(name, kernel.config.name) else code

    monkeypatch.setattr(TemplateKernel, "epilogue_code", edited)


def alternating(count):
    """Two float32 values in turns, which bfloat16 rounds to 1 and -1. Their rounding errors do not cancel."""
    return torch.where(torch.arange(count, device=DEVICE) % 2 == 0, 1.0038, -0.9981)


def verified(pattern, fn, *args, only=""):
    """Whether the pattern's kernel passes the real verification. Needs the `clock` fixture."""
    with config.patch(mode="force", _only=only), decisions() as made, warnings.catch_warnings():
        warnings.filterwarnings("error", "inductor_ext")
        torch.compile(fn, fullgraph=True)(*args)
    return any(pattern in decision.optimisations for decision in made)
