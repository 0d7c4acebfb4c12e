"""Writes the outcomes of attempts to the store, in batches."""

from __future__ import annotations

import contextlib
import logging
from collections import Counter, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mistral_sched.calls import contexts, envelope
from mistral_sched.calls.tracebacks import headline
from mistral_sched.controls import PLAIN
from mistral_sched.engine.attempt import Attempt
from mistral_sched.engine.lingering import Lingering
from mistral_sched.engine.outcome import CANCELLED, DONE, Outcome
from mistral_sched.errors import SchedulerError
from mistral_sched.loop import Loop
from mistral_sched.pacing import Pacer
from mistral_sched.records import UNREAD, Capture, Failure
from mistral_sched.stores import last_runs, missed_runs
from mistral_sched.stores.history import finish_whatever_fits

if TYPE_CHECKING:
    from mistral_sched.engine.engine import Engine

LOG = logging.getLogger(__name__)

LINGER = 0.025
"""How long an outcome waits for others to share its statement."""
_STREAM_PAUSE = 0.015
"""Likewise for outcomes that others may be waiting for, but only in a fast stream of them."""
_LOCKED_RETRY = 0.25
_REMOVING = ("done", "cancelled")


class Recorder(Loop):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.tally = Counter[str]()
        """How many attempts have had each ending."""
        self.launched_by: str | None = None
        """In a pod, its engine. What one pod cannot load, no other pod of that engine can."""
        self.lingering = Lingering(engine.store)
        self._table = engine.table
        self._store = engine.store
        self._keeping = engine.keeping
        self._context = engine.invoker.context
        self._note_ended = engine.scheduler.results.note_ended
        self._engine = engine
        self._clock = engine.store.clock
        self._batch_size = engine.settings.batch_size
        self._poll_period = engine.settings.fixed_delay + engine.settings.random_delay
        self._finished: deque[Attempt] = deque()
        self._unwritten: list[Attempt] = []
        self._idle = True
        self._hurried = False
        self._pacer = Pacer(_STREAM_PAUSE, self._clock.local.monotonic)
        self._last_batch = 0

    def add(self, run: Attempt) -> None:
        self._finished.append(run)
        if run.controls is not PLAIN and run.controls.exclusive:
            self.hurry()
        elif self._idle or len(self._finished) >= self._batch_size:
            self.wake()

    def hurry(self) -> None:
        """Write what there is without waiting for more."""
        self._hurried = True
        self.wake()

    def run_once(self) -> float | None:
        for run in self._unwritten:  # the job's frames may hold a lock that the write waits for
            run.exception = None
        self.lingering.update_store()
        finished = self._finished
        self._idle = True  # before looking, so that no `add` goes unnoticed
        if not finished and not self._unwritten:
            return None
        self._idle = False
        if self._hurried:
            self._hurried = False
            if self._pacer.should_pause(self._last_batch):
                self._clock.local.sleep(self._pacer.pause)
            self._last_batch = len(finished)
        elif 0 < len(finished) < self._batch_size:
            wait = finished[0].finished_at + LINGER - self._clock.local.monotonic()
            if wait > 0:
                return wait

        self._unwritten += [finished.popleft() for _ in range(min(len(finished), self._batch_size))]
        locked = self._write(self._unwritten)
        recorded = [run for run in self._unwritten if run.capture.id not in locked]
        self._unwritten = [run for run in self._unwritten if run.capture.id in locked]
        self.tally.update([r.outcome.ending for r in recorded if not _was_put_off(r.outcome)])
        for run in recorded:
            run.exception = None
        self._engine.on_recorded(recorded)
        if locked:
            self._idle = True
            return 0 if finished else _LOCKED_RETRY
        return 0

    def _write(self, runs: Sequence[Attempt]) -> set[str]:
        """Return the jobs to try again. Writes are fenced, so repeating them is harmless."""
        table = self._table
        self._note_last_runs(runs)
        written = self._remove([run for run in runs if run.outcome.ending in _REMOVING])
        if len(written) == len(runs):
            return set()

        def ending(name: str) -> list[Capture]:
            return [run.capture for run in runs if run.outcome.ending == name]

        written |= {capture.id for capture in ending("ticked")}
        written |= table.release(ending("unstarted"), started=False)
        written |= table.release(ending("interrupted"), started=True)
        cancelled = table.renew(ending("retry") + ending("postponed"))  # we may not have heard yet
        failed = [run for run in runs if run.outcome.failure]
        self.lingering.announce(failed)
        written |= {r.capture.id for r in failed if self._fail(r, cancelled.get(r.capture.id))}
        self._drop_missed_runs(failed)
        locked = table.still_held([run.capture for run in runs if run.capture.id not in written])
        for run in failed:
            if run.capture.id not in written and run.capture.id not in locked:
                self._log(run, logging.WARNING, "raised, but is complete or another engine's")
        return locked

    def _remove(self, runs: Sequence[Attempt]) -> set[str]:
        keeping = self._keeping
        if not (keeping.history and (kept := keeping.among(runs))):
            return self._table.complete([run.capture for run in runs])
        records = keeping.records_of(
            (r, r.outcome.ending, r.result if r.outcome is DONE else None) for r in kept
        )
        endings = list(zip([run.capture for run in kept], records, strict=True))
        written = finish_whatever_fits(keeping.history, endings)
        self._note_ended()
        if len(kept) < len(runs):
            others = [run.capture for run in runs if not keeping.seconds(run.controls)]
            written |= self._table.complete(others)
        return written

    def _note_last_runs(self, runs: Sequence[Attempt]) -> None:
        """Store each schedule's last run before its job is removed, so that a reader finds one."""
        runs = [r for r in runs if (c := r.capture.call.context) and envelope.schedule_in(c)]
        held = self._table.still_held([run.capture for run in runs]) if runs else set()
        for run in runs:
            ending, failure = run.outcome
            if run.capture.id in held and run.due_again_at is None:
                record = self._keeping.record_of(run, "failed" if failure else ending, run.result)
                if failure and not failure.started:
                    record = record._replace(attempt=record.attempt - 1)
                context = run.capture.call.context
                last_runs.note(self._store, record, failure and failure.error, context)

    def _drop_missed_runs(self, failed: Sequence[Attempt]) -> None:
        calls = (r.capture.call for r in failed if (f := r.outcome.failure) and f.unloadable)
        with contextlib.suppress(SchedulerError):  # an engine looks again before it revives any
            for func_name in {c.func_name for c in calls if envelope.schedule_in(c.context)}:
                # A peer that has the code revives the runs at its next poll.
                has_peers = len(self._store.registry.nodes()) > 1
                missed_runs.drop(self._store, func_name, 2 * self._poll_period if has_peers else 0)

    def _fail(self, run: Attempt, cancelled: bool | None) -> bool:
        failure = run.outcome.failure
        assert failure is not None
        capture = self._without_secrets(run.capture, failure)
        if run.outcome.ending == "crashed":
            if written := self._table.redeliver(capture, failure.error):
                self._log(run, logging.WARNING, "will be delivered again")
            return written
        if cancelled and (run.outcome.ending == "postponed" or _was_put_off(run.outcome)):
            run.outcome = CANCELLED
            return bool(self._remove([run]))
        if run.outcome.ending == "postponed":
            assert failure.retry_at is not None
            return self._table.postpone(capture, failure.retry_at)
        if cancelled:
            failure = failure._replace(retry_at=None)
            run.outcome = Outcome.of(failure)
        if failure.unloadable:
            failure = failure._replace(tried_for=self.launched_by)
        if not self._table.fail(capture, failure):
            return False
        self._report(run, failure)
        return True

    def _without_secrets(self, capture: Capture, failure: Failure) -> Capture:
        """With the context to store if the job is kept as failed, or None to leave that alone."""
        call, kept = capture.call, None
        has_run = failure.started or capture.attempt > 1
        if has_run and not failure.unloadable:  # an unloadable job is still to run
            if call.arguments == UNREAD:
                call = self._table.read_call(capture) or call
            kept = contexts.redacted(call.context, self._context) if call.context else None
        return capture._replace(call=call._replace(context=kept))

    def _report(self, run: Attempt, failure: Failure) -> None:
        if failure.retry_at is None:
            self._log(run, logging.ERROR, "failed")
            if self._keeping.seconds(run.controls):
                self._note_ended()
        elif failure.started:
            wait = max(failure.retry_at - self._clock.latest(), 0)
            self._log(run, logging.WARNING, f"will be retried in {wait:.3g} s")

    def _log(self, run: Attempt, level: int, fate: str) -> None:
        capture, failure = run.capture, run.outcome.failure
        error, raised = failure.error if failure else "", run.exception
        said = error if raised is None else headline(error)  # the handler adds the traceback
        LOG.log(
            level,
            "Job %s (%r) %s: %s",
            *(capture.id, capture.call.func_name, fate, said),
            exc_info=None if raised is None else (type(raised), raised, raised.__traceback__),
            extra={"stored_error": error},
        )


def _show_stored_error(record: logging.LogRecord) -> bool:
    """Unlike the exception itself, its stored text is bounded and can be encoded."""
    if (error := vars(record).pop("stored_error", None)) and record.exc_info:
        record.exc_text = error
    return True


LOG.addFilter(_show_stored_error)


def _was_put_off(outcome: Outcome) -> bool:
    """Whether the job did not start, because an earlier call of it still runs."""
    return outcome.ending == "retry" and outcome.failure is not None and not outcome.failure.started
