"""The jobs that a process has captured: whether they may start, and their renewal."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from mistral_sched.batches import batched
from mistral_sched.engine.attempt import Attempt
from mistral_sched.engine.timeouts import lingering_here
from mistral_sched.loop import Loop
from mistral_sched.records import Edit, Lease

if TYPE_CHECKING:
    from mistral_sched.engine.engine import Engine

LOG = logging.getLogger(__name__)

_MAX_TICK = 0.5
_MAX_PERIOD = 5.0  # a renewal is also how a job learns that it is cancelled


class Captures(Loop):
    """Its thread keeps captures from expiring, and finds out which are lost."""

    def __init__(self, engine: Engine) -> None:
        super().__init__("renewer")
        self.closed = False
        """Once this is set, no job starts."""
        self.lease: Lease | None = None
        """An engine that is not listed in the store has none."""
        self.paused: Mapping[str, str] = {}
        """The queues that are paused, and the id of each pause."""
        settings = engine.settings
        self.trusted_for = min(settings.captured_job_timeout, settings.engine_timeout) / 2
        """How long after the store has confirmed a capture work may start on the strength of it."""
        self._store = engine.store
        self._clock = engine.store.clock.local
        self._batch_size = settings.batch_size
        self._period = min(settings.captured_job_timeout / 3, _MAX_PERIOD)  # two in a row may fail
        self._hurried = False
        self._lock = threading.Lock()
        self._emptied = threading.Condition(self._lock)
        self._attempts: dict[str, Attempt] = {}

    def get(self, job_id: str) -> Attempt | None:
        return self._attempts.get(job_id)

    def holds(self, job_id: str) -> bool:
        return job_id in self._attempts

    def not_held(self, ids: Iterable[str]) -> list[str]:
        """Those that have neither an attempt nor a timed-out call in this process."""
        return [i for i in ids if i not in self._attempts and i not in lingering_here]

    def valid(self) -> list[Attempt]:
        """Those that are still ours, as far as we know."""
        with self._lock:
            return [each for each in self._attempts.values() if each.stored and not each.lost]

    def add(self, attempts: Sequence[Attempt]) -> None:
        with self._lock:
            self._attempts.update({attempt.job.id: attempt for attempt in attempts})

    def remove(self, attempts: Sequence[Attempt]) -> None:
        with self._lock:
            for attempt in attempts:
                if self._attempts.get(attempt.job.id) is attempt:
                    del self._attempts[attempt.job.id]
            if not self._attempts:
                self._emptied.notify_all()

    def lose(self, attempts: Sequence[Attempt]) -> None:
        """Mark captures that are another engine's now, or are about to be.

        They stay here until they end, so that a job that comes back waits for its old attempt.
        """
        for attempt in attempts:
            attempt.lost = True
            attempt.stop()
            if not attempt.finished_at:
                attempt.engine.throttle.warn(
                    LOG, "Job %s was taken from this engine, and may run twice", attempt.job.id
                )

    def is_open(self, queue: str, now: float) -> bool:
        if self.closed or queue in self.paused:
            return False
        return self.lease is None or now <= self.lease.until

    def may_start(self, attempt: Attempt) -> bool:
        """False after a freeze or an outage, when another engine may have the job."""
        now = self._clock.monotonic()
        if attempt.lost or now - attempt.confirmed_at > self.trusted_for:
            return False
        job, lease = attempt.job, self.lease
        return self.is_open(job.queue, now) and (lease is None or job.owner == lease.owner)

    def wait_until_empty(self, timeout: float) -> int:
        """Return how many are left."""
        with self._lock:
            self._emptied.wait_for(lambda: not self._attempts, timeout)
            return len(self._attempts)

    # Renewing.

    def hurry(self) -> None:
        """Renew every capture now."""
        self._hurried = True
        self.wake()

    def run_once(self) -> float:
        held = self.valid()
        for queue in {attempt.queue for attempt in held}:
            queue.give_back_stale()
        now = self._clock.monotonic()
        period = self._period
        if self._hurried:
            self._hurried, period = False, 0
        if any(now - attempt.confirmed_at >= period for attempt in held):
            # Younger captures come along, so that renewals fall into step and share a statement.
            due = [attempt for attempt in held if now - attempt.confirmed_at >= period / 2]
            for batch in batched(due, self._batch_size):
                self._renew(batch, now)
        return min(self._period / 4, _MAX_TICK)

    def _renew(self, attempts: Sequence[Attempt], now: float) -> None:
        renewed = self._store.renew([attempt.job for attempt in attempts])
        missed = []
        for attempt in attempts:
            # A job that has called complete() holds its row's lock, or has removed the row.
            if attempt.job.id in renewed or attempt.completed:
                attempt.confirmed_at = now
                if renewed.get(attempt.job.id):
                    attempt.cancel()
            else:
                missed.append(attempt)
        if missed:  # a job that is merely locked is still ours
            stored = {job.id: job.version for job in self._store.get([a.job.id for a in missed])}
            self.lose([a for a in missed if stored.get(a.job.id) != a.job.version])
        self._save_progress([attempt for attempt in attempts if attempt.job.id in renewed])

    def _save_progress(self, attempts: list[Attempt]) -> None:
        unsaved = {a: text for a in attempts if (text := a.progress) and text != a.saved_progress}
        if unsaved:
            saved = self._store.change([Edit(a.job, {"progress": t}) for a, t in unsaved.items()])
            for attempt, text in unsaved.items():
                if attempt.job.id in saved:
                    attempt.saved_progress = text
