"""The legacy scheduler: every engine polls one table, and marks what it takes as `processing`."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Collection, Sequence

from mistral_sched.controls import Controls
from mistral_sched.errors import InvalidJob
from mistral_sched.executors.runner import Runner
from mistral_sched.job import DEFAULT_QUEUE
from mistral_sched.loop import Loop
from mistral_sched.records import NewJob
from mistral_sched.schedulers.base import Scheduler
from mistral_sched.schedulers.chores import Chores
from mistral_sched.schedulers.engine import Engine
from mistral_sched.settings import Settings
from mistral_sched.stores.base import Session, Store
from mistral_sched.stores.lines import Hint

LOG = logging.getLogger(__name__)


class LegacyPoller(Loop):
    """A poll goes on, as workers come free, until nothing is due."""

    def __init__(self, store: Store, runner: Runner, settings: Settings) -> None:
        super().__init__()
        self._store = store
        self._runner = runner
        self._settings = settings
        self._poll_at = -math.inf
        runner.on_room = self.wake

    def run_once(self) -> float | None:
        runner, settings, clock = self._runner, self._settings, self._store.clock.local
        now = clock.monotonic()
        if now < self._poll_at:
            return self._poll_at - now
        room = runner.room()
        if not room:
            return None
        captures = self._store.require_legacy().capture_due(room)
        captures.sort(key=lambda capture: (capture.run_at, capture.id))
        runner.submit(runner.hold(captures, now))
        if len(captures) < room:
            self._poll_at = now + settings.fixed_delay + random.uniform(0, settings.random_delay)
        return 0


class Takeover(Loop):
    """Brings over, a little before they are due, the jobs that the default scheduler left."""

    def __init__(self, store: Store, settings: Settings) -> None:
        super().__init__()
        self._store = store
        self._settings = settings

    def run_once(self) -> float:
        period = self._settings.heartbeat_interval
        count = self._store.require_legacy().take_over(2 * period, self._settings.batch_size)
        if count:
            LOG.info("Took over %d jobs from the default scheduler's table", count)
        return 0 if count == self._settings.batch_size else period


class LegacyEngine(Engine):
    def __init__(self, store: Store, runner: Runner, settings: Settings) -> None:
        super().__init__(store, [runner], settings.store_timeout)
        self.takeover = Takeover(store, settings)
        self.poller = LegacyPoller(store, runner, settings)
        self.loops = (self.takeover, self.poller, Chores(store, settings))
        self.takeover.run_once()  # also shows the caller of start() that the store is usable

    def left_unowned(self, queues: Collection[str]) -> None:
        self.takeover.wake()
        self._store.announce(Hint.JOBS)

    def _release_waiting_jobs(self) -> None:
        """Waiting jobs are nobody's here. Work-stealing peers need telling to look, though."""
        self._store.announce(Hint.NODES)


class LegacyScheduler(Scheduler):
    _engine: LegacyEngine | None

    def _new_engine(self) -> LegacyEngine:
        workers = self._settings.workers_by_queue[DEFAULT_QUEUE]
        runner = self._new_runner(self._store.require_legacy(), workers)
        return LegacyEngine(self._store, runner, self._settings)

    def _check_controls(self, controls: Controls) -> None:
        used = "recurring jobs" if controls.recurrence else " or ".join(controls.in_use())
        raise InvalidJob(f"the legacy scheduler has no {used}; use scheduler_type = default")

    def _insert(self, jobs: Sequence[NewJob]) -> None:
        self._store.require_legacy().insert(jobs)

    def _insert_in(self, session: Session, jobs: Sequence[NewJob]) -> None:
        self._store.require_legacy().insert_in(session, jobs, lambda: None)
