"""Writes the outcomes of attempts to the store, in batches."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence

from mistral_sched.attempts.captures import Captures
from mistral_sched.attempts.outcome import Outcome
from mistral_sched.attempts.run import Run, RunOwner
from mistral_sched.attempts.runtime import Runtime
from mistral_sched.attempts.unloadable import UnloadableFunctions
from mistral_sched.loop import Loop
from mistral_sched.records import Capture
from mistral_sched.stores.base import JobTable

LOG = logging.getLogger(__name__)

LINGER = 0.025
"""How long an outcome waits for others to share its statement."""
_LOCKED_RETRY = 0.25
_REMOVING = ("done", "cancelled")

OnRecorded = Callable[[Sequence[Run]], None]


class Recorder(Loop):
    def __init__(
        self,
        runtime: Runtime,
        table: JobTable,
        captures: Captures,
        unloadable: UnloadableFunctions,
        on_recorded: OnRecorded,
    ) -> None:
        super().__init__()
        self.tally = Counter[str]()
        """How many attempts have had each ending."""
        self._table = table
        self._captures = captures
        self._unloadable = unloadable
        self._on_recorded = on_recorded
        self._clock = runtime.store.clock
        self._batch_size = runtime.settings.batch_size
        self._finished: deque[Run] = deque()
        self._unwritten: list[Run] = []
        self._idle = True
        self._hurried = False

    def add(self, run: Run) -> None:
        self._finished.append(run)
        if run.controls.exclusive:
            self.hurry()
        elif self._idle or len(self._finished) >= self._batch_size:
            self.wake()

    def hurry(self) -> None:
        """Write what there is without waiting for more."""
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
            wait = finished[0].finished_at + LINGER - self._clock.local.monotonic()
            if wait > 0:
                return wait

        self._unwritten += [finished.popleft() for _ in range(min(len(finished), self._batch_size))]
        locked = self._write(self._unwritten)
        recorded = [run for run in self._unwritten if run.capture.id not in locked]
        self._unwritten = [run for run in self._unwritten if run.capture.id in locked]
        self.tally.update([run.outcome.ending for run in recorded])
        self.let_go(recorded)
        if locked:
            self._idle = True
            return 0 if finished else _LOCKED_RETRY
        return 0

    def let_go(self, runs: Sequence[Run]) -> None:
        """Stop holding runs whose outcomes are stored."""
        self._captures.remove(runs)
        self._on_recorded(runs)
        by_owner: dict[RunOwner, list[Run]] = defaultdict(list)
        for run in runs:
            by_owner[run.owner].append(run)
        for owner, own in by_owner.items():
            owner.recorded(own)

    def _write(self, runs: Sequence[Run]) -> set[str]:
        """Return the jobs to try again. Writes are fenced, so repeating them is harmless."""
        table = self._table
        written = table.complete([r.capture for r in runs if r.outcome.ending in _REMOVING])
        if len(written) == len(runs):
            return set()

        def ending(name: str) -> list[Capture]:
            return [run.capture for run in runs if run.outcome.ending == name]

        written |= {capture.id for capture in ending("ticked")}
        written |= table.release(ending("unstarted"), started=False)
        written |= table.release(ending("interrupted"), started=True)
        cancelled = table.renew(ending("retry"))  # we may not have heard yet
        failed = [run for run in runs if run.outcome.failure]
        written |= {r.capture.id for r in failed if self._fail(r, cancelled.get(r.capture.id))}
        locked = table.still_held([run.capture for run in runs if run.capture.id not in written])
        for run in failed:
            if run.capture.id not in written and run.capture.id not in locked:
                self._log(run, logging.WARNING, "raised, but is complete or another engine's")
        return locked

    def _fail(self, run: Run, cancelled: bool | None) -> bool:
        failure = run.outcome.failure
        assert failure is not None
        if cancelled:
            failure = failure._replace(retry_at=None)
            run.outcome = Outcome.of(failure)
        if failure.unloadable:
            self._unloadable.add(run.capture.call.func_name)
        if not self._table.fail(run.capture, failure):
            return False
        if failure.retry_at is None:
            self._log(run, logging.ERROR, "failed")
        else:
            wait = max(failure.retry_at - self._clock.latest(), 0)
            self._log(run, logging.WARNING, f"will be retried in {wait:.3g} s")
        return True

    def _log(self, run: Run, level: int, fate: str) -> None:
        capture, failure = run.capture, run.outcome.failure
        error = failure and failure.error
        LOG.log(level, "Job %s (%r) %s: %s", capture.id, capture.call.func_name, fate, error)
