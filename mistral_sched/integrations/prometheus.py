"""Metrics for Prometheus. Nothing here opens a port."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import get_args

from mistral_sched.errors import ConfigError, SchedulerError
from mistral_sched.integrations import needs_extra
from mistral_sched.listeners import Attempt, Ending, Event, Listener
from mistral_sched.scheduler import Scheduler

with needs_extra("prometheus"):
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram
    from prometheus_client.core import GaugeMetricFamily

_PREFIX = "mistral_sched"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class PrometheusListener(Listener):
    """A registry takes only one. Schedulers may share it, if they share a store."""

    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        self._schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
        self._queues: set[str] = set()
        self._lock = threading.Lock()
        try:
            registry.register(self)
        except ValueError:
            raise ConfigError(
                "this registry has a PrometheusListener already; share that one, or give this "
                "one a CollectorRegistry of its own"
            ) from None

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, ["queue"], _PREFIX, registry=registry, buckets=_SECONDS)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, _PREFIX, registry=registry)

        self._lateness = histogram("job_lateness_seconds", "From due to start.")
        self._duration = histogram("job_duration_seconds", "From start to end.")
        self._attempts = counter("attempts", "Attempts that have ended.", "queue", "outcome")
        self._events: dict[Event, Counter] = {
            "adopted": counter("jobs_adopted", "Jobs taken that had no live owner."),
            "stolen": counter("jobs_stolen", "Jobs taken as expired or overdue."),
            "given_up": counter("jobs_given_up", "Due jobs left to less busy peers."),
            "expired": counter("jobs_expired", "Jobs that did not start within expire_after."),
            "store_error": counter("store_errors", "Calls to the store that failed."),
        }

    def attach(self, scheduler: Scheduler) -> None:
        with self._lock:
            self._schedulers.add(scheduler)
        for queue in scheduler.settings.workers_by_queue:
            self._start_series(queue)

    def _start_series(self, queue: str) -> None:
        """`increase()` misses the first event of a series that was never scraped at 0."""
        self._lateness.labels(queue)
        self._duration.labels(queue)
        for outcome in get_args(Ending):
            self._attempts.labels(queue, outcome)
        self._queues.add(queue)

    @contextlib.contextmanager
    def around(self, attempt: Attempt) -> Iterator[None]:
        if attempt.queue not in self._queues:
            self._start_series(attempt.queue)
        self._lateness.labels(attempt.queue).observe(attempt.lateness)
        yield
        self._duration.labels(attempt.queue).observe(attempt.duration or 0)
        self._attempts.labels(attempt.queue, attempt.outcome).inc()

    def count(self, event: Event, number: int) -> None:
        self._events[event].inc(number)

    def describe(self) -> list[GaugeMetricFamily]:
        """Without this, registering would call `collect`."""
        return [_backlog()]

    def collect(self) -> list[GaugeMetricFamily]:
        """The backlog is read at each scrape, and left out if the store does not answer."""
        with self._lock:
            scheduler = next(iter(self._schedulers), None)
        backlog = _backlog()
        try:
            for queue, jobs in (scheduler.backlog() if scheduler else {}).items():
                backlog.add_metric([queue], jobs)
        except SchedulerError:
            self.count("store_error", 1)
        return [backlog]


def _backlog() -> GaugeMetricFamily:
    text = "Jobs in the whole cluster that are due and have not started."
    return GaugeMetricFamily(f"{_PREFIX}_backlog_jobs", text, labels=["queue"])
