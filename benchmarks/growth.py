"""Workloads at two sizes, ten times apart, to show whether a cost stays flat.

Both sizes use one database, the smaller first, so what it leaves behind counts against the larger.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from benchmarks.checks import BenchmarkError
from benchmarks.contenders.base import Load
from benchmarks.process import PATIENCE, Process
from benchmarks.trial import Trial
from tests.support.servers import connect

Costs = dict[str, float]

_ONE_KEY = Load(feature="serial", keys=range(1))
UNSERVED = "unserved"


def one_key(trial: Trial) -> Costs:
    """The pace of the first jobs in a line. To run all of the longer one would take an hour."""
    engine = trial.start_for(_ONE_KEY)
    sample = 20 if trial.quick else 500

    def measure(size: int, added: int) -> Costs:
        trial.produce(replace(_ONE_KEY, count=added + sample, per_call=added + sample), [engine])
        before, began = engine.call("started", 0, 0), time.time()
        after = engine.call("started", before + sample, PATIENCE / 2)
        took = time.time() - began
        numbers = [number for number, _ in engine.call("history", 0)[1]]
        if after < before + sample or numbers != sorted(set(numbers)):
            raise BenchmarkError("the jobs did not run once each, in order")
        return {"ms a job": 1000 * took / (after - before)}

    return _at_two_sizes(200 if trial.quick else 20_000, measure)


def beside_backlog(trial: Trial) -> Costs:
    engine = trial.start_for(_ONE_KEY)

    def measure(size: int, added: int) -> Costs:
        trial.produce(Load(count=added, per_call=1000, feature="queued", queue=UNSERVED), [engine])
        _check_stored(trial, size)
        trial.db.settle()
        # Timed to the last start: asking whether only the backlog is left would read all of it.
        outcome = trial.run(replace(_ONE_KEY, count=20 if trial.quick else 1000), drain=False)
        _check_stored(trial, size)
        return {"ms a job": 1000 * (outcome.ended - outcome.began) / outcome.jobs}

    return _at_two_sizes(100 if trial.quick else 20_000, measure)


def idle_beside_keys(trial: Trial) -> Costs:
    engine = trial.start_for(_ONE_KEY)

    def measure(size: int, added: int) -> Costs:
        load = Load(count=added, per_call=1000, feature="serial", keys=range(size - added, size))
        # Each key's turn goes to a job that nobody runs, which blocks the one that is served.
        trial.produce(replace(load, queue=UNSERVED), [engine])
        trial.produce(load, [engine])
        return idle_costs(trial, engine, stored=2 * size)

    return _at_two_sizes(50 if trial.quick else 10_000, measure)


def idle_beside_limit(trial: Trial) -> Costs:
    (engine,) = trial.start()
    trial.run(Load(count=1, feature="limited"))  # uses up the day's allowance

    def measure(size: int, added: int) -> Costs:
        trial.produce(Load(count=added, per_call=1000, feature="limited"), [engine])
        return idle_costs(trial, engine, stored=size)

    return _at_two_sizes(50 if trial.quick else 10_000, measure)


def under_snapshot(trial: Trial) -> Costs:
    """Somebody's open transaction keeps vacuum from removing the rows of finished jobs."""
    engines, client = trial.start(2), trial.start_client()
    report = trial.enter_context(connect(trial.db.url))
    report.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    stream = Load(duration=0.5 if trial.quick else 10, rate=200)

    def measure() -> Costs:
        trial.db.settle()
        before = trial.db.pages_read()
        # Not drained: asking whether the table is empty would read all of the dead rows.
        outcome = trial.run(stream, [client], drain=False)
        return {
            "pages a job": (trial.db.pages_read() - before) / outcome.jobs,
            "median lateness, ms": statistics.median(outcome.lateness),
        }

    before, count = measure(), 2000 if trial.quick else 200_000
    trial.run(Load(count=count / 2, per_call=1000), engines)
    time.sleep(0 if trial.quick else 6)  # for the searches that the backlog set off
    return compare(0, before, count, measure())


def _at_two_sizes(size: int, measure: Callable[[int, int], Costs]) -> Costs:
    """`measure` is given the size, and by how much that exceeds the last."""
    return compare(size, measure(size, size), 10 * size, measure(10 * size, 9 * size))


def compare(small_size: int, small: Costs, large_size: int, large: Costs) -> Costs:
    figures = {}
    for name in small:
        figures[f"{name} at {small_size:,}"] = small[name]
        figures[f"{name} at {large_size:,}"] = large[name]
        if small[name]:
            figures[f"{name}: times more"] = large[name] / small[name]
    return figures


def idle_costs(trial: Trial, engine: Process, stored: int) -> Costs:
    def counters() -> dict[str, float | None]:
        return {
            "engine CPU, ms/min": 1000 * engine.call("cpu_seconds"),
            "statements/min": trial.db.statements(),
            "pages read/min": trial.db.pages_read(),
        }

    span = 1 if trial.quick else 60
    trial.db.settle()
    time.sleep(span / 4)  # for the last of the bookkeeping that storing the jobs caused
    before = counters()
    time.sleep(span)
    after = counters()
    _check_stored(trial, stored)
    return {
        name: (total - before[name]) * 60 / span
        for name, total in after.items()
        if total is not None
    }


def _check_stored(trial: Trial, waiting: int) -> None:
    """The jobs that are meant to wait must all be there, and those that ran must be gone."""
    deadline = time.monotonic() + 10
    while (found := trial.db.count(trial.entry.table)) != waiting:
        if time.monotonic() > deadline:
            raise BenchmarkError(f"{waiting} jobs should be waiting, but {found} are stored")
        time.sleep(0.1)
