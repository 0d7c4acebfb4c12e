"""Workloads for several engines: failures, hand-overs and shared load."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.checks import BenchmarkError, check_exactly_once
from benchmarks.contenders.base import Load
from benchmarks.process import PATIENCE, Process
from benchmarks.trial import Trial
from tests.support.rabbitmq import RabbitMQ

NEVER_AFTER = 90
"""A job that has not restarted after so many seconds is reported as never."""


def recovery(trial: Trial, fault: Callable[[Process], None]) -> dict[str, Any]:
    (victim,) = trial.start()
    before = victim.call("started", 0, 0)
    trial.produce(Load(count=1, seconds=3600), [victim])
    if victim.call("started", before + 1, 60) == before:
        raise BenchmarkError("the job did not start")
    # Only now, so that with any contender it is the victim that has the job.
    (peer,) = trial.start(warm_up=False)
    time.sleep(0.5 if trial.quick else 12)  # for the contenders that are still starting
    if peer.call("started", 0, 0):
        raise BenchmarkError("the job started again with its engine alive")

    failed_at = time.time()
    fault(victim)
    peer.call("started", 1, 3 if trial.quick else NEVER_AFTER)
    _, starts = peer.call("history", 0)
    return {"restarted after, s": starts[0][1] - failed_at if starts else "never"}


def hand_over(trial: Trial) -> dict[str, Any]:
    leaving, _ = trial.start(2)
    load = Load(count=20, delay=(0, 1)) if trial.quick else Load(count=250, delay=(0, 5))
    outcome = trial.run(load, [leaving], after_storing=lambda: leaving.call("stop"))
    return {"handed over": outcome.shares[1], **_lateness(outcome.lateness)}


def pick_up_through_broker(trial: Trial) -> dict[str, Any]:
    broker = trial.enter_context(RabbitMQ())
    return pick_up(trial, broker_wake_ups=True, transport_url=broker.url)


def pick_up(trial: Trial, **options: Any) -> dict[str, Any]:
    trial.start(**options)
    client = trial.start_client(**options)
    client.call("time_lookup")  # so that it is connected
    return _lateness(
        trial.run(Load(duration=0.5 if trial.quick else 10, rate=20), [client]).lateness
    )


def stream(trial: Trial, engines: int) -> dict[str, Any]:
    trial.start(engines)
    client = trial.start_client()
    trial.run(Load(count=32, producers=8), [client])  # so that it is connected
    outcome = trial.run(Load(duration=0.5 if trial.quick else 6, rate=500, producers=8), [client])
    return {"lateness": outcome.lateness, "statements/job": outcome.statements}


def _lateness(samples: list[float]) -> dict[str, Any]:
    return {"median lateness, ms": statistics.median(samples), "worst, ms": max(samples)}


def sharing(trial: Trial) -> dict[str, Any]:
    load = Load(count=400 if trial.quick else 4000, per_call=1000, seconds=0.1)
    (first,) = trial.start()
    alone = trial.run(load)
    trial.start(3)
    shared = trial.run(load, [first])
    one, four = alone.ended - alone.began, shared.ended - shared.began
    return {
        "1 engine, s": one,
        "4 engines, s": four,
        "times sooner": one / four,
        "smallest share": min(shared.shares),
    }


def chain(trial: Trial) -> dict[str, Any]:
    (engine,) = trial.start()
    first, length = 10**9, 50 if trial.quick else 1000
    wanted, began = engine.call("started", 0, 0) + length, time.time()
    engine.call("begin_chain", first, first + length - 1)
    engine.call("started", wanted, PATIENCE / 2)
    _, starts = engine.call("history", first)
    check_exactly_once(list(range(first, first + length)), [number for number, _ in starts])
    return {"ms a job": 1000 * (starts[-1][1] - began) / length}
