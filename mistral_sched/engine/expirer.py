"""Removes the jobs that expire as they wait: for a key, a limit, a worker or a paused queue."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mistral_sched.engine import holds
from mistral_sched.errors import SchedulerError
from mistral_sched.loop import Loop
from mistral_sched.records import NOT_FAILED, Job
from mistral_sched.rules import expiry, outcomes
from mistral_sched.stores import schedules
from mistral_sched.stores.editing import change_jobs
from mistral_sched.stores.queries import Filter

if TYPE_CHECKING:
    from mistral_sched.engine.engine import Engine

LOG = logging.getLogger(__name__)

_WAITING = Filter(states=NOT_FAILED, running=False)
_MIN_GAP = 0.25
"""Between searches. It delays no more than the removal: an attempt checks for itself."""


class Expirer(Loop):
    """It serves every queue, and searches only when it has been told of a job that expires."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._store = engine.store
        self._lock = threading.Lock()
        self._next_at = math.inf
        self._searched_at = -math.inf

    def expect(self, expires_at: float) -> None:
        with self._lock:
            if expires_at < self._next_at:
                self._next_at = expires_at
                self.wake()

    def run_once(self) -> float:
        store, now = self._store, self._store.clock.earliest()
        with self._lock:
            if (wait := max(self._next_at, min(self._searched_at, now) + _MIN_GAP) - now) > 0:
                return wait
            self._next_at = math.inf
        next_at = now
        try:
            found, removed = self.expire_some(now)
            if removed and found == self._engine.settings.batch_size:
                store.clock.local.sleep(store.pause_between_batches)
                return 0
            self._searched_at = now
            if removed == found:  # or some are locked
                later = store.find(_WAITING._replace(unexpired_at=now), 1, order="expires_at").jobs
                next_at = (later[0].expires_at or now) if later else math.inf
            return 0
        finally:
            self.expect(next_at)

    def expire_some(self, now: float) -> tuple[int, int]:
        """Return how many jobs were found, and how many of those were removed."""
        engine, store, settings = self._engine, self._store, self._engine.settings
        where = _WAITING._replace(expired_by=now)
        if not (jobs := store.find(where, settings.batch_size, order="expires_at").jobs):
            return 0, 0
        self.free_rates(jobs)
        try:
            edits = change_jobs(store, jobs, lambda j: expiry.expire(j, now, settings), wait=False)
        finally:  # a write that raises may have landed
            engine.releaser.note_changed(jobs)
        expired = [edit.job for edit in edits if not edit.job.cancelled]
        with contextlib.suppress(SchedulerError):  # only people read a last run
            for run in {job.schedule: job for job in expired if job.schedule}.values():
                record = outcomes.summary(run, "expired", now, settings)
                schedules.note_last_run(store, run, record, None)
        self.report(expired)
        if any(edit.record for edit in edits):
            engine.scheduler.results.note_ended()
        return len(jobs), len(edits)

    def free_rates(self, jobs: Sequence[Job]) -> None:
        """Call this before expired jobs are removed. A job that is gone counts as a start."""
        if released := holds.release_unstarted(self._store, jobs):
            self._engine.notify_jobs_available(released)

    def report(self, expired: Sequence[Job]) -> None:
        engine = self._engine
        for function, count in Counter(job.function for job in expired).items():
            if engine.throttle.allows(LOG, logging.WARNING, f"jobs of {function!r} have expired"):
                LOG.warning("%d job(s) of %r expired, and were removed", count, function)
        with self._lock:
            engine.membership.report.expired += len(expired)
        engine.listeners.count("expired", len(expired))
