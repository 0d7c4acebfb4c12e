"""Claims the jobs that a worker is sent, and hands back those that must wait again."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence

from mistral_sched.attempts.run import Run
from mistral_sched.batches import batched
from mistral_sched.config.settings import Settings
from mistral_sched.executors.runner import Runner
from mistral_sched.loop import Loop
from mistral_sched.records import Capture
from mistral_sched.stores.base import Store
from mistral_sched.stores.lines import Hint

_AHEAD = 0.25
"""A message may come a moment early. The runner waits out the rest."""


class Intake(Loop):
    def __init__(
        self, store: Store, runner: Runner, worker_id: Callable[[], str], settings: Settings
    ) -> None:
        super().__init__()
        self.runner = runner
        self._store = store
        self._worker_id = worker_id
        self._batch_size = settings.batch_size
        self._suspect_from = settings.suspect_after_crashes
        self._isolated_job_id = ""
        self._lock = threading.Lock()
        self._claiming: set[str] = set()
        self._waiting: deque[Capture] = deque()

    def take(self, ids: Sequence[str]) -> None:
        """Start those of the jobs that still wait. After an error, call it again."""
        for batch in batched(ids, self._batch_size):
            self.runner.submit(self.claim(batch))

    def claim(self, ids: Sequence[str]) -> list[Run]:
        # The store would hand over a job that we have a second time.
        with self._lock:
            new = [i for i in ids if i not in self._claiming and not self.runner.holds(i)]
            self._claiming.update(new)
        try:
            place = {job_id: index for index, job_id in enumerate(new)}
            asked_at = self._store.clock.local.monotonic()
            me = self._worker_id()
            captures = self._store.prefetch(me, list(place), _AHEAD, claim=True) if new else []
            if extra := self._extra_suspects(captures):
                self._store.release(extra, started=False)  # now, before a job can kill us
                self._waiting.extend(extra)
                self.wake()
                captures = [capture for capture in captures if capture not in extra]
            return self.runner.hold(sorted(captures, key=lambda c: place[c.id]), asked_at)
        finally:
            with self._lock:
                self._claiming.difference_update(new)

    def _extra_suspects(self, captures: Sequence[Capture]) -> list[Capture]:
        """Of the jobs that were in several crashes, all but the one that may run now.

        Engines send them one at a time, but a dead worker's messages come back all together.
        """
        suspects = {c.id: c for c in captures if c.crashes >= self._suspect_from}
        with self._lock:
            last = self._isolated_job_id
            if suspects and not (last in self._claiming or self.runner.holds(last)):
                self._isolated_job_id = next(iter(suspects))
            suspects.pop(self._isolated_job_id, None)
        return list(suspects.values())

    def note_recorded(self, runs: Sequence[Run]) -> None:
        ours = [run for run in runs if run.owner is self.runner]
        if waiting := [run.capture for run in ours if run.due_again_at is not None]:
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
