"""Time a join-heavy workflow in real Mistral, under its two schedulers and under ours.

Each scheduler gets an API and two engines, on MariaDB and RabbitMQ, with Mistral's default options.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import tempfile
import time

from benchmarks.checks import BenchmarkError
from benchmarks.databases import Database, Databases
from tests.in_mistral.site import OURS, Site
from tests.support.rabbitmq import RabbitMQ

SCHEDULERS = ("legacy", "default", OURS)


def tasks_of(stages: int, width: int) -> dict[str, dict[str, object]]:
    """Stage after stage, `width` tasks fan out and are joined."""
    tasks: dict[str, dict[str, object]] = {"join0": {}}
    for stage in range(1, stages + 1):
        branches = [f"branch{stage}_{number}" for number in range(width)]
        tasks[f"join{stage - 1}"]["on-success"] = branches
        tasks |= {name: {"on-success": f"join{stage}"} for name in branches}
        tasks[f"join{stage}"] = {"join": "all"}
    return {name: {"action": "std.noop", **task} for name, task in tasks.items()}


def run_once(site: Site, database: Database, tasks: int) -> tuple[float, int]:
    def statements() -> int:
        return (database.statements() or 0) - site.statements_sent

    before, began = statements(), time.monotonic()
    execution = site.execute("joins")
    outcome = site.outcome(execution)
    figures = time.monotonic() - began, statements() - before
    if outcome != "SUCCESS" or list(site.tasks(execution).values()) != [("SUCCESS", 1)] * tasks:
        raise BenchmarkError(f"not every task ran exactly once: {site.tasks(execution)}")
    return figures


def measure(
    scheduler: str, database: Database, broker: RabbitMQ, args: argparse.Namespace
) -> list[tuple[float, int]]:
    tasks = tasks_of(args.stages, args.width)
    with (
        tempfile.TemporaryDirectory() as directory,
        Site(database.url, broker.transport_url, directory) as site,
    ):
        site.configure(scheduler)
        site.install()
        database.check_durable()
        site.start_api()
        site.start_engines("ab")
        site.define(json.dumps({"version": "2.0", "joins": {"tasks": tasks}}))
        run_once(site, database, len(tasks))  # fills Mistral's caches
        return [run_once(site, database, len(tasks)) for _ in range(args.runs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"stages": 10, "width": 4, "runs": 3, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    if min(args.stages, args.width, args.runs, args.rounds) < 1:
        parser.error("--stages, --width, --runs and --rounds must each be at least 1")

    runs: dict[str, list[tuple[float, int]]] = {scheduler: [] for scheduler in SCHEDULERS}
    with Databases([]) as databases, RabbitMQ() as broker:
        for number in range(args.rounds):  # interleaved, because the machine's speed drifts
            for scheduler in SCHEDULERS[::-1] if number % 2 else SCHEDULERS:
                print(f"[round {number + 1}/{args.rounds}] {scheduler}", file=sys.stderr)
                with databases.fresh("mysql") as database:
                    runs[scheduler] += measure(scheduler, database, broker, args)

    total = args.runs * args.rounds
    print(f"{args.stages} joins of {args.width} tasks; the median and range of {total} runs\n")
    print("| Scheduler | Wall time, s | Statements |\n|---|---|---|")
    for scheduler, figures in runs.items():
        seconds, counts = zip(*figures, strict=True)
        print(f"| `{scheduler}` | {_spread(seconds, 2)} | {_spread(counts, 0)} |")


def _spread(values: tuple[float, ...], digits: int) -> str:
    low, middle, high = (f"{f(values):,.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"FAILED: {error}")
