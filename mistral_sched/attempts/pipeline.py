"""The steps of an attempt. They are the same under every executor."""

from __future__ import annotations

import contextlib
import contextvars
import logging
from collections import deque

from mistral_sched.attempts import current
from mistral_sched.attempts.captures import Captures
from mistral_sched.attempts.outcome import CANCELLED, DONE, INTERRUPTED, UNSTARTED, Outcome
from mistral_sched.attempts.recorder import Recorder
from mistral_sched.attempts.run import Run
from mistral_sched.attempts.runtime import Runtime
from mistral_sched.attempts.ticks import tick
from mistral_sched.attempts.timeouts import Timeouts
from mistral_sched.calls import envelope
from mistral_sched.calls.invocation import Raised, describe
from mistral_sched.calls.programs import PROGRAM_HEADER
from mistral_sched.controls import Quota
from mistral_sched.errors import SchedulerError, StoreUnavailable
from mistral_sched.listeners import Attempt
from mistral_sched.records import UNREAD, Call, Failure
from mistral_sched.stores import uncommitted
from mistral_sched.stores.base import JobTable
from mistral_sched.stores.limits import Limits

LOG = logging.getLogger(__name__)

_MAX_EARLY = 1.0
_LEFT_OPEN = (
    "scheduled or changed jobs in a transaction that it left open, which is now rolled back; "
    "commit the session before the job returns"
)


