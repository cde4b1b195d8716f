"""Tasks for the benchmark's runner, which pickles them for processes of their own."""

import os
import signal
import subprocess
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
    with turns.alone():  # so the others are paused, and every lock is held
        os._exit(7)


def hangs():
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # as in a process that has built a Triton kernel
    with turns.compiling():
        time.sleep(600)


def hangs_in_its_turn(started):
    with turns.gpu():
        started.touch()
        time.sleep(600)


def waits_for_its_turn(started):
    """Whether the task that hangs had to end first. With that wait, this one takes longer than that one."""
    while not started.exists():
        time.sleep(0.05)
    before = time.monotonic()
    with turns.alone():
        waited = time.monotonic() - before > 1
        time.sleep(5)
        return figures("waited" if waited else "did not wait")


def is_timed():
    with turns.alone():
        return figures("timed")


def keeps_a_worker_busy(work, done):
    with subprocess.Popen(f"until [ -e {done} ]; do echo >> {work}; sleep 0.01; done", shell=True):
        return figures("busy")


def watches(work):
    """Whether the worker of another task went on while this one was timed."""
    while not work.exists():
        time.sleep(0.05)
    with turns.alone():
        time.sleep(0.2)  # for the signal to arrive
        before = work.read_text()
        time.sleep(1)
        return figures("alone" if work.read_text() == before else "disturbed")


def touches(file):
    file.touch()
    return figures("touched")


def lacks_memory_once(tried):
    if not tried.exists():
        tried.touch()
        raise RuntimeError("compile failed") from torch.OutOfMemoryError()
    return figures("alone")


def tuning_deadline():
    return figures(f"deadline {budget.Budget.of(nodes=1).deadline}")
