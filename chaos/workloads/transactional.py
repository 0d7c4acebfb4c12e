"""Jobs that are scheduled in a transaction, and that complete in one, some with a successor.

A commit's reply may be lost, so each transaction writes what it did to a table of its own, and
that table has the last word.
"""

from __future__ import annotations

import contextlib
import random
import time
from typing import TYPE_CHECKING

import sqlalchemy as sa

from chaos import history
from chaos.workloads.base import Workload, new_job, reported
from mistral_sched import CaptureLost, Scheduler, SchedulerJob, StoreUnavailable, current_job
from tests.support.servers import connect, host_engine

if TYPE_CHECKING:
    from chaos.rigs.base import Rig

_FACTS = sa.Table(
    "facts",
    sa.MetaData(),
    sa.Column("kind", sa.String(10)),
    sa.Column("job", sa.String(60)),
    sa.Column("attempt", sa.Integer),
)
_host: sa.Engine


def effect(name: str, seconds: float, follow: bool) -> None:
    with reported(name, seconds), contextlib.suppress(CaptureLost):
        while not _commit_effect(name, follow):
            time.sleep(0.1)


def _commit_effect(name: str, follow: bool) -> bool:
    job = current_job()
    # After a jump of its wall clock, an engine must ask the store for the time to schedule a job.
    with contextlib.suppress(sa.exc.DBAPIError, StoreUnavailable):
        with _host.begin() as connection:
            facts = [{"kind": "effect", "job": name, "attempt": job.attempt}]
            if follow:
                successor = _new_job(random.Random(name), follow=False)
                job.scheduler.schedule(successor, session=connection)
                facts.append({"kind": "ack", "job": successor.key, "attempt": 0})
            connection.execute(_FACTS.insert(), facts)
            job.complete(connection)
        return True
    return False


def _new_job(rng: random.Random, follow: bool) -> SchedulerJob:
    return new_job(effect, rng, {"follow": follow}, tentative=True, has_effect=True)


class Transactional(Workload):
    needs = frozenset({"sql"})

    def install(self, rig: Rig) -> None:
        with connect(rig.url) as connection:
            _FACTS.create(connection)

    def connect(self, url: str) -> None:
        global _host
        _host = host_engine(url, idle_in_transaction=3)

    def submit(self, scheduler: Scheduler, rng: random.Random) -> int:
        jobs = [_new_job(rng, follow=rng.random() < 0.3) for _ in range(3)]
        with contextlib.suppress(sa.exc.DBAPIError), _host.connect() as connection:
            scheduler.schedule_many(jobs, session=connection)
            connection.execute(_FACTS.insert(), [{"kind": "ack", "job": job.key} for job in jobs])
            if rng.random() < 0.9:  # else it is rolled back
                connection.commit()
                for job in jobs:
                    history.record("ack", job=job.key)
        return len(jobs)

    def collect(self, rig: Rig) -> None:
        with connect(rig.url) as connection:
            for kind, job, attempt in connection.execute(_FACTS.select()):
                history.record(kind, job=job, attempt=attempt)
