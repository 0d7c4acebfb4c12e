"""Workloads for workflows: steps, sleeps, signals and children.

A contender has `begin(workflow, *args)`, which returns an id. Its `signal(id)` sends the time.
"""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks import growth
from benchmarks.checks import BenchmarkError, check_count, check_doubled, check_exactly_once
from benchmarks.contenders.base import Load
from benchmarks.growth import Costs
from benchmarks.process import PATIENCE, Process
from benchmarks.trial import Trial
from benchmarks.workflow_job import End

STEP_RATE = "steps/s"
_STEPS_PER_JOB = 10**6
_WEEK = 7 * 86400


class _Notes(NamedTuple):
    starts: list[tuple[int, float]]
    ends: list[End]

    @property
    def started(self) -> list[int]:
        return [number for number, _ in self.starts]


def steps(trial: Trial, jobs: int) -> dict[str, Any]:
    """The jobs begin their steps at one moment, so nobody pays for finding or starting them."""
    (engine,) = trial.start(warm_up=False, in_memory_workers=jobs)

    def measure(span: float) -> dict[str, Any]:
        engine.call("hold_jobs", True)
        recorded = trial.db.count(trial.entry.steps)
        since = time.time() + 1.5
        for index in range(jobs):
            engine.call("begin", "steps", index * _STEPS_PER_JOB, since, since + span)
        time.sleep(max(0, since - 0.05 - time.time()))
        before = trial.db.statements()
        _await(trial, "ended", jobs)
        after, notes = trial.db.statements(), _take_notes(trial)

        if not all(end.value for end in notes.ends):
            raise BenchmarkError(f"the {jobs} jobs were not all running in time")
        numbers = [end.number + n for end in notes.ends for n in range(len(end.value))]
        check_exactly_once(numbers, notes.started)
        check_doubled(numbers, [result for end in notes.ends for result in end.value])
        check_count("recorded steps", trial.db.count(trial.entry.steps) - recorded, len(numbers))
        engine.call("hold_jobs", False)
        _await_empty(trial)
        return {
            STEP_RATE: len(numbers) / (max(end.at for end in notes.ends) - since),
            "statements/step": None if after is None else (after - before) / len(numbers),
        }

    if not trial.quick:
        measure(0.3)  # for its connections and caches
    return measure(0.3 if trial.quick else 3)


def sleeps(trial: Trial) -> dict[str, Any]:
    (engine,) = trial.start(warm_up=False)
    rng = random.Random(0)

    def measure(count: int, shortest: float) -> list[float]:
        lengths = [rng.uniform(shortest, 4 * shortest) for _ in range(count)]
        for number, seconds in enumerate(lengths):
            engine.call("begin", "sleep", number, seconds)
            time.sleep(0.02)
        notes = _finish(trial, count)
        # Some run a job again from its top, so it is the first start that began the sleep.
        began = dict(reversed(notes.starts))
        return [1000 * (at - began[number] - lengths[number]) for number, at, _ in notes.ends]

    measure(10, 0.1)
    return {"lateness": measure(10, 0.1) if trial.quick else measure(200, 1)}


def signals(trial: Trial) -> dict[str, Any]:
    (engine,) = trial.start(warm_up=False)
    client = trial.start_client()
    rng = random.Random(0)

    def measure(count: int) -> list[float]:
        ids = [engine.call("begin", "receive", number) for number in range(count)]
        _await(trial, "started", count)
        time.sleep(0.5)  # for the last of them to be waiting
        for each in ids:
            client.call("signal", each)
            time.sleep(rng.uniform(0.05, 0.15))  # so that it comes at any point between two polls
        return [1000 * (at - sent) for _, at, sent in _finish(trial, count).ends]

    if not trial.quick:
        measure(3)
    return {"lateness": measure(3 if trial.quick else 80)}


