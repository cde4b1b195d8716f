"""Tasks for the benchmark's runner, which pickles them for processes of their own."""

import os
import signal
import time

import torch
from harness import turns

from inductor_ext.autotune import budget


def figures(name):
    side = dict.fromkeys(("gpu_us", "wall_us", "compile_seconds", "error", "peak_bytes"), 1.0)
    result = {"name": name, "flops": 0, "bytes": 0, "sides": {"ours": side}, "accurate": True}
    return result | {"speedup": 2.0, "wall_speedup": 2.0}


def raises():
    raise ValueError("no such model\nand more")


def crashes():
    with turns.gpu():
        os._exit(7)


def hangs(started):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # as in a process that has built a Triton kernel
    with turns.compiling():
        started.touch()
        time.sleep(600)


def waits_for_the_machine(started):
    """Whether the task that hangs had to end before this one got the machine."""
    with turns.gpu():  # which the task that crashes must have given up
        pass
    while not started.exists():
        time.sleep(0.05)
    before = time.monotonic()
    with turns.alone():
        return figures("waited" if time.monotonic() - before > 1 else "did not wait")


def lacks_memory_once(tried):
    if not tried.exists():
        tried.touch()
        raise RuntimeError("compile failed") from torch.OutOfMemoryError()
    return figures("alone")


def tuning_deadline():
    return figures(f"deadline {budget.Budget.of(nodes=1).deadline}")
