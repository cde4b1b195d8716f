"""Times a model's first call in a new process, with empty caches and with full ones, at each effort.

Stock's processes do not import inductor_ext. In ours, the import is part of the time.

  python examples/compile_time.py resnet50 --effort none quick
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from harness import benchmark, measure, models

import inductor_ext

_EFFORTS = ["none", "quick", "full"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL", type=models.known, help=models.HELP)
    parser.add_argument("--batch", type=benchmark.positive, default=64, help="(default 64)")
    parser.add_argument("--effort", nargs="+", choices=_EFFORTS, default=_EFFORTS, help="(default: all)")
    options = parser.parse_args(arguments)
    benchmark.require_gpu()
    for name in options.models:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            caches = {side: Path(folder, side) for side in ("stock", *options.effort)}
            seconds = first_calls(name, options.batch, caches)
            print(table(name, seconds, gpu_times(name, options.batch, caches)), flush=True)


def first_calls(name: str, batch: int, caches: dict[str, Path]) -> dict[str, tuple[float, float]]:
    """Each side's cold compile, and the faster of two warm starts.

    The processes start up together, and then take turns, so that each has the machine to itself.
    """
    turns = [*caches] * 3
    processes = [_start(name, batch, side, caches[side]) for side in turns]
    seconds: dict[str, list[float]] = {side: [] for side in caches}
    try:
        for process in processes:
            _answer(process)
        for side, process in zip(turns, processes, strict=True):
            print(file=process.stdin, flush=True)
            seconds[side].append(float(_answer(process)))
            process.kill()
            print(f"{name}: {side} took {seconds[side][-1]:.1f} s", file=sys.stderr, flush=True)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return {side: (cold, min(warm)) for side, (cold, *warm) in seconds.items()}


def _start(name: str, batch: int, side: str, cache: Path) -> "subprocess.Popen[str]":
    folders = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
    command = [sys.executable, "-m", "harness.first_call", name, str(batch), side]
    return subprocess.Popen(
        command,
        cwd=Path(__file__).parent,
        env=os.environ | folders,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _answer(process: "subprocess.Popen[str]") -> str:
    assert process.stdout
    return process.stdout.readline() or sys.exit("A process failed. Its error is above.")


@torch.no_grad()
def gpu_times(name: str, batch: int, caches: dict[str, Path]) -> dict[str, float]:
    """Microseconds for the code that each side has left in its cache."""
    torch.backends.cudnn.benchmark = True
    torch._dynamo.reset()
    work = models.workload(name, batch, 512, torch.bfloat16)
    functions = {}
    for side, cache in caches.items():
        settings = {"mode": "off"} if side == "stock" else {"mode": "auto", "effort": side}
        # Dynamo would share the code of equal backends. This option is no part of Inductor's keys.
        functions[side] = torch.compile(work.fn, dynamic=False, options={"trace.debug_dir": side})
        with measure.cached_in(cache), inductor_ext.config.patch(settings):
            functions[side](*work.args)
    return {side: gpu for side, (gpu, _) in measure.time_in_turns(work, functions, 25).items()}


def table(name: str, seconds: dict[str, tuple[float, float]], gpu: dict[str, float]) -> str:
    lines = [name, f"{'':8}{'cold s':>16}{'warm s':>16}{'GPU us':>16}"]
    figures = {side: (*seconds[side], gpu[side]) for side in seconds}
    for side, row in figures.items():
        cells = (f"{it:9.1f}{it / stock:6.2f}x" for it, stock in zip(row, figures["stock"], strict=True))
        lines.append(f"  {side:6}{''.join(cells)}")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
