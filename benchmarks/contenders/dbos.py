"""DBOS Transact on psycopg 3. A job is a workflow with no steps, which is its cheapest form.

It talks only to its database: it has no admin server, telemetry is off, and with no key it calls
neither Conductor nor a licence server.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, Queue, SetEnqueueOptions

from benchmarks import job
from benchmarks.checks import BenchmarkError
from benchmarks.contenders.base import Arguments, Load, Plan, Threaded

_QUEUES = {"plain": {}, "partitioned": {"partition_concurrency": 1}}


@DBOS.workflow(name="work")
def work(number: int, seconds: float) -> None:
    job.work(number, seconds)


class Dbos(Threaded):
    def __init__(self, url: str, polling_interval: float, wake: bool = False) -> None:
        super().__init__(url)
        self._polling_interval = polling_interval
        self._wake = wake
        self._queues: dict[str, Queue] = {}

    def install(self) -> None:
        """It creates its tables when it starts."""

    def start(self) -> None:
        if "DBOS__CLOUD" in os.environ:
            raise BenchmarkError("unset DBOS__CLOUD: it overrides the database and the telemetry")
        DBOS(
            config={
                "name": "benchmark",
                "system_database_url": self.url,
                "enable_otlp": False,
                "log_level": "WARNING",
            }
        )
        DBOS.launch()

    def produce(self, plan: Plan) -> None:
        # Registered in the warm-up, and only the one in use: each queue costs a polling thread.
        name = "partitioned" if plan.load.feature == "serial" else "plain"
        if name not in self._queues:
            self._queues[name] = DBOS.register_queue(
                name, polling_interval_sec=self._polling_interval, **_QUEUES[name]
            )
        self._queue = self._queues[name]
        super().produce(plan)

    def schedule(self, jobs: Sequence[Arguments], delay: float, **options: Any) -> None:
        (arguments,) = jobs
        with SetEnqueueOptions(delay_seconds=delay or None, **options):
            self._queue.enqueue(work, **arguments)
        self._enqueued()

    def schedule_session(self, jobs: Sequence[Arguments], delay: float, load: Load) -> None:
        (arguments,) = jobs
        options = {"workflow_name": "work", "queue_name": self._queue.name}
        if delay:
            options["delay_seconds"] = delay
        with self._caller.begin():
            self._client.enqueue_in_transaction(self._caller, options, **arguments)
        self._enqueued()

    def schedule_skip(self, jobs: Sequence[Arguments], delay: float, load: Load) -> None:
        key = load.key(jobs[0]["number"])
        self.schedule(jobs, delay, deduplication_id=key, duplication_policy="return-existing")

    def schedule_serial(self, jobs: Sequence[Arguments], delay: float, load: Load) -> None:
        self.schedule(jobs, delay, queue_partition_key=load.key(jobs[0]["number"]))

    def _enqueued(self) -> None:
        if self._wake:
            DBOS.wake_queue(self._queue.name)

    @functools.cached_property
    def _client(self) -> DBOSClient:
        return DBOSClient(system_database_url=self.url, application_name="benchmark")

    @functools.cached_property
    def _caller(self) -> sa.Connection:
        return sa.create_engine(self.url.replace("://", "+psycopg://", 1)).connect()
