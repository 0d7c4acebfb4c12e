"""Workloads for jobs that have ended: their results, their records, and groups of them."""

from __future__ import annotations

import random
import statistics
import time
from typing import Any

from benchmarks.checks import BenchmarkError, check_count
from benchmarks.contenders.base import Load
from benchmarks.growth import UNSERVED, Costs, compare
from benchmarks.process import PATIENCE
from benchmarks.trial import Trial
from tests.support.rabbitmq import RabbitMQ

RECORDS = "scheduler_history"
_STEADY = Load(duration=0.5, rate=50)


def result(trial: Trial, **options: Any) -> Costs:
    (engine,) = trial.start(**options)
    client = trial.start_client(**options)
    client.call("time_lookup")  # so that it is connected
    # The client is waiting by the time a job ends, and at any point between two of its polls.
    rng = random.Random(0)
    lengths = [rng.uniform(0.1, 0.6) for _ in range(3 if trial.quick else 40)]
    waits = [client.call("time_result", engine.call("schedule_kept", each)) for each in lengths]
    return {"median, ms": statistics.median(waits), "worst, ms": max(waits)}


def result_through_broker(trial: Trial) -> Costs:
    broker = trial.enter_context(RabbitMQ())
    return result(trial, broker_wake_ups=True, transport_url=broker.url)


def beside_records(trial: Trial) -> Costs:
    (engine,) = trial.start()
    count = 1000 if trial.quick else 1_000_000

    def measure(records: int) -> Costs:
        check_count("records", trial.db.count(RECORDS), records)
        trial.db.settle()
        # Spread over seconds, so that one slow spell of the disk does not decide it.
        calls = {"schedule, ms": "time_schedule", "poll, ms": "time_poll"}
        turns = [
            {name: engine.call(method) for name, method in calls.items()}
            for _ in range(1 if trial.quick else 15)
        ]
        return {name: statistics.median(turn[name] for turn in turns) for name in calls}

    measure(0)  # or only the first would be cold, and poll an empty table
    before = measure(0)
    for _ in range(10):  # so that each call is answered in time
        engine.call("add_records", count // 10)
    return compare(0, before, count, measure(count))


def groups(trial: Trial) -> Costs:
    """A client retries failed jobs, then cancels them. Nobody serves them, so none is run."""
    (engine,) = trial.start()
    client = trial.start_client()
    trial.engines.remove(client)  # or `run` would ask it for its jobs while it is busy
    count = 1000 if trial.quick else 100_000
    client.call("add_failed", count, UNSERVED)
    trial.db.settle()

    def others() -> list[float]:
        return trial.run(_STEADY, [engine], drain=False).lateness

    figures = _lateness("before", [ms for _ in range(1 if trial.quick else 6) for ms in others()])
    for method in ("retry_all", "cancel_all"):
        give_up_at = time.monotonic() + PATIENCE
        client.send("time_group", method, UNSERVED)
        late = others()
        while not client.has_answered():
            if time.monotonic() > give_up_at:
                raise BenchmarkError(f"{method} did not return in {PATIENCE} s")
            late += others()
        changed, seconds = client.receive()
        check_count(f"jobs changed by {method}", changed, count)
        figures |= {f"{method}, s": seconds, **_lateness(f"in {method}", late)}
    trial.run(Load(count=1), [engine])  # it waits for an empty table
    return figures


def _lateness(when: str, samples: list[float]) -> Costs:
    return {
        f"median lateness {when}, ms": statistics.median(samples),
        f"worst {when}, ms": max(samples),
    }