def idle_beside(trial: Trial, sleeping: bool) -> Costs:
    """A client stores the jobs, so that the engine's memory is only what it costs to have them."""
    (engine,) = trial.start()
    trial.run(Load(count=100, per_call=100, seconds=0.02))  # so that every worker has its thread
    client = trial.start_client()
    count = 100 if trial.quick else 100_000
    before = {"threads before": engine.threads(), "MB before": engine.megabytes()}
    if sleeping:
        client.call("begin_long_sleeps", count, _WEEK)
        _until(
            "not every job began to sleep", lambda: trial.db.count(trial.entry.steps) == count, 1
        )
    else:
        trial.produce(Load(count=count, per_call=1000, delay=(_WEEK, _WEEK)), [client])
    # Each sleeper leaves a dead row, which polls read until autovacuum happens to come by.
    first = growth.idle_costs(trial, engine, stored=count)
    trial.db.analyze()
    costs = growth.idle_costs(trial, engine, stored=count)
    if "pages read/min" in first:
        costs["pages read/min before VACUUM"] = first["pages read/min"]
    return before | {"threads": engine.threads(), "MB": engine.megabytes()} | costs


def fan_in(trial: Trial) -> Costs:
    trial.start(warm_up=False)
    _gather(trial, 20)  # for its connections and caches
    return {"jobs/s": _gather(trial, 50 if trial.quick else 2000)}


def fan_in_beside_plain(trial: Trial, engines: int) -> Costs:
    trial.start(engines, warm_up=False)
    small = 100 if trial.quick else 10_000
    _plain(trial, small)  # or the first alone would pay for the server's new files
    _gather(trial, small)
    figures, rates = {}, []
    for count in (small, 10 * small):
        plain, children = _plain(trial, count), _gather(trial, count)
        rates.append(children)
        figures |= {
            f"plain jobs/s at {count:,}": plain,
            f"children/s at {count:,}": children,
            f"% of plain at {count:,}": 100 * children / plain,
        }
    return figures | {"time a child: times more": rates[0] / rates[1]}


def _gather(trial: Trial, count: int) -> float:
    """Children a second, from the call that stores the parent until it has their results."""
    trial.db.analyze()
    began = time.time()
    trial.engines[0].call("begin", "fan_in", count)
    notes = _finish(trial, 1)
    (end,) = notes.ends
    check_exactly_once(list(range(count)), notes.started)
    check_doubled(list(range(count)), end.value)
    return count / (end.at - began)


def _plain(trial: Trial, count: int) -> float:
    """Jobs a second, from before they are built until all have run and been removed."""
    trial.db.analyze()
    began = time.time()
    trial.engines[0].call("schedule_doubles", count)
    _await(trial, "started", count)
    _await_empty(trial)
    took = time.time() - began
    check_exactly_once(list(range(count)), _take_notes(trial).started)
    return count / took


def _finish(trial: Trial, count: int) -> _Notes:
    """Wait for the workflows numbered from 0, and check that each ended once."""
    _await(trial, "ended", count)
    _await_empty(trial)
    notes = _take_notes(trial)
    check_exactly_once(list(range(count)), [end.number for end in notes.ends])
    return notes


def _running(trial: Trial) -> list[Process]:
    return [engine for engine in trial.engines if not engine.is_client]


def _await(trial: Trial, event: str, wanted: int) -> None:
    engines = _running(trial)
    pause = 1 if len(engines) == 1 else 0.005
    _until(
        f"fewer than {wanted} jobs have {event}",
        lambda: sum(engine.call(event, wanted, pause) for engine in engines) >= wanted,
    )


def _await_empty(trial: Trial) -> None:
    _until("jobs that have run never finished", lambda: trial.db.is_empty(trial.entry.table))


def _until(problem: str, is_done: Callable[[], bool], pause: float = 0.002) -> None:
    deadline = time.monotonic() + PATIENCE
    while not is_done():
        if time.monotonic() > deadline:
            raise BenchmarkError(problem)
        time.sleep(pause)


def _take_notes(trial: Trial) -> _Notes:
    notes = _Notes([], [])
    for engine in _running(trial):
        starts, ends = engine.call("take_notes")
        notes.starts.extend(starts)
        notes.ends.extend(ends)
    return notes
