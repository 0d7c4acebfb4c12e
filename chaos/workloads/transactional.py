"""Jobs that are scheduled in a transaction, and that complete in one, some with a successor.

A commit's reply may be lost, so each transaction writes what it did to a table of its own, and
that table has the last word.
"""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import sqlalchemy as sa

from chaos import history
from chaos.application import application_engine
from chaos.values import Cargo, Outcome
from chaos.workloads.base import KEPT_SHARE, Workload, new_job, own_result, reported
from mistral_sched import CaptureLost, Scheduler, SchedulerJob, StoreUnavailable, current_job
from tests.support.servers import connect

if TYPE_CHECKING:
    from chaos.rigs.base import Rig

FACTS = sa.Table(
    "facts",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),  # Galera wants one
    sa.Column("kind", sa.String(10)),
    sa.Column("job", sa.String(60)),
    sa.Column("attempt", sa.Integer),
)
_host: sa.Engine


def effect(name: str, seconds: float, cargo: Cargo, follow: bool) -> Outcome | None:
    """The result goes to `complete`, and `result()` converts it by this annotation."""
    with reported(name, seconds, cargo), contextlib.suppress(CaptureLost):
        while not _commit_effect(name, follow, own_result(name, cargo)):
            time.sleep(0.1)


def _commit_effect(name: str, follow: bool, result: Outcome) -> bool:
    # After a jump of its wall clock, an engine must ask the store for the time to schedule a job.
    with contextlib.suppress(sa.exc.DBAPIError, StoreUnavailable):
        with _host.begin() as connection:
            write_effect(connection, name, follow)
            current_job().complete(connection, result=result)
        return True
    return False


def application() -> sa.Engine:
    return _host


def write_effect(connection: sa.Connection, name: str, follow: bool) -> None:
    job = current_job()
    facts = [{"kind": "effect", "job": name, "attempt": job.attempt}]
    if follow:
        successor = _new_job(effect, random.Random(name), follow=False)
        job.scheduler.schedule(successor, session=connection)
        facts.append({"kind": "ack", "job": successor.key, "attempt": 0})
    connection.execute(FACTS.insert(), facts)


def _new_job(func: Callable[..., object], rng: random.Random, follow: bool) -> SchedulerJob:
    return new_job(
        func, rng, {"follow": follow}, kept_share=KEPT_SHARE, tentative=True, has_effect=True
    )


class Transactional(Workload):
    needs = frozenset({"sql"})
    func = staticmethod(effect)

    def install(self, rig: Rig) -> None:
        with connect(rig.inspection_url) as connection:
            FACTS.create(connection, checkfirst=True)

    def connect(self, url: str) -> None:
        global _host
        _host = application_engine(url)

    def submit(self, scheduler: Scheduler, rng: random.Random) -> int:
        jobs = [_new_job(self.func, rng, follow=rng.random() < 0.3) for _ in range(3)]
        with contextlib.suppress(sa.exc.DBAPIError), _host.connect() as connection:
            scheduler.schedule_many(jobs, session=connection)
            connection.execute(FACTS.insert(), [{"kind": "ack", "job": job.key} for job in jobs])
            if rng.random() < 0.9:  # else it is rolled back
                connection.commit()
                for job in jobs:
                    history.record("ack", job=job.key)
        return len(jobs)

    def collect(self, rig: Rig) -> None:
        with connect(rig.inspection_url) as connection:
            for _, kind, job, attempt in connection.execute(FACTS.select()):
                history.record(kind, job=job, attempt=attempt)
            connection.execute(FACTS.delete())  # A subclass shares the table.
