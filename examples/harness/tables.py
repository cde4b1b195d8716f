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
    lines += [f"  {name:12}cannot run this" for name in result.get("cannot_run", ())]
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


def fastest_stock(sides: dict[str, Any]) -> tuple[float, str]:
    """The GPU time and the name of the fastest side that stock compiled."""
    return min((its["gpu_us"], side) for side, its in sides.items() if side not in ("eager", "ours"))


def overview(results: list[dict[str, Any]]) -> str:
    """A line for each result: ours against the fastest stock side, and its peak memory against default's."""
    width = max(len(result["name"]) for result in results) + 2
    lines = [
        f"{'':{width}}{'fastest stock':14}{'its us':>10}{'our us':>10}{'speedup':>9}"
        f"{'over default':>14}{'default MB':>12}{'our MB':>10}"
    ]
    for result in results:
        sides = result["sides"]
        us, best = fastest_stock(sides)
        speedups = [
            f"{result[key]:.2f}x" if result["accurate"] else "wrong"
            for key in ("speedup", "speedup_over_default")
        ]
        lines.append(
            f"{result['name']:{width}}{best:14}{us:10.1f}{sides['ours']['gpu_us']:10.1f}"
            f"{speedups[0]:>9}{speedups[1]:>14}"
            f"{sides['default']['peak_bytes'] / 1e6:12.1f}{sides['ours']['peak_bytes'] / 1e6:10.1f}"
        )
    return "\n".join(lines)


def summary(results: list[dict[str, Any]]) -> str:
    if not all(result["accurate"] for result in results):
        return "There is no mean, since some times do not count."
    mean = statistics.geometric_mean(result["speedup"] for result in results)
    worst = min(results, key=lambda result: result["speedup"])
    return f"The geometric mean is {mean:.2f}x, and the worst {worst['speedup']:.2f}x: {worst['name']}."
