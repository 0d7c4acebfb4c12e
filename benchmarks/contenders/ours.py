"""mistral_sched, on its default settings."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from benchmarks.contenders.base import Arguments, Load, Threaded
from benchmarks.job import work
from mistral_sched import Limit, SchedulerJob, create_scheduler, current_job
from mistral_sched.settings import load_settings
from mistral_sched.stores import store_class

_WORK = "benchmarks.job.work"
_ONE_A_DAY = Limit("api", rate=1, per=86400)


class Ours(Threaded):
    def install(self) -> None:
        store_class(self.url).upgrade(self.url, load_settings())

    def start(self) -> None:
        client = self.options.pop("client", False)
        self.scheduler = create_scheduler(self.url, **self.options)
        if not client:
            self.scheduler.start()

    def stop(self) -> None:
        self.scheduler.stop(graceful=True)

    def schedule(self, jobs: Sequence[Arguments], delay: float) -> None:
        self._store([SchedulerJob(delay, None, _WORK, job) for job in jobs])

    def schedule_session(self, jobs: Sequence[Arguments], delay: float, load: Load) -> None:
        (job,) = jobs
        with self._caller.begin():
            self.scheduler.schedule(SchedulerJob(delay, None, _WORK, job), session=self._caller)

    def schedule_skip(self, jobs: Sequence[Arguments], delay: float, load: Load) -> None:
        self._store_keyed(jobs, delay, load, if_waiting="skip")

    def schedule_serial(self, jobs: Sequence[Arguments], delay: float, load: Load) -> None:
        self._store_keyed(jobs, delay, load, serial=True)

    def schedule_limited(self, jobs: Sequence[Arguments], delay: float, load: Load) -> None:
        self._store([SchedulerJob(delay, None, _WORK, job, limit=_ONE_A_DAY) for job in jobs])

    def schedule_queued(self, jobs: Sequence[Arguments], delay: float, load: Load) -> None:
        self._store([SchedulerJob(delay, None, _WORK, job, queue=load.queue) for job in jobs])

    @functools.cached_property
    def _caller(self) -> sa.Connection:
        """The one producer's connection. It is kept open, as the peers' are."""
        return _host(self.url).connect()

    def _store_keyed(
        self, jobs: Sequence[Arguments], delay: float, load: Load, **controls: Any
    ) -> None:
        new = functools.partial(SchedulerJob, delay, None, _WORK, queue=load.queue, **controls)
        self._store([new(job, key=load.key(job["number"])) for job in jobs])

    def _store(self, batch: Sequence[SchedulerJob]) -> None:
        if len(batch) == 1:
            self.scheduler.schedule(batch[0])
        else:
            self.scheduler.schedule_many(batch)

    def begin_chain(self, first: int, last: int) -> None:
        self.scheduler.schedule(_link_job(self.url, first, last))

    def time_poll(self) -> float:
        poller = self.scheduler._engine.queues["default"].poller

        def poll() -> None:
            poller._poll_at = -math.inf
            poller.run_once()

        return _median_ms(poll)

    def time_lookup(self) -> float:
        return _median_ms(lambda: self.scheduler.has_scheduled_jobs(key="none", processing=False))


def link(url: str, number: int, last: int) -> None:
    work(number, 0)
    job = current_job()
    with _host(url).begin() as connection:
        if number < last:
            job.scheduler.schedule(_link_job(url, number + 1, last), session=connection)
        job.complete(connection)


def _link_job(url: str, number: int, last: int) -> SchedulerJob:
    return SchedulerJob(func_name=link, func_args={"url": url, "number": number, "last": last})


@functools.cache
def _host(url: str) -> sa.Engine:
    return sa.create_engine(url.replace("postgresql://", "postgresql+psycopg2://", 1))


def _median_ms(call: Callable[[], object]) -> float:
    times = []
    for _ in range(100):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)
