"""The workloads. Each takes a trial, and returns its figures by name."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, get_args

from benchmarks import clusters, dashboard, deploys, finished, growth, workflows
from benchmarks.checks import BenchmarkError, check_count
from benchmarks.contenders import CONTENDERS
from benchmarks.contenders.base import Kind, Load
from benchmarks.process import Process
from benchmarks.trial import Trial

Figures = dict[str, Any]

RATE = "jobs/s"
LATENESS = "lateness"
"""Every job's, in milliseconds. The report pools the rounds."""
_WEEK = 7 * 86400


@dataclass(frozen=True)
class Scenario:
    title: str
    run: Callable[[Trial], Figures]
    contenders: tuple[str, ...]
    tuned: bool = False
    """Whether to look for each contender's best options."""
    repeated: bool = True
    together: bool = False
    """It only waits and counts, so the contenders can run side by side."""
    in_release: bool = True
    """If not, the last release lacks the feature."""


def drain(trial: Trial) -> Figures:
    """Timed from the first start, so that nobody pays for starting up."""
    client = trial.start_client()

    def start_engine() -> None:
        trial.db.analyze()
        trial.start(warm_up=False, settle=False)

    count = int((2000 if trial.quick else 50_000) * trial.entry.share)
    outcome = trial.run(Load(count=count, per_call=1000), [client], after_storing=start_engine)
    return {RATE: outcome.jobs / (outcome.ended - outcome.first_start), "jobs": outcome.jobs}


def bulk(trial: Trial, kind: Kind = "typed") -> Figures:
    if not trial.engines:
        trial.start()
    load = Load(count=200 if trial.quick else 1000, per_call=1000, kind=kind)
    trial.run(load)  # for its imports and caches
    trial.db.analyze()
    outcome = trial.run(replace(load, count=load.count * (10 if kind == "10 KB" else 50)))
    return {RATE: outcome.jobs / (outcome.ended - outcome.began)}


def kinds(trial: Trial) -> Figures:
    """Each kind's rate, and its share of the rate of plain typed jobs."""
    bulk(trial)  # or the first kind alone would pay for the server's new files
    rates = {kind: bulk(trial, kind)[RATE] for kind in get_args(Kind) if kind != "10 KB"}
    plain = rates.pop("typed")
    shares = {f"{kind}, %": 100 * rate / plain for kind, rate in rates.items()}
    return {"typed, jobs/s": plain, **shares}


def burst(trial: Trial) -> Figures:
    (engine,) = trial.start()
    count, lead = (2000, 3) if trial.quick else (50_000, 6)
    due_at = time.time() + lead
    load = Load(count=int(count * trial.entry.share), per_call=1000, due_at=due_at)
    outcome = trial.run(load)
    if outcome.stored > due_at:
        raise BenchmarkError(f"storing the burst took more than the {lead} s allowed for it")
    if "finished_job_retention" in trial.options:
        check_count("records", trial.db.count(finished.RECORDS), engine.call("started", 0, 0))
    began = due_at + min(0, min(outcome.lateness) / 1000)  # some start early
    rate = outcome.jobs / (outcome.ended - began)
    return {RATE: rate, "jobs": outcome.jobs, "statements/job": outcome.statements}


def producers(trial: Trial, count: int) -> Figures:
    trial.start()
    return _throughput(trial, Load(producers=count))


def feature(trial: Trial, load: Load) -> Figures:
    trial.start_for(load)
    return _throughput(trial, load)


def _throughput(trial: Trial, load: Load) -> Figures:
    outcome = trial.run(replace(load, duration=0.3 if trial.quick else 3))
    rate = outcome.jobs / (outcome.ended - outcome.began)
    return {RATE: rate, "statements/job": outcome.statements}


