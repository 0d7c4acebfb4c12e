"""mistral_sched, on its default settings."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence

import sqlalchemy as sa

from benchmarks.contenders.base import Arguments, Threaded
from benchmarks.job import work
from mistral_sched import SchedulerJob, create_scheduler, current_job
from mistral_sched.settings import load_settings
from mistral_sched.stores import store_class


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
        batch = [SchedulerJob(delay, None, "benchmarks.job.work", job) for job in jobs]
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
