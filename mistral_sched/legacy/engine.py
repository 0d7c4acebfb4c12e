"""The legacy scheduler's engine, which polls for due jobs."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mistral_sched.config.settings import Settings
from mistral_sched.engine.attempt import Attempt
from mistral_sched.engine.engine import Engine
from mistral_sched.engine.maintenance import Maintenance
from mistral_sched.engine.pool import ThreadPool
from mistral_sched.engine.queue import Queue
from mistral_sched.engine.recorder import Recorder
from mistral_sched.executors import Drivers
from mistral_sched.job import DEFAULT_QUEUE
from mistral_sched.loop import Loop
from mistral_sched.records import Failure, Job
from mistral_sched.rules.outcomes import Outcome
from mistral_sched.stores.sessions import Hint

if TYPE_CHECKING:
    from mistral_sched.legacy.store import LegacyStore

LOG = logging.getLogger(__name__)

_NO_POSTPONING = "it raised RetryAfter, which the legacy scheduler cannot honour"
_NO_FEATURE = "the legacy scheduler has no {}; use scheduler_type = default"


class LegacyPoller(Loop):
    """A poll goes on, as workers come free, until nothing is due."""

    def __init__(self, store: LegacyStore, queue: Queue) -> None:
        super().__init__()
        self._queue = queue
        self._store = store
        self._settings = queue.engine.settings
        self._poll_at = -math.inf

    def run_once(self) -> float | None:
        queue, settings, clock = self._queue, self._settings, self._store.clock.local
        now = clock.monotonic()
        if now < self._poll_at:
            return self._poll_at - now
        room = queue.room()
        if not room:
            return None
        attempts = queue.hold(self._store.capture_due(room), now)
        for attempt in attempts:
            attempt.refusal = _NO_FEATURE
        queue.submit(attempts)
        if len(attempts) < room:
            self._poll_at = now + settings.fixed_delay + random.uniform(0, settings.random_delay)
        return 0


class LegacyImporter(Loop):
    """Brings over, a little before they are due, the jobs that the default scheduler left."""

    def __init__(self, store: LegacyStore, settings: Settings) -> None:
        super().__init__()
        self._store = store
        self._settings = settings

    def run_once(self) -> float:
        period = self._settings.heartbeat_interval
        count = self._store.take_over(2 * period, self._settings.batch_size)
        if count:
            LOG.info("Took over %d jobs from the default scheduler's table", count)
        return 0 if count == self._settings.batch_size else period


class LegacyRecorder(Recorder):
    def add(self, attempt: Attempt) -> None:
        if attempt.outcome.ending == "postponed":
            attempt.outcome = Outcome.of(Failure(_NO_POSTPONING))
        super().add(attempt)


class LegacyEngine(Engine):
    """It polls in place of timers, and is not listed in the store."""

    store: LegacyStore
    keeps_clock = False

    def _add_loops(self, drivers: Drivers | None, *, listen: bool) -> None:
        store = self.store
        self.recorder = LegacyRecorder(self)
        self.lasting_loops = [self.timeouts, self.recorder, self.captures]
        pool = ThreadPool(self.settings.workers_by_queue[DEFAULT_QUEUE])
        self.queues[DEFAULT_QUEUE] = queue = Queue(self, DEFAULT_QUEUE, pool)
        self.importer = LegacyImporter(store, self.settings)
        self.poller = queue.feeder = LegacyPoller(store, queue)
        self.feeding_loops += [self.importer, self.poller, Maintenance(store, self.settings)]

    def join(self) -> None:
        self.importer.run_once()  # also shows the caller of start() that the store is usable

    def notify_jobs_available(self, jobs: Sequence[Job]) -> None:
        """A job that a user has retried or moved may be in the other table."""
        self.importer.wake()
        super().notify_jobs_available(jobs)

    def _give_up_waiting_jobs(self) -> None:
        """Waiting jobs are nobody's here. Work-stealing peers need telling to look, though."""
        self.store.notifier.send(Hint.NODES)

    def _leave(self) -> None:
        pass
