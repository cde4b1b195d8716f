"""Compiles a model once with a dynamic batch, and times it against stock's dynamic compile at many sizes.

Dynamo compiles a batch of 1 separately, on both sides.

  python examples/dynamic.py resnet50
  python examples/dynamic.py blocks:mlp --batch $(seq 512)
"""

import argparse
import dataclasses
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from harness import benchmark, measure, models
from torch._dynamo.utils import counters

import inductor_ext

_SIDES = ("default", "ours")
_BATCHES = [2, 3, 4, 7, 8, 15, 16, 31, 33, 64, 100, 129, 256, 512]


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", metavar="MODEL", type=models.known, help=models.HELP)
    parser.add_argument("--first", type=benchmark.positive, default=4, help="the first call's batch (4)")
    parser.add_argument("--batch", type=benchmark.positive, nargs="+", default=_BATCHES, help="to be timed")
    parser.add_argument("--rounds", type=benchmark.positive, default=9, help="timed turns for each side (9)")
    parser.add_argument("--report", action="store_true", help="print what was chosen")
    options = parser.parse_args(arguments)
    benchmark.require_gpu()
    torch.backends.cudnn.benchmark = True
    whole = models.workload(options.model, max(options.first, *options.batch), 512, torch.bfloat16)
    functions = {side: torch.compile(whole.fn, options=measure.OPTIONS[side]) for side in _SIDES}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:

        def call(side: str, x: torch.Tensor) -> object:
            with measure.compiling(side, Path(caches)):
                return functions[side](x)

        first = whole.inputs[0][: options.first].clone()
        torch._dynamo.maybe_mark_dynamic(first, 0)
        for side in _SIDES:
            start = time.perf_counter()
            call(side, first)
            print(f"{side} compiled in {time.perf_counter() - start:.0f} s", flush=True)
        print(f"{'batch':>6}{'default us':>12}{'ours us':>12}{'speedup':>9}{'by wall':>9}")
        for batch in options.batch:
            work = dataclasses.replace(whole, inputs=(whole.inputs[0][:batch].clone(),))
            graphs = counters["stats"]["unique_graphs"]
            stock, ours = (call(side, *work.args) for side in _SIDES)
            note = "  recompiled" * (counters["stats"]["unique_graphs"] > graphs)
            # Both are within the same distance of the exact result, so this is a loose but cheap check.
            if measure.error(ours, stock) > 0.05:
                sys.exit(f"Our result differs from stock's at batch {batch}.")
            times = measure.time_in_turns(work, functions, options.rounds)
            (gpu, wall), (our_gpu, our_wall) = (times[side] for side in _SIDES)
            print(f"{batch:6}{gpu:12.1f}{our_gpu:12.1f}{gpu / our_gpu:8.2f}x{wall / our_wall:8.2f}x{note}")
    if options.report:
        print(f"\n{inductor_ext.report().details()}")


if __name__ == "__main__":
    main()
