"""Prints the figures of a benchmark."""

import statistics
from typing import Any

from . import breakdown

_LONGEST = 5  # kernels that are printed. The JSON has them all.


def table(result: dict[str, Any]) -> str:
    unit, amount = ("TFLOP/s", result["flops"] / 1e6) if result["flops"] else ("GB/s", result["bytes"] / 1e3)
    lines = [
        result["name"],
        f"{'':14}{'GPU us':>10}{'wall us':>10}{'compile s':>11}{'error':>10}{'peak MB':>10}",
    ]
    lines[-1] += f"{unit:>10}" if amount else ""
    for name, side in result["sides"].items():
        lines.append(f"  {name:12}{side['gpu_us']:10.1f}{side['wall_us']:10.1f}")
        lines[-1] += f"{side['compile_seconds']:11.1f}{side['error']:10.1e}{side['peak_bytes'] / 1e6:10.1f}"
        lines[-1] += f"{amount / side['gpu_us']:10.1f}" if amount else ""
    if result["accurate"]:
        lines.append(
            f"  ours over the fastest stock compile: {result['speedup']:.2f}x on the GPU, "
            f"{result['wall_speedup']:.2f}x by the wall clock"
        )
    else:
        lines.append("  our error is too large, so its time does not count")
    lines += breakdown.table(result.get("kinds", {}))
    for name, kernel in list(result.get("kernels", {}).get("ours", {}).items())[:_LONGEST]:
        lines.append(f"  {kernel['us']:10.1f} us in {kernel['calls']:4} calls of {name[:80]}")
    return "\n".join(lines)


def summary(results: list[dict[str, Any]]) -> str:
    if not all(result["accurate"] for result in results):
        return "There is no mean, since some times do not count."
    mean = statistics.geometric_mean(result["speedup"] for result in results)
    worst = min(results, key=lambda result: result["speedup"])
    return f"The geometric mean is {mean:.2f}x, and the worst {worst['speedup']:.2f}x: {worst['name']}."
