"""A worker's way to its jobs: it captures those whose ids it is sent."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from mistral_sched.batches import batched
from mistral_sched.engine.attempt import Attempt
from mistral_sched.engine.queue import Queue
from mistral_sched.records import Job

_AHEAD = 0.25
"""A message may come a moment early. The attempt waits out the rest."""


class Intake:
    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self._engine = queue.engine
        self._lock = threading.Lock()
        self._claiming: set[str] = set()

    def take(self, ids: Sequence[str]) -> None:
        """Start those of the jobs that still wait. After an error, call it again."""
        for batch in batched(ids, self._engine.settings.batch_size):
            self.queue.submit(self.claim(batch))

    def claim(self, ids: Sequence[str]) -> list[Attempt]:
        # The store would hand over a job that we have a second time.
        with self._lock:
            new = [i for i in ids if i not in self._claiming and not self.queue.holds(i)]
            self._claiming.update(new)
        try:
            store, place = self._engine.store, {job_id: index for index, job_id in enumerate(new)}
            asked_at, me = store.clock.local.monotonic(), self._engine.node_id
            jobs = store.capture(me, list(place), _AHEAD, from_anyone=True) if new else []
            jobs.sort(key=lambda job: place[job.id])
            if extra := self._extra_suspects(jobs):
                # At once, before a job can kill this process.
                self._engine.notify_jobs_available(self.queue.give_back(extra))
                jobs = [job for job in jobs if job not in extra]
            return self.queue.hold(jobs, asked_at)
        finally:
            with self._lock:
                self._claiming.difference_update(new)

    def run_here(self, attempt: Attempt) -> None:
        """Run a claimed job on a thread that somebody else's pool lends us."""
        try:
            attempt.run()
        except BaseException:
            self.queue.drop([attempt])  # its capture will lapse, as in a crash
            raise

    def _extra_suspects(self, jobs: Sequence[Job]) -> list[Job]:
        """Engines send suspects one at a time, but a dead worker's messages come back together."""
        least = self._engine.settings.suspect_after_crashes
        suspects = {job.id: job for job in jobs if job.crashes >= least}
        with self._lock:
            suspects.pop(self.queue.choose_suspect(suspects, self._claiming), None)
        return list(suspects.values())
