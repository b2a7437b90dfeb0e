"""The chart in the README, which race.py draws from its results."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PATH = Path(__file__).parents[1] / "docs" / "benchmark.svg"


def draw(ratios, mean):
    """`ratios` has JAX's time over ours for each workload."""
    names = sorted(ratios, key=ratios.get)
    figure = Figure((7, 2.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(names, [ratios[name] for name in names], color="#3572a5")
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_title("A prepared gradient against JAX's, on 2 cores", loc="left")
    axes.set_xlabel(f"Times as fast as JAX (the line). The geometric mean is {mean:.1f}.")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gradrules"}):
        figure.savefig(PATH, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
