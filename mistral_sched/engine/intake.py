"""Claims the jobs that a worker is sent, and hands back those that must wait again."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence

from mistral_sched.batches import batched
from mistral_sched.engine.attempt import Attempt
from mistral_sched.engine.queue import Queue
from mistral_sched.loop import Loop
from mistral_sched.records import Capture
from mistral_sched.stores.lines import Hint

_AHEAD = 0.25
"""A message may come a moment early. The attempt waits out the rest."""


class Intake(Loop):
    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self.queue = queue
        self._store = queue.engine.store
        self._batch_size = queue.engine.settings.batch_size
        self._suspect_from = queue.engine.settings.suspect_after_crashes
        self._isolated_job_id = ""
        self._lock = threading.Lock()
        self._claiming: set[str] = set()
        self._waiting: deque[Capture] = deque()

    def take(self, ids: Sequence[str]) -> None:
        """Start those of the jobs that still wait. After an error, call it again."""
        for batch in batched(ids, self._batch_size):
            self.queue.submit(self.claim(batch))

    def claim(self, ids: Sequence[str]) -> list[Attempt]:
        # The store would hand over a job that we have a second time.
        with self._lock:
            new = [i for i in ids if i not in self._claiming and not self.queue.holds(i)]
            self._claiming.update(new)
        try:
            place = {job_id: index for index, job_id in enumerate(new)}
            asked_at = self._store.clock.local.monotonic()
            me = self.queue.engine.node_id
            captures = self._store.prefetch(me, list(place), _AHEAD, claim=True) if new else []
            if extra := self._extra_suspects(captures):
                self._store.release(extra, started=False)  # now, before a job can kill us
                self._waiting.extend(extra)
                self.wake()
                captures = [capture for capture in captures if capture not in extra]
            return self.queue.hold(sorted(captures, key=lambda c: place[c.id]), asked_at)
        finally:
            with self._lock:
                self._claiming.difference_update(new)

    def run_here(self, attempt: Attempt) -> None:
        """Attempt a claimed job on a thread that somebody else's pool lends us."""
        try:
            attempt.run()
        except BaseException:
            self.queue.drop([attempt])  # its capture will lapse, as in a crash
            raise

    def _extra_suspects(self, captures: Sequence[Capture]) -> list[Capture]:
        """Of the jobs that were in several crashes, all but the one that may run now.

        Engines send them one at a time, but a dead worker's messages come back all together.
        """
        suspects = {c.id: c for c in captures if c.crashes >= self._suspect_from}
        with self._lock:
            last = self._isolated_job_id
            if suspects and not (last in self._claiming or self.queue.holds(last)):
                self._isolated_job_id = next(iter(suspects))
            suspects.pop(self._isolated_job_id, None)
        return list(suspects.values())

    def hand_back(self, attempts: Sequence[Attempt]) -> None:
        """Leave to the engines those of the recorded jobs that must run again."""
        if waiting := [attempt.capture for attempt in attempts if attempt.due_again_at is not None]:
            self._waiting.extend(waiting)
            self.wake()

    def run_once(self) -> float | None:
        """A worker keeps no timers, so it leaves waiting jobs to the engines."""
        if not self._waiting:
            return None
        oldest = [self._waiting[n] for n in range(min(len(self._waiting), self._batch_size))]
        for owner in {capture.owner for capture in oldest}:
            self._store.give_up(owner, [capture.id for capture in oldest])
        for _ in oldest:
            self._waiting.popleft()
        self._store.announce(Hint.JOBS)
        return 0
