"""The legacy scheduler's engine, which polls for due jobs."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Collection

from mistral_sched.attempts.runtime import Runtime
from mistral_sched.config.settings import Settings
from mistral_sched.engine.base import Engine, announce_unowned
from mistral_sched.engine.maintenance import Maintenance
from mistral_sched.executors.runner import Runner
from mistral_sched.executors.threads import threads_for
from mistral_sched.job import DEFAULT_QUEUE
from mistral_sched.loop import Loop
from mistral_sched.stores.base import Store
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


class LegacyImporter(Loop):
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
    def __init__(self, runtime: Runtime) -> None:
        store, settings = runtime.store, runtime.settings
        super().__init__(runtime, store.require_legacy())
        pool = threads_for(settings.workers_by_queue[DEFAULT_QUEUE], self.attempts)
        runner = Runner(DEFAULT_QUEUE, self.attempts, pool, self._on_room)
        self.runners.append(runner)
        self.importer = LegacyImporter(store, settings)
        self.poller = LegacyPoller(store, runner, settings)
        self.feeding_loops = (self.importer, self.poller, Maintenance(store, settings))
        self.importer.run_once()  # also shows the caller of start() that the store is usable

    def _on_room(self) -> None:
        self.poller.wake()

    def left_unowned(self, queues: Collection[str]) -> None:
        self.importer.wake()
        announce_unowned(self._store, queues)

    def _release_waiting_jobs(self) -> None:
        """Waiting jobs are nobody's here. Work-stealing peers need telling to look, though."""
        self._store.announce(Hint.NODES)
