"""Prints the versions and the GPU, then runs each strategy on a small problem and compares it with eager."""

import argparse
import contextlib
import importlib.util
import os
import subprocess
import sys

import torch

from . import _selfcheck, _startup, _version, config, testing


def main() -> int:
    argparse.ArgumentParser(prog="python -m inductor_ext", description=__doc__).parse_args()
    on_gpu, interpreting = torch.cuda.is_available(), os.environ.get("TRITON_INTERPRET") == "1"
    can_run = on_gpu or importlib.util.find_spec("numpy")
    if can_run and not (on_gpu or interpreting or _startup.why_off):  # Triton has read the variable by now
        environment = {**os.environ, "TRITON_INTERPRET": "1"}
        return subprocess.call([sys.executable, "-m", "inductor_ext"], env=environment)
    for name, value in {**_version.versions(), "mode": config.mode, "effort": config.effort}.items():
        print(f"{name:14}{value}")
    print(f"{'GPU':14}{_gpu() if on_gpu else 'none'}\n")
    if _startup.why_off:
        print(_startup.why_off)
        return 1
    if not can_run:
        print("With no GPU the self-check runs in Triton's interpreter, which needs NumPy: pip install numpy")
        return 1
    failed = False
    with testing.interpreter() if interpreting else contextlib.nullcontext():
        for check in _selfcheck.ALL:
            passed, verdict = check.run("cpu" if interpreting else "cuda")
            print(f"{check.op:19}{check.label:36}{verdict}", flush=True)
            failed |= not passed
    where = "in Triton's interpreter" if interpreting else "on the GPU"
    print(f"\nThe self-check {'FAILED' if failed else 'passed'} {where}.")
    return int(failed)


def _gpu() -> str:
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"


if __name__ == "__main__":
    sys.exit(main())