class Pipeline:
    def __init__(
        self,
        runtime: Runtime,
        table: JobTable,
        captures: Captures,
        limits: Limits,
        timeouts: Timeouts,
        recorder: Recorder,
    ) -> None:
        self.lateness = deque[float](maxlen=1000)
        """Of the latest jobs to start."""
        self._runtime = runtime
        self._table = table
        self._captures = captures
        self._limits = limits
        self._timeouts = timeouts
        self._recorder = recorder
        self._store_clock = runtime.store.clock
        self._clock = runtime.store.clock.local
        self._max_deliveries = runtime.settings.max_deliveries

    def run(self, run: Run) -> None:
        """Take a captured job to its outcome, in this thread. Nothing that it raises escapes."""
        try:
            outcome = contextvars.copy_context().run(self._attempt, run)
        except self._runtime.invoker.fatal:
            raise
        except BaseException as error:
            self._timeouts.unwatch(run)
            outcome = self._failed(run, Failure(describe(error)))
        if run.timed_out and not run.controls.exclusive:  # it has ended already
            run.owner.set_stuck(run, stuck=False)
        else:
            self.end(run, outcome)

    def end(self, run: Run, outcome: Outcome) -> None:
        run.outcome, run.finished_at = outcome, self._clock.monotonic()
        run.owner.ended(run)
        self._recorder.add(run)

    def _attempt(self, run: Run) -> Outcome:
        lateness = self._wait_until_due(run)
        if refusal := self._refuse(run, lateness):
            return refusal
        if (call := self._read_call(run)) is None:
            return UNSTARTED
        if run.controls.recurrence:
            return tick(self._runtime, run.capture, call, run.controls)
        if run.controls.limit and not self._admit(run, call, run.controls.limit):
            return UNSTARTED
        self._begin(run, call, lateness)
        outcome = self._judge(run, self._call(run, call))
        if run.tell_listeners:
            run.tell_listeners(outcome)
        return self._roll_back_open_transactions(run, outcome)  # a listener may have committed

    def _wait_until_due(self, run: Run) -> float:
        """A job is captured a moment early. Return how late it is now."""
        while 0 < (early := run.capture.run_at - self._store_clock.earliest()) < _MAX_EARLY:
            self._clock.sleep(early)
        return -early

    def _refuse(self, run: Run, lateness: float) -> Outcome | None:
        # Whoever cancelled a captured job was told that it starts. So it does, but only once.
        if run.cancelled and run.capture.attempt > 1:
            return CANCELLED
        if run.outcome is not UNSTARTED:
            return run.outcome
        if lateness < 0 or not self._captures.may_start(run, self._clock.monotonic()):
            return UNSTARTED
        return None

    def _read_call(self, run: Run) -> Call | None:
        if run.capture.call.arguments != UNREAD:
            return run.capture.call
        try:
            call = self._table.read_call(run.capture)
        except SchedulerError as error:
            LOG.warning("Job %s cannot be read for now: %s", run.capture.id, error)
            return None
        return call if self._captures.may_start(run, self._clock.monotonic()) else None

    def _admit(self, run: Run, call: Call, limit: Quota) -> bool:
        self._runtime.invoker.preload(call)  # or a slow import would delay a start that is counted
        try:
            admitted = self._limits.admit(run.capture, limit)
        except SchedulerError as error:
            LOG.warning("The limit of job %s cannot be read for now: %s", run.capture.id, error)
            return False
        return admitted and self._captures.may_start(run, self._clock.monotonic())

    def _begin(self, run: Run, call: Call, lateness: float) -> None:
        self.lateness.append(lateness)
        uncommitted.watch()
        if self._runtime.listeners.listeners:
            self._enter_listeners(run, call, lateness)
        current.active.set((run, self._runtime.scheduler, self._table))
        run.started_at = self._clock.monotonic()

    def _enter_listeners(self, run: Run, call: Call, lateness: float) -> None:
        capture, queue = run.capture, run.controls.queue
        headers = envelope.headers_in(call.context)
        headers.pop(PROGRAM_HEADER, None)
        attempt = Attempt(capture.id, call.func_name, queue, capture.attempt, lateness, headers)
        leave = self._runtime.listeners.enter(attempt)

        def tell(outcome: Outcome) -> None:
            run.tell_listeners = None
            assert run.started_at is not None
            assert outcome.ending not in ("unstarted", "ticked")
            attempt.duration = self._clock.monotonic() - run.started_at
            attempt.outcome = outcome.ending
            attempt.error = outcome.failure.error if outcome.failure else None
            leave()

        run.tell_listeners = tell

    def _call(self, run: Run, call: Call) -> Failure | None:
        if (crashes := run.capture.crashes) > self._max_deliveries:
            return Failure(
                f"its engine died or stalled {crashes} times while running it "
                f"(max_deliveries is {self._max_deliveries})",
                started=False,
            )
        if timeout := run.controls.timeout:
            self._timeouts.watch(run, timeout, self._time_out)
        failure = self._runtime.invoker.invoke(call, run.set_task)
        if timeout:
            self._timeouts.unwatch(run)
        return failure

    def _time_out(self, run: Run) -> None:
        """End the attempt without its call, because a thread cannot be killed."""
        run.outcome = self._failed(run, Failure(f"timed out after {run.controls.timeout:g} s"))
        run.time_out()
        if run.controls.exclusive:
            LOG.warning(
                "Job %s keeps its key or its limit, and its worker, until it returns",
                run.capture.id,
            )
        else:
            run.owner.set_stuck(run, stuck=True)
            self.end(run, run.outcome)

    def _judge(self, run: Run, failure: Failure | None) -> Outcome:
        if run.timed_out:
            return run.outcome
        if run.told_to_stop:  # if it has committed a complete(), a release will find nothing
            return CANCELLED if run.cancelled else INTERRUPTED
        if failure is None:
            return DONE
        if isinstance(failure, Raised) and self._lost_a_conflict(run, failure.exception):
            LOG.info("Job %s lost a conflict as it completed, and runs again", run.capture.id)
            return INTERRUPTED
        return self._failed(run, Failure(*failure))

    def _lost_a_conflict(self, run: Run, error: BaseException) -> bool:
        """A renewal may abort the transaction that completes a job. That is not the job's fault."""
        capture = run.capture
        repeats = capture.attempt - 1 - capture.failures - capture.crashes
        if not run.completing or repeats >= self._max_deliveries:
            return False
        return self._table.is_conflict(error) or (
            isinstance(error, StoreUnavailable) and not run.completed
        )

    def _failed(self, run: Run, failure: Failure) -> Outcome:
        retry = run.controls.retry
        wait = retry.wait_after(run.capture.failures + 1) if retry and failure.started else None
        if wait is None or run.cancelled:
            return Outcome.of(failure)
        return Outcome.of(failure._replace(retry_at=self._store_clock.latest() + wait))

    def _roll_back_open_transactions(self, run: Run, outcome: Outcome) -> Outcome:
        if not (sessions := uncommitted.left_open()):
            return outcome
        LOG.warning("Job %s (%r) %s", run.capture.id, run.capture.call.func_name, _LEFT_OPEN)
        for session in sessions:
            with contextlib.suppress(Exception):  # a broken connection holds no locks
                session.rollback()
        return self._failed(run, Failure(f"the job {_LEFT_OPEN}")) if outcome is DONE else outcome
