"""Measure Django tasks, beside django-ox, django-tasks-db and procrastinate."""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time

from benchmarks.databases import Database, Databases
from benchmarks.workers import Fleet

OURS = "mistral_sched"
_OX = "ox_worker --interval=0.01 --concurrency="
_DB = "db_worker --interval=0.01 --no-startup-delay"
WORKERS = {
    OURS: [["sched engine"]],
    "django-ox": [[f"{_OX}1"], [f"{_OX}1"] * 2, [f"{_OX}4"], [f"{_OX}4"] * 2],
    "django-tasks-db": [[_DB], [_DB] * 2, [_DB] * 4],
    "procrastinate": [[f"procrastinate worker --concurrency={n}"] * 2 for n in (1, 10)]
    + [["procrastinate worker --concurrency=10"]],
}
"""The ways to run each contender's worker processes. Ours has its defaults, and a peer its best."""
THROUGH = {
    "One task in each `atomic()`": ("nothing", 1),
    "The same, and each task makes a query": ("query", 1),
    "The same, as `async def`": ("async_query", 1),
    "100 tasks in each `atomic()`": ("nothing", 100),
}
DRAINS = {"Drain a backlog": "nothing", "Drain tasks that make a query": "query"}
LATENESS = "From the commit to the start, median ms"


class Site(Fleet):
    """A client process, which enqueues on request, and any workers."""

    def __init__(self, contender: str, db: Database) -> None:
        super().__init__("")
        self._variables = {
            "DJANGO_SETTINGS_MODULE": "benchmarks.django_site.settings",
            "BENCHMARK_BACKEND": contender,
            "BENCHMARK_DATABASE": db.url,
        }
        python, env = [sys.executable, "-m"], os.environ | self._variables
        subprocess.run([*python, "django", "migrate", "-v0"], env=env, check=True)
        db.check_durable()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        client = subprocess.Popen([*python, "benchmarks.django_site"], env=env, **pipes)
        self._client = self.enter_context(client)

    def enqueue(self, task: str, count: int, together: int, gap: float = 0) -> list[float]:
        print(task, count, together, gap, file=self._client.stdin, flush=True)
        return [float(word) for word in self._client.stdout.readline().split()]

    def work(self, commands: list[str]) -> None:
        for command in commands:
            self.spawn("django", *command.split(), **self._variables)

    def starts(self, count: int) -> list[float]:
        return [start.time for start in sorted(self.collect(count))]


def trial(
    databases: Databases, store: str, contender: str, workers: list[str], count: int
) -> dict[str, float]:
    figures = {}
    for title, task in DRAINS.items():
        with databases.fresh(store) as db, Site(contender, db) as site:
            backlog = count * (10 if contender == OURS else 1)  # so that each takes a while
            site.enqueue(task, backlog, 1000)
            db.analyze()
            site.work(workers)
            starts = site.starts(backlog)
            figures[title] = backlog / (max(starts) - min(starts))
    with databases.fresh(store) as db, Site(contender, db) as site:
        site.work(workers)
        site.enqueue("query", 100, 1, 0.02)  # until every worker is up
        site.starts(100)
        for title, (task, together) in THROUGH.items():
            db.settle()
            began, *_ = site.enqueue(task, count, together)
            figures[title] = count / (max(site.starts(count)) - began)
            time.sleep(0.2)
        _, *commits = site.enqueue("nothing", count // 20, 1, 0.03)
        waits = zip(commits, site.starts(len(commits)), strict=True)
        figures[LATENESS] = 1000 * statistics.median(start - commit for commit, start in waits)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench-django", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke test; the figures are poor")
    parser.add_argument("--store", choices=("postgresql", "mysql", "sqlite"), default="postgresql")
    parser.add_argument("--only", choices=WORKERS, nargs="+", default=list(WORKERS))
    parser.add_argument("--runs", type=int, default=3, help="the median of so many is taken")
    args = parser.parse_args()
    if args.store != "postgresql":
        with contextlib.suppress(ValueError):
            args.only.remove("procrastinate")
    ways = [(name, tuple(w)) for name in args.only for w in WORKERS[name][: args.quick or None]]
    runs: dict[tuple[str, tuple[str, ...]], list[dict[str, float]]] = {way: [] for way in ways}
    with Databases([]) as databases:
        for _ in range(1 if args.quick else args.runs):
            for name, workers in ways:
                figures = trial(
                    databases, args.store, name, [*workers], 100 if args.quick else 2000
                )
                runs[name, workers].append(figures)
                print(name, workers, *(f"{f:.1f}" for f in figures.values()), file=sys.stderr)

    print(f"| Tasks a second | {' | '.join(args.only)} |\n|---|{'--:|' * len(args.only)}")
    for title in (*THROUGH, *DRAINS, LATENESS):
        best, digits = (min, 1) if title == LATENESS else (max, 0)
        cells = (
            best(
                statistics.median(run[title] for run in runs[way]) for way in ways if way[0] == name
            )
            for name in args.only
        )
        print(f"| {title} | {' | '.join(f'{cell:,.{digits}f}' for cell in cells)} |")


if __name__ == "__main__":
    main()
