"""Writes the outcomes of jobs to the store, in batches."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Sequence

from mistral_sched.clock import Clock
from mistral_sched.executors.run import Outcome, Run
from mistral_sched.loop import Loop
from mistral_sched.records import Capture, Failure
from mistral_sched.stores.base import JobTable

LOG = logging.getLogger(__name__)

LINGER = 0.025
"""How long an outcome waits for others to share its statement."""
_LOCKED_RETRY = 0.25


class Recorder(Loop):
    def __init__(
        self,
        table: JobTable,
        clock: Clock,
        batch_size: int,
        on_recorded: Callable[[Sequence[Run]], None],
    ) -> None:
        super().__init__()
        self.before_unloadable: Callable[[str], None] = lambda _func_name: None
        """Called before a job is written as unloadable."""
        self._table = table
        self._clock = clock
        self._batch_size = batch_size
        self._on_recorded = on_recorded
        self._finished: deque[Run] = deque()
        self._unwritten: list[Run] = []
        self._idle = True
        self._hurried = False

    def add(self, run: Run) -> None:
        self._finished.append(run)
        if run.controls.serial:  # the next job with its key waits for this outcome
            self.hurry()
        elif self._idle or len(self._finished) >= self._batch_size:
            self.wake()

    def hurry(self) -> None:
        """Write what there is without waiting for company."""
        self._hurried = True
        self.wake()

    def run_once(self) -> float | None:
        finished = self._finished
        self._idle = True  # before looking, so that no `add` goes unnoticed
        if not finished and not self._unwritten:
            return None
        self._idle = False
        if self._hurried:
            self._hurried = False
        elif 0 < len(finished) < self._batch_size:
            wait = finished[0].finished_at + LINGER - self._clock.monotonic()
            if wait > 0:
                return wait

        self._unwritten += [finished.popleft() for _ in range(min(len(finished), self._batch_size))]
        locked = self._write(self._unwritten)
        recorded = [run for run in self._unwritten if run.capture.id not in locked]
        self._unwritten = [run for run in self._unwritten if run.capture.id in locked]
        self._on_recorded(recorded)
        if locked:
            self._idle = True
            return 0 if finished else _LOCKED_RETRY
        return 0

    def _write(self, runs: Sequence[Run]) -> set[str]:
        """Return the jobs to try again. Writes are fenced, so repeating them is harmless."""

        def ending(outcome: Outcome) -> list[Capture]:
            return [run.capture for run in runs if run.outcome is outcome]

        table = self._table
        written = table.complete(ending(Outcome.DONE))
        if len(written) == len(runs):
            return set()
        written |= {capture.id for capture in ending(Outcome.TICKED)}
        written |= table.release(ending(Outcome.UNSTARTED), started=False)
        written |= table.release(ending(Outcome.INTERRUPTED), started=True)
        for run in runs:
            if isinstance(run.outcome, Failure) and self._fail(run.capture, run.outcome):
                written.add(run.capture.id)
        return table.still_held([run.capture for run in runs if run.capture.id not in written])

    def _fail(self, capture: Capture, failure: Failure) -> bool:
        if failure.unloadable:
            self.before_unloadable(capture.call.func_name)
        return self._table.fail(capture, failure)
