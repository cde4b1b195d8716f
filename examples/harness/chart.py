"""Draws the figures that a speedup script has written as JSON. Needs matplotlib."""

import importlib
from pathlib import Path
from typing import Any

_SIDES = {
    "eager": "#b8b8b8",
    "default": "#6f6f6f",
    "freezing": "#4c9a6a",
    "max-autotune": "#e0a030",
    "ours": "#1f6fc4",
}


def draw(run: dict[str, Any], picture: Path) -> None:
    """A group of bars for each result whose time counts: its speed over default `torch.compile`."""
    results = [result for result in run["results"] if result["accurate"]]
    sides = [side for side in _SIDES if any(side in result["sides"] for result in results)]
    size = 8, 1.2 + 0.17 * (len(sides) + 1) * len(results)
    figure = importlib.import_module("matplotlib.figure").Figure(size, layout="constrained")
    axes, height = figure.subplots(), 1 / (len(sides) + 1)
    for i, side in enumerate(sides):
        speeds = {
            row + (i - (len(sides) - 1) / 2) * height: times["default"]["gpu_us"] / times[side]["gpu_us"]
            for row, times in enumerate(result["sides"] for result in results)
            if side in times
        }
        bars = axes.barh(list(speeds), list(speeds.values()), height, color=_SIDES[side], label=side)
        axes.bar_label(bars, fmt="%.2fx", padding=2, fontsize=8)
    axes.set_yticks(range(len(results)), [result["name"].replace(" ", "\n", 1) for result in results])
    axes.set_xlabel(f"Speed over default torch.compile ({run['gpu']}, torch {run['torch']})")
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(sides), frameon=False)
    # With these, equal figures give an equal file, whose text stays text.
    with importlib.import_module("matplotlib").rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)
