"""mistral_sched, on its default settings."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence

from benchmarks.contenders.base import Arguments, Threaded
from mistral_sched import SchedulerJob, create_scheduler
from mistral_sched.settings import load_settings
from mistral_sched.stores import store_class


class Ours(Threaded):
    def install(self) -> None:
        store_class(self.url).upgrade(self.url, load_settings())

    def start(self) -> None:
        self.scheduler = create_scheduler(self.url, **self.options)
        self.scheduler.start()

    def schedule(self, jobs: Sequence[Arguments], delay: float) -> None:
        batch = [SchedulerJob(delay, None, "benchmarks.job.work", job) for job in jobs]
        if len(batch) == 1:
            self.scheduler.schedule(batch[0])
        else:
            self.scheduler.schedule_many(batch)

    def time_poll(self) -> float:
        poller = self.scheduler._engine.lanes["default"].poller

        def poll() -> None:
            poller._poll_at = -math.inf
            poller.run_once()

        return _median_ms(poll)

    def time_lookup(self) -> float:
        return _median_ms(lambda: self.scheduler.has_scheduled_jobs(key="none", processing=False))


def _median_ms(call: Callable[[], object]) -> float:
    times = []
    for _ in range(100):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)
