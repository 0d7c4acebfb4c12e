"""The schedulers under test. Each is imported only in the process that runs it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from benchmarks import release


@dataclass(frozen=True)
class Entry:
    name: str
    path: str
    table: str
    """Where its unfinished jobs are."""
    store: str = "postgresql"
    variants: tuple[dict[str, Any], ...] = ({},)
    """Its options. Where there is a choice, a throughput scenario keeps the best."""
    share: float = 1.0
    """How much of the burst it is given: a slow contender would take minutes over all of it."""
    repeated: bool = True
    """If not, it has one round: it is so far behind that its noise decides nothing."""
    released: bool = False
    """It is the last release, and not this checkout."""
    steps: str = "scheduler_steps"
    """Where its workflows' steps are recorded."""


_OURS = "benchmarks.contenders.ours:Ours"
_OURS_ASYNC = "benchmarks.contenders.ours_async:OursAsync"
_MISTRAL = "benchmarks.contenders.mistral:Mistral"
_LEGACY = ({"scheduler_type": "legacy"},)
_HISTORY = ({"finished_job_retention": 86400},)
_DBOS_UNFINISHED = "dbos.workflow_status WHERE status IN ('ENQUEUED', 'PENDING')"
_ABSURD = Entry(
    "absurd",
    "benchmarks.contenders.absurd:Absurd",
    "absurd.t_default WHERE state != 'completed'",
    steps="absurd.c_default",
)
_OWN_CONNECTIONS = ({"workers": 16},)

CONTENDERS = {
    entry.name: entry
    for entry in (
        Entry("default", _OURS, "scheduled_jobs"),
        Entry(
            "pgqueuer",
            "benchmarks.contenders.pgqueuer:PgQueuer",
            "pgqueuer",
            variants=tuple({"batch_size": size} for size in (10, 100, 1000)),
        ),
        Entry(
            "gylo",
            "benchmarks.contenders.gylo:Gylo",
            # It keeps finished jobs. Each state has an index of its own.
            "gylo_job WHERE state = 'available' UNION ALL SELECT 1 FROM gylo_job "
            "WHERE state = 'running'",
        ),
        Entry("floor", "benchmarks.contenders.floor:Floor", "floor"),
        Entry("legacy", _OURS, "delayed_calls", variants=_LEGACY),
        Entry(
            "procrastinate",
            "benchmarks.contenders.procrastinate:Procrastinate",
            "procrastinate_jobs",
            share=0.02,
            repeated=False,
        ),
        Entry(
            "apscheduler",
            "benchmarks.contenders.apscheduler:APScheduler",
            "apscheduler_jobs",
            share=0.01,
            repeated=False,
        ),
        Entry(
            "dbos",
            "benchmarks.contenders.dbos:Dbos",
            # It keeps finished workflows, and is not made to pay for removing them.
            _DBOS_UNFINISHED,
            variants=(
                *({"polling_interval": seconds} for seconds in (0.01, 0.1, 1)),
                {"polling_interval": 0.1, "wake": True},
            ),
            repeated=False,
        ),
        Entry(
            "dbos-workflows",
            "benchmarks.contenders.dbos_workflows:DbosWorkflows",
            _DBOS_UNFINISHED,
            steps="dbos.operation_outputs",
        ),
        _ABSURD,
        replace(_ABSURD, name="absurd-16-workers", variants=_OWN_CONNECTIONS),
        replace(
            _ABSURD, name="absurd-async", path=f"{_ABSURD.path}Async", variants=_OWN_CONNECTIONS
        ),
        Entry("mistral-default", _MISTRAL, "scheduled_jobs_v2", share=0.006, repeated=False),
        Entry(
            "mistral-legacy",
            _MISTRAL,
            "delayed_calls_v2",
            variants=_LEGACY,
            share=0.006,
            repeated=False,
        ),
        Entry("default-history", _OURS, "scheduled_jobs", variants=_HISTORY),
        Entry("default-async", _OURS_ASYNC, "scheduled_jobs"),
        Entry("default-mariadb", _OURS, "scheduled_jobs", "mysql"),
        Entry("default-sqlite", _OURS, "scheduled_jobs", "sqlite"),
        Entry("default-etcd", _OURS, "job", "etcd", share=0.2, steps="step"),
    )
}

OURS = [name for name, entry in CONTENDERS.items() if entry.path in (_OURS, _OURS_ASYNC)]
RELEASED = {
    name + release.SUFFIX: replace(CONTENDERS[name], name=name + release.SUFFIX, released=True)
    for name in OURS
}
