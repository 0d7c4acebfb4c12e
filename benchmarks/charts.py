"""Throughput bars and lateness distributions."""

from __future__ import annotations

import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.report import Rounds, pooled
from benchmarks.scenarios import LATENESS, RATE, SCENARIOS


def draw(results: dict[str, dict[str, Rounds]], directory: Path) -> None:
    for name, figure_name, keys, plot in (
        ("throughput", RATE, ("drain", "burst", "one-producer", "bulk"), _bars),
        ("features", RATE, ("session", "skip", "skip-many", "serial"), _bars),
        ("lateness", LATENESS, ("delayed", "due-now"), _distribution),
    ):
        panels = {
            key: measured
            for key in keys
            if (measured := {who: rounds for who, rounds in results.get(key, {}).items() if rounds})
        }
        if not panels:
            continue
        columns, rows = min(len(panels), 2), (len(panels) + 1) // 2
        figure = Figure(figsize=(6 * columns, 3.8 * rows), layout="constrained")
        for index, (key, measured) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, index)
            axes.set_title(SCENARIOS[key].title, loc="left")
            axes.set_xlabel(figure_name if figure_name == RATE else "ms late; below 0 is early")
            axes.spines[["top", "right"]].set_visible(False)
            plot(axes, measured)
        figure.savefig(directory / f"{name}.png", dpi=90)


def _bars(axes: Axes, results: dict[str, Rounds]) -> None:
    rates = {name: [figures[RATE] for figures in rounds] for name, rounds in results.items()}
    for name in sorted(rates, key=lambda name: statistics.median(rates[name])):
        median, low, high = statistics.median(rates[name]), min(rates[name]), max(rates[name])
        ours = name.startswith(("default", "legacy"))
        colour = "#1f6fb2" if ours else "#d9d9d9" if name == "floor" else "#8c8c8c"
        axes.barh(name, median, xerr=[[median - low], [high - median]], color=colour)
        axes.text(high, name, f" {median:,.0f}", va="center")
    axes.margins(x=0.15)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _distribution(axes: Axes, results: dict[str, Rounds]) -> None:
    for name, rounds in results.items():
        axes.ecdf(pooled(rounds), label=name, linewidth=2.5 if name == "default" else 1.2)
    axes.set_xscale("symlog", linthresh=1)
    axes.set_ylabel("share of jobs")
    axes.legend(
        fontsize="small", frameon=False, ncols=4, loc="upper center", bbox_to_anchor=(0.5, -0.2)
    )
