"""The captures that a process holds, and whether it may start their jobs."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Mapping, Sequence

from mistral_sched.attempts.run import Run
from mistral_sched.config.settings import Settings
from mistral_sched.records import Lease

LOG = logging.getLogger(__name__)


class Captures:
    def __init__(self, settings: Settings) -> None:
        self.closed = False
        """Once this is set, no job starts."""
        self.lease: Lease | None = None
        """A legacy engine has none."""
        self.paused: Mapping[str, str] = {}
        """The queues that are paused, and the version of each pause."""
        self._start_within = min(settings.captured_job_timeout, settings.engine_timeout) / 2
        self._lock = threading.Lock()
        self._emptied = threading.Condition(self._lock)
        self._runs: dict[str, Run] = {}

    def get(self, job_id: str) -> Run | None:
        return self._runs.get(job_id)

    def lacking(self, ids: Iterable[str]) -> list[str]:
        return [job_id for job_id in ids if job_id not in self._runs]

    def valid(self) -> list[Run]:
        """Those that are still ours, as far as we know."""
        with self._lock:
            return [run for run in self._runs.values() if run.stored and not run.lost]

    def add(self, runs: Sequence[Run]) -> None:
        with self._lock:
            self._runs.update({run.capture.id: run for run in runs})

    def remove(self, runs: Sequence[Run]) -> None:
        with self._lock:
            for run in runs:
                if self._runs.get(run.capture.id) is run:
                    del self._runs[run.capture.id]
            if not self._runs:
                self._emptied.notify_all()

    def lose(self, runs: Sequence[Run]) -> None:
        """Mark captures that are another engine's now, or are about to be.

        They stay here until they end, so that a job that comes back waits for its old attempt.
        """
        for run in runs:
            run.lost = True
            run.stop()
            if not run.finished_at:
                LOG.warning("Job %s was taken from this engine, and may run twice", run.capture.id)

    def is_open(self, queue: str, now: float) -> bool:
        if self.closed or queue in self.paused:
            return False
        return self.lease is None or now <= self.lease.until

    def may_start(self, run: Run, now: float) -> bool:
        """False after a freeze or an outage, when another engine may have the job."""
        if run.lost or now - run.confirmed_at > self._start_within:
            return False
        if not self.is_open(run.controls.queue, now):
            return False
        return self.lease is None or run.capture.owner == self.lease.owner

    def wait_until_empty(self, timeout: float) -> int:
        """Return how many are left."""
        with self._lock:
            self._emptied.wait_for(lambda: not self._runs, timeout)
            return len(self._runs)
