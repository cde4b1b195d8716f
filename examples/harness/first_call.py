"""A process of `compile_time.py`. It builds a model, waits for a line, and prints the first call's seconds.

Its arguments are the model, the batch size, and either an effort or "stock".
"""

import sys
import time

import torch

from . import models


@torch.no_grad()
def main(name: str, batch: str, side: str) -> None:
    torch.backends.cudnn.benchmark = True
    work = models.workload(name, int(batch), 512, torch.bfloat16)
    torch.cuda.synchronize()
    print("ready", flush=True)
    if not sys.stdin.readline():
        return
    start = time.perf_counter()
    if side != "stock":
        import inductor_ext

        inductor_ext.config.mode, inductor_ext.config.effort = "auto", side
    torch.compile(work.fn, dynamic=False)(*work.args)
    torch.cuda.synchronize()
    print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