def sleepers(trial: Trial) -> Figures:
    at_once = 50 if trial.quick else 1000
    option = "max_concurrent_tasks" if trial.entry.name == "pgqueuer" else "in_memory_tasks"
    # pgqueuer wants room for two of its batches.
    batch = min(trial.options.get("batch_size", 0), at_once // 2)
    trial.start(**{option: at_once}, **({"batch_size": batch} if batch else {}))
    outcome = trial.run(Load(count=(2 if trial.quick else 8) * at_once, per_call=1000, seconds=1))
    return {RATE: outcome.jobs / (outcome.ended - outcome.began)}


def many(trial: Trial) -> Figures:
    trial.start()
    load = Load(duration=0.3 if trial.quick else 2, per_call=1000, delay=(_WEEK, _WEEK))
    began, jobs = trial.produce(load, trial.engines)
    rate = jobs / (time.time() - began)
    if trial.db.count(trial.entry.table) != jobs:
        raise BenchmarkError("not every job was stored")
    return {RATE: rate}


def lateness(trial: Trial, delay: tuple[float, float], age: float = 0) -> Figures:
    trial.start()
    time.sleep(0 if trial.quick else age)
    return {LATENESS: trial.run(_steady(trial, delay)).lateness}


def _steady(trial: Trial, delay: tuple[float, float]) -> Load:
    if trial.quick:
        return Load(duration=0.5, rate=50, delay=(delay[0] / 4, delay[1] / 4))
    return Load(duration=4, rate=50, delay=delay)


def idle(trial: Trial, count: int = 1, span: float = 120) -> Figures:
    trial.start(count)
    span = 1 if trial.quick else span
    time.sleep(span / 20)  # for the last of the warm-up's bookkeeping
    before = trial.db.statements()
    time.sleep(span)
    after = trial.db.statements()
    return {"statements/min": None if after is None else (after - before) * 60 / span / count}


def full_table(trial: Trial, count: int) -> Figures:
    (engine,) = trial.start()
    count = count // 1000 if trial.quick else count
    trial.produce(Load(count=count, per_call=1000, delay=(_WEEK, 2 * _WEEK)), [engine])
    trial.db.settle()
    late = trial.run(_steady(trial, (1, 4)), drain=False).lateness
    return {
        "MB": engine.megabytes(),
        "median lateness, ms": statistics.median(late),
        "poll, ms": engine.call("time_poll"),
        "has_scheduled_jobs, ms": engine.call("time_lookup"),
    }


def engines(trial: Trial, count: int) -> Figures:
    trial.start(count)
    before = trial.db.deadlocks()
    outcome = trial.run(Load(duration=0.5 if trial.quick else 5, rate=150, seconds=0.02))
    for engine in trial.engines:
        engine.kill()  # PostgreSQL reports a session's deadlocks when it ends
    time.sleep(0.2)
    deadlocks = trial.db.deadlocks() - before
    return {"jobs": outcome.jobs, "statements/job": outcome.statements, "deadlocks": deadlocks}


# DBOS has no call for many jobs, and its lateness and idle cost are whatever polling it is given.
# gylo runs its jobs in a process of its own, which the scenarios of faults do not reach.
_OCCASIONAL = ("dbos", "gylo", "default-async", "default-history")
_WORKFLOW_PEERS = ("dbos-workflows", "absurd", "absurd-16-workers", "absurd-async")
_ALL = tuple(name for name in CONTENDERS if name not in _OCCASIONAL + _WORKFLOW_PEERS)
_SCHEDULERS = tuple(name for name in _ALL if name != "floor")
_PRODUCERS = (*_ALL, "dbos", "gylo", "default-async")
_ON_SERVERS = ("default", "default-mariadb")
_ON_EVERY_STORE = (*_ON_SERVERS, "default-sqlite")
_FASTEST = (*_ON_EVERY_STORE, "default-async", "pgqueuer", "gylo")
_partial = functools.partial
_once_together = _partial(Scenario, repeated=False, together=True)
_of_workflows = _partial(Scenario, in_release=False)
_STEPPERS = (*_ON_EVERY_STORE, "default-etcd", "default-async", *_WORKFLOW_PEERS)
_WAITERS = (*_ON_EVERY_STORE, "default-etcd", "dbos-workflows", "absurd")


def _beside(peers: tuple[str, ...], title: str, load: Load) -> Scenario:
    return Scenario(title, _partial(feature, load=load), (*_ON_EVERY_STORE, *peers), tuned=True)


SCENARIOS = {
    "drain": Scenario(
        "An engine drains the jobs that a client stored",
        drain,
        (*_FASTEST, "default-etcd"),
        tuned=True,
    ),
    "burst": Scenario(
        "An engine's own jobs fall due together", burst, (*_ALL, "default-async"), tuned=True
    ),
    "bulk": Scenario("Made, stored and run, 1,000 a call", bulk, _FASTEST, tuned=True),
    "bulk-10kb": Scenario(
        "Likewise, with 10 KB of arguments",
        _partial(bulk, kind="10 KB"),
        (*_ON_EVERY_STORE, "pgqueuer", "gylo"),
        tuned=True,
    ),
    "kinds": Scenario("Likewise, for each kind of job", kinds, _ON_EVERY_STORE),
    "burst-history": Scenario(
        "Stored jobs fall due together, with and without a record of each",
        burst,
        ("default", "default-history", "pgqueuer"),
        tuned=True,
    ),
    "one-producer": Scenario(
        "One producer, through to run", _partial(producers, count=1), _PRODUCERS, tuned=True
    ),
    "16-producers": Scenario(
        "16 producers, through to run", _partial(producers, count=16), _PRODUCERS, tuned=True
    ),
    "many": Scenario(
        "Storing 1,000 jobs a call",
        many,
        tuple(name for name in _ALL if not name.startswith(("mistral", "apscheduler"))),
    ),
    "session": _beside(
        ("pgqueuer", "gylo", "procrastinate", "dbos"),
        "One job in each caller's transaction, through to run",
        Load(feature="session"),
    ),
    "async-session": Scenario(
        "One job in each AsyncSession transaction, through to run",
        _partial(feature, load=Load(feature="async_session")),
        ("default-async", "pgqueuer"),
        tuned=True,
    ),
    "sleepers": Scenario(
        "Coroutines that sleep 1 s, 1,000 at once", sleepers, ("default-async", "pgqueuer"), True
    ),
    "skip": _beside(
        ("pgqueuer", "gylo", "procrastinate", "dbos"),
        "Deduplicated jobs with distinct keys, through to run",
        Load(feature="skip"),
    ),
    "skip-many": _beside(
        ("pgqueuer", "gylo"),
        "Deduplicated jobs, 1,000 a call, through to run",
        Load(feature="skip", per_call=1000),
    ),
    "serial": _beside(
        ("procrastinate", "dbos"),
        "Serial jobs over 100 keys, through to run",
        Load(feature="serial", keys=range(100)),
    ),
    "flat-one-key": Scenario(
        "Serial jobs of one key, from one call", growth.one_key, _ON_EVERY_STORE, repeated=False
    ),
    "flat-backlog": Scenario(
        "Serial jobs of one key, beside due jobs in a queue that nobody serves",
        growth.beside_backlog,
        _ON_EVERY_STORE,
        repeated=False,
    ),
    "flat-blocked": _once_together(
        "An idle engine, beside keys that each have a blocked job",
        growth.idle_beside_keys,
        _ON_EVERY_STORE,
    ),
    "flat-limit": _once_together(
        "An idle engine, beside jobs behind one limit", growth.idle_beside_limit, _ON_EVERY_STORE
    ),
    "flat-snapshot": Scenario(
        "A client's jobs on two engines, as finished jobs pile up behind an old snapshot",
        growth.under_snapshot,
        ("default", "pgqueuer"),
        repeated=False,
    ),
    "delayed": Scenario(
        "Lateness of jobs delayed 1-4 s, 50 a second", _partial(lateness, delay=(1, 4)), _SCHEDULERS
    ),
    "delayed-aged": Scenario(
        "Likewise, once what the engine learnt of the store's clock at its start is a minute old",
        _partial(lateness, delay=(1, 4), age=60),
        _ON_SERVERS,
        repeated=False,
    ),
    "due-now": Scenario(
        "From the call to the start of a job due now", _partial(lateness, delay=(0, 0)), _SCHEDULERS
    ),
    "idle": Scenario(
        "An idle engine",
        idle,
        tuple(name for name in _SCHEDULERS if CONTENDERS[name].store in ("postgresql", "mysql")),
        repeated=False,
        together=True,
    ),
    **{
        f"table-{label}": Scenario(
            f"{count:,} future jobs in the table",
            _partial(full_table, count=count),
            ("default",),
            repeated=False,
        )
        for label, count in (("100k", 100_000), ("1m", 1_000_000))
    },
    **{
        f"engines-{count}": Scenario(
            f"Engines: {count}, each scheduling 150 jobs of 20 ms a second",
            _partial(engines, count=count),
            _ON_SERVERS,
            repeated=False,
        )
        for count in (1, 8)
    },
    **{
        f"stream-{count}": Scenario(
            f"Engines: {count}, with a client that stores 500 jobs a second",
            _partial(clusters.stream, engines=count),
            (*_ON_EVERY_STORE, "pgqueuer"),
            repeated=False,
        )
        for count in (1, 3, 8)
    },
    "idle-4": _once_together(
        "Each of four idle engines", _partial(idle, count=4, span=64), _ON_SERVERS
    ),
    "kill": _once_together(
        f"A running job's engine is killed (never: not in {clusters.NEVER_AFTER} s)",
        _partial(clusters.recovery, fault=Process.kill),
        _SCHEDULERS,
    ),
    "freeze": _once_together(
        "A running job's engine is frozen",
        _partial(clusters.recovery, fault=Process.freeze),
        _ON_EVERY_STORE,
    ),
    "stop": _once_together(
        "An engine stops, with 250 jobs due within 5 s", clusters.hand_over, _ON_EVERY_STORE
    ),
    "client": _once_together(
        "Jobs due now, from a process that runs no engine", clusters.pick_up, _ON_EVERY_STORE
    ),
    "client-broker": _once_together(
        "Likewise, with broker_wake_ups", clusters.pick_up_through_broker, ("default-mariadb",)
    ),
    "sharing": _once_together(
        "4,000 jobs of 100 ms, all scheduled on one engine", clusters.sharing, _ON_EVERY_STORE
    ),
    "chain": Scenario(
        "A chain of 1,000 jobs, each committing the next with its own completion",
        clusters.chain,
        _ON_EVERY_STORE,
        repeated=False,
    ),
    "result": Scenario(
        "From a job's end until `result()` returns in another process",
        finished.result,
        (*_ON_EVERY_STORE, "default-etcd"),
        repeated=False,
    ),
    "result-broker": _once_together(
        "Likewise, with broker_wake_ups", finished.result_through_broker, ("default-mariadb",)
    ),
    "flat-history": Scenario(
        "Scheduling and polling, beside the records of finished jobs",
        finished.beside_records,
        _ON_EVERY_STORE,
        repeated=False,
    ),
    "groups": Scenario(
        "Retrying and cancelling 100,000 jobs, as an engine runs 50 others a second",
        finished.groups,
        (*_ON_EVERY_STORE, "default-etcd"),
        repeated=False,
    ),
    "steps": _of_workflows(
        "The steps of one job",
        _partial(workflows.steps, jobs=1),
        tuple(name for name in _STEPPERS if name != "absurd-16-workers"),
    ),
    "steps-16": _of_workflows(
        "The steps of 16 jobs at once", _partial(workflows.steps, jobs=16), _STEPPERS
    ),
    "sleep": _of_workflows("Lateness of sleeps of 1-4 s", workflows.sleeps, _WAITERS),
    "signal": _of_workflows(
        "From a signal's call in another process until its job goes on", workflows.signals, _WAITERS
    ),
    **{
        f"idle-{label}": _of_workflows(
            f"An idle engine, beside 100,000 {label} jobs",
            _partial(workflows.idle_beside, sleeping=label == "sleeping"),
            ("default",),
            repeated=False,
        )
        for label in ("sleeping", "delayed")
    },
    "fan-in": _of_workflows(
        "A parent waits for the results of 2,000 children",
        workflows.fan_in,
        ("default", "dbos-workflows", "absurd"),
    ),
    **{
        f"fan-in-{count}": _of_workflows(
            f"Engines: {count}, with one gather, beside as many plain jobs from one call",
            _partial(workflows.fan_in_beside_plain, engines=count),
            ("default",),
        )
        for count in (1, 2)
    },
    "check-jobs": Scenario(
        "The command `check --jobs`, on a million jobs",
        deploys.check_jobs,
        (*_ON_EVERY_STORE, "default-etcd"),
        repeated=False,
    ),
    "dashboard": Scenario(
        "The dashboard's answers, with a million jobs and a million records",
        dashboard.answers,
        _ON_EVERY_STORE,
        repeated=False,
    ),
}
