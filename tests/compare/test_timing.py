"""The wall clock's turns, with the GPU's synchronisation stubbed."""

import contextlib
import resource
import types

import pytest
import torch

from inductor_ext._compare import speed, timing

LAUNCHES = 200


def page_faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def in_a_benchmark(call):
    timing.wall_seconds(call, [()])


def in_compare(call):
    speed._wall_seconds(types.SimpleNamespace(ready=lambda: contextlib.nullcontext(call)), 1)


@pytest.mark.parametrize("turn", [in_a_benchmark, in_compare])
def test_no_depth_of_the_callers_stack_costs_a_page_fault_for_each_launch(turn, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    faults = []

    def launch(x=0, y=0, z=0, stream=0, grid=0, warps=0, shared=0, scratch=0):
        """Its frame is larger than one of `below`, so that some depth puts a chunk's end inside it."""

    def graph():
        before = page_faults()
        for _ in range(LAUNCHES):
            launch()
        faults.append(page_faults() - before)

    def below(depth):
        return below(depth - 1) if depth else turn(graph)

    for depth in range(400):
        below(depth)
    assert len(faults) >= 400 and max(faults) < LAUNCHES / 2
