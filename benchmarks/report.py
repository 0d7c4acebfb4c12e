"""Turns the rounds' figures into tables."""

from __future__ import annotations

import os
import platform
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from benchmarks import release
from benchmarks.scenarios import LATENESS, RATE, SCENARIOS, Figures
from benchmarks.workflows import STEP_RATE

OPTIONS = "options"
Rounds = list[Figures]

_PACKAGES = (
    "mistral-sched",
    "SQLAlchemy",
    "psycopg2-binary",
    "PyMySQL",
    "pgqueuer",
    "gylo",
    "asyncpg",
    "uvloop",
    "procrastinate",
    "dbos",
    "absurd-sdk",
    "APScheduler",
    "mistral",
)
_OPTION_LABELS = {"batch_size": "batch {}", "polling_interval": "polls every {} s", "wake": "woken"}


def setting(servers: dict[str, str], rounds: int, quick: bool) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    memory = psutil.virtual_memory().total / 2**30
    packages = {p: d.version for p in _PACKAGES for d in metadata.distributions(name=p)}
    return {
        "hardware": f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB",
        "versions": {"Python": platform.python_version(), **servers, **packages},
        "rounds": rounds,
        "quick": quick,
    }


def updated(earlier: dict[str, Any], latest: dict[str, Any]) -> dict[str, Any]:
    """The latest results, with the other scenarios of an earlier run that is comparable."""
    old, new = earlier["setting"], latest["setting"]
    if (old["hardware"], old["quick"]) != (new["hardware"], new["quick"]):
        return latest
    results = earlier["results"] | latest["results"]
    results = {key: results[key] for key in SCENARIOS if key in results}
    rounds = max(len(figures) for by_name in results.values() for figures in by_name.values())
    setting = new | {"versions": old["versions"] | new["versions"], "rounds": rounds}
    return {"setting": setting, "results": results}


def markdown(document: dict[str, Any]) -> str:
    about = document["setting"]
    versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
    caveat = " This was a quick run: its figures mean nothing." if about["quick"] else ""
    parts = [f"{about['hardware']}. {versions}. Rounds: {about['rounds']}.{caveat}"]
    for key, results in document["results"].items():
        if measured := {name: rounds for name, rounds in results.items() if rounds}:
            parts += [f"### {SCENARIOS[key].title}", _table(measured)]
    return "\n\n".join(parts) + "\n"


def one_line(figures: Figures) -> str:
    return ", ".join(f"{name} {text}" for name, text in _cells([figures]).items())


def pooled(rounds: Rounds) -> list[float]:
    return sorted(sample for figures in rounds for sample in figures[LATENESS])


def _table(results: dict[str, Rounds]) -> str:
    rows = {name: _cells(rounds) | _ratios(rounds, results) for name, rounds in results.items()}
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [["", *columns], ["---", *["--:"] * len(columns)]]
    for name, row in rows.items():
        options = results[name][0][OPTIONS]
        chosen = [
            text.format(options[key]) for key, text in _OPTION_LABELS.items() if key in options
        ]
        label = ", ".join([name, *chosen])
        lines.append([label, *(row.get(column, "") for column in columns)])
        if name.endswith(release.SUFFIX) and (ours := name.removesuffix(release.SUFFIX)) in results:
            row = _over_release(results[ours], results[name])
            label = f"{ours}, over {release.VERSION}"
            lines.append([label, *(row.get(column, "") for column in columns)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(rounds: Rounds) -> dict[str, str]:
    cells = {}
    for name in rounds[0]:
        if name == LATENESS:
            samples = pooled(rounds)
            cells["median, ms"] = _spread([statistics.median(f[name]) for f in rounds])
            cells["p99, ms"] = _number(samples[int(0.99 * (len(samples) - 1))])
            cells["earliest, ms"] = _number(samples[0])
            cells["early"] = f"{sum(sample < 0 for sample in samples)} of {len(samples)}"
        elif name != OPTIONS and rounds[0][name] is not None:
            values = [figures[name] for figures in rounds]
            minor = name in ("statements/job", "statements/step")
            cells[name] = _number(statistics.median(values)) if minor else _spread(values)
    return cells


def _ratios(rounds: Rounds, results: dict[str, Rounds]) -> dict[str, str]:
    """Medians of ratios within a round, so that a slow spell of the disk cancels out."""
    rate = STEP_RATE if STEP_RATE in rounds[0] else RATE

    def ratio(ours: Rounds, theirs: Rounds) -> float:
        return statistics.median(a[rate] / b[rate] for a, b in zip(ours, theirs, strict=False))

    cells = {}
    if rate in rounds[0] and (ours := results.get("default") or results.get("default-async")):
        cells["default is"] = f"{_number(ratio(ours, rounds))}x"
    if rate in rounds[0] and "floor" in results:
        cells["of the floor"] = f"{_number(100 * ratio(rounds, results['floor']))}%"
    return cells


def _over_release(ours: Rounds, theirs: Rounds) -> dict[str, str]:
    """Each figure as a multiple of the release's, taken within a round."""
    ratios = defaultdict(list)
    for new, old in zip(map(_numbers, ours), map(_numbers, theirs), strict=False):
        for name in new:
            if old.get(name):
                ratios[name].append(new[name] / old[name])
    return {name: f"{_number(statistics.median(values))}x" for name, values in ratios.items()}


def _numbers(figures: Figures) -> dict[str, float]:
    if LATENESS in figures:
        return {"median, ms": statistics.median(figures[LATENESS])}
    return {name: value for name, value in figures.items() if isinstance(value, int | float)}


def _spread(values: Sequence[Any]) -> str:
    if any(isinstance(value, str) for value in values):
        return ", ".join(dict.fromkeys(map(str, values)))
    median, low, high = map(_number, (statistics.median(values), min(values), max(values)))
    return median if low == high else f"{median} ({low} to {high})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
