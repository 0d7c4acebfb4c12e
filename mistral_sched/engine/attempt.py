"""One attempt at one job, from its capture to its outcome. Every executor takes these steps."""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from mistral_sched import awaiting, listeners
from mistral_sched.calls import envelope
from mistral_sched.calls.invocation import GaveUp, Postponed, Raised, describe
from mistral_sched.controls import Quota
from mistral_sched.engine import current
from mistral_sched.engine.current import CallState, CurrentJob
from mistral_sched.engine.outcome import CANCELLED, DONE, INTERRUPTED, UNSTARTED, Outcome
from mistral_sched.engine.ticks import tick
from mistral_sched.errors import SchedulerError
from mistral_sched.records import UNREAD, Call, Capture, Failure
from mistral_sched.stores import uncommitted

if TYPE_CHECKING:
    import asyncio

    from mistral_sched.engine.queue import Queue

LOG = logging.getLogger(__name__)

_MAX_EARLY = 1.0
_LINGERING_RECHECK = 1.0
_OWN_HEADERS = "mistral_sched."
_LEFT_OPEN = (
    "scheduled or changed jobs in a transaction that it left open, which is now rolled back; "
    "commit the session before the job returns"
)


class Crashed(Failure):
    """What the job ran in has died under it."""


class Caller(Protocol):
    """Makes calls in another process, which is killed if a call is told to stop and does not."""

    def preload(self, call: Call) -> None:
        """Import what the call needs. `call` reports any failure."""

    def call(self, attempt: Attempt, call: Call) -> Failure | None:
        """Make the call, and wait for it. Pass on `attempt.should_stop`."""


class Attempt(CallState):
    """A capture that this process holds, until its outcome is stored. Times are monotonic."""

    outcome = UNSTARTED
    lost = False
    """Another engine has the job, or is about to."""
    disruption: str | None = None
    """Why it was told to stop, if that is to cost the job a delivery."""
    left_open = False
    """The job left a transaction open in which it had written jobs."""
    awaits_call = False
    """A timeout ends the attempt only once its call has ended."""
    exception: BaseException | None = None
    """What the job raised. It holds the job's frames, so it is dropped once it is logged."""
    saved_progress: str | None = None
    _caller: Caller | None = None
    _tell_listeners: Callable[[Outcome], None] | None = None

    def __init__(self, capture: Capture, queue: Queue, asked_at: float, stored: bool) -> None:
        super().__init__(capture)
        self.queue = queue
        self.engine = queue.engine
        self.stored = stored
        """False until a job that is inserted already captured has been committed."""
        self.arrived_at = asked_at
        self.confirmed_at = asked_at
        """When the capture was last known to be fresh."""

    @property
    def due_again_at(self) -> float | None:
        """When the job is to run once this outcome is stored; None if it is gone or has failed."""
        ending, failure = self.outcome
        if ending in ("unstarted", "interrupted", "crashed"):
            return self.capture.run_at
        return failure.retry_at if failure else None

    @property
    def crashes(self) -> int:
        """The job's count, once this outcome is stored."""
        return self.capture.crashes + (self.outcome.ending == "crashed")

    def run(
        self, caller: Caller | None = None, loop: asyncio.AbstractEventLoop | None = None
    ) -> None:
        """Take the job to its outcome. Nothing that it raises escapes.

        Without a `caller`, the call is made in this thread. A coroutine is then run on `loop`, or
        else on a new loop of its own.
        """
        self._caller = caller
        try:
            outcome = contextvars.copy_context().run(self._run_in_thread, loop)
        except self.engine.invoker.fatal:
            raise
        except BaseException as error:
            outcome = self._broken(error)
        self._finish(outcome)

    async def arun(self) -> None:
        """As `run`, for a coroutine function, in a task of its own."""
        try:
            outcome = await self._run_in_task()
        except GeneratorExit:  # its loop is gone
            raise
        except BaseException as error:
            outcome = self._broken(error)
        self._finish(outcome)

    def abandon(self) -> None:
        """End an attempt whose task will take no further step, unless it has ended."""
        self.engine.timeouts.unwatch(self)
        if self.timed_out and not self.awaits_call:
            self._note_returned()
        elif not self.finished_at:
            self.end(UNSTARTED if self.started_at is None else INTERRUPTED)

    def end(self, outcome: Outcome) -> None:
        self.outcome, self.finished_at = outcome, self.engine.store.clock.local.monotonic()
        if self.on_start:  # it never got as far as its function
            self.note_start()
        self.queue.on_ended(self)
        self.engine.recorder.add(self)

    def _run_in_thread(self, loop: asyncio.AbstractEventLoop | None) -> Outcome:
        while 0 < (early := self._early()) < _MAX_EARLY:  # a job is captured a moment early
            self.engine.store.clock.local.sleep(early)
        call = self._clear_to_start(early)
        if isinstance(call, Outcome):
            return call
        failure = self._begin(call, -early) or self._call(call, loop)
        outcome = self._judge(failure)
        if sessions := uncommitted.left_open():  # only now: a listener may have committed
            self.left_open = True
            uncommitted.roll_back(sessions)
        return self._report_left_open(outcome) if self.left_open else outcome

    def _call(self, call: Call, loop: asyncio.AbstractEventLoop | None) -> Failure | None:
        if self._caller:
            return self._caller.call(self, call)
        if loop:
            self.cancel_on_stop = True
        return self.engine.invoker.invoke(call, self, loop)

    async def _run_in_task(self) -> Outcome:
        import asyncio

        while 0 < (early := self._early()) < _MAX_EARLY:
            await asyncio.sleep(early)
        asks_store = (
            self.controls.limit or _may_linger(self) or self.capture.call.arguments == UNREAD
        )
        call = (
            await awaiting.in_thread(lambda: self._clear_to_start(early))
            if asks_store
            else self._clear_to_start(early)
        )
        if isinstance(call, Outcome):
            return call
        if asks_store and (refusal := self._refuse(early)):  # the loop may have been blocked
            return refusal
        self.cancel_on_stop = True
        failure = self._begin(call, -early)
        outcome = self._judge(failure or await self.engine.invoker.ainvoke(call, self))
        if sessions := uncommitted.left_open():
            await uncommitted.aroll_back(sessions)
            return self._report_left_open(outcome)
        return outcome

    def _early(self) -> float:
        return self.capture.run_at - self.engine.store.clock.earliest()

    def _clear_to_start(self, early: float) -> Call | Outcome:
        """The call to make now, or else how the attempt ends without one."""
        if refusal := self._refuse(early):
            return refusal
        call = self.capture.call
        if call.arguments == UNREAD:
            if (whole := self._read_call()) is None:
                return UNSTARTED
            call, self.capture = whole, self.capture._replace(call=whole)
        if self.controls.recurrence:
            return tick(self.engine, self.capture, call, self.controls)
        if _may_linger(self) and (put_off := self._put_off_while_lingering()):
            return put_off
        if self.controls.limit:
            # Import first, or the job would hold its place in the limit meanwhile.
            (self._caller or self.engine.invoker).preload(call)
            return call if self._admit(self.controls.limit) else UNSTARTED
        return call

    def _refuse(self, early: float) -> Outcome | None:
        # Whoever cancelled a captured job was told that it starts. So it does, but only once.
        if self.cancelled and self.capture.attempt > 1:
            return CANCELLED
        if self.corrupt:
            return Outcome.of(Failure(self.corrupt, started=False, unloadable=True))
        if early > 0 or not self.engine.captures.may_start(self):
            return UNSTARTED
        return None

    def _read_call(self) -> Call | None:
        try:
            call = self.engine.table.read_call(self.capture)
        except SchedulerError as error:
            LOG.warning("Job %s cannot be read for now: %s", self.capture.id, error)
            return None
        return call if self.engine.captures.may_start(self) else None

    def _put_off_while_lingering(self) -> Outcome | None:
        try:
            if not self.engine.recorder.lingering.holds_back(self.capture.id):
                return None if self.engine.captures.may_start(self) else UNSTARTED
        except SchedulerError as error:
            LOG.warning("Job %s cannot be read for now: %s", self.capture.id, error)
            return UNSTARTED
        retry_at = self.engine.store.clock.latest() + _LINGERING_RECHECK
        return Outcome.of(_timed_out(self)._replace(started=False, retry_at=retry_at))

    def _admit(self, limit: Quota) -> bool:
        try:
            self.on_start = self.engine.limits.admit(self.capture, limit)
        except SchedulerError as error:
            LOG.warning("The limit of job %s cannot be read for now: %s", self.capture.id, error)
            return False
        return self.on_start is not None and self.engine.captures.may_start(self)

    def _begin(self, call: Call, lateness: float) -> Failure | None:
        """Return why the call is not to be made after all, if so."""
        self.engine.membership.report.lateness.append(lateness)
        uncommitted.watch()
        if self.engine.listeners.listeners:
            self._enter_listeners(call, lateness)
        current.active.set(CurrentJob(self, self.engine))
        self.started_at = self.engine.store.clock.local.monotonic()
        if (crashes := self.capture.crashes) > self.engine.settings.max_deliveries:
            return Failure(
                f"its engine died or stalled {crashes} times while running it "
                f"(max_deliveries is {self.engine.settings.max_deliveries})",
                started=False,
            )
        if timeout := self.controls.timeout:
            self.awaits_call |= self._caller is not None or self.controls.exclusive
            self.engine.timeouts.watch(self, timeout)
        return None

    def _enter_listeners(self, call: Call, lateness: float) -> None:
        capture, queue = self.capture, self.controls.queue
        stored = envelope.headers_in(call.context)
        headers = {name: stored[name] for name in stored if not name.startswith(_OWN_HEADERS)}
        attempt = listeners.Attempt(
            capture.id, call.func_name, queue, capture.attempt, lateness, headers
        )
        leave = self.engine.listeners.enter(attempt)

        def tell(outcome: Outcome) -> None:
            self._tell_listeners = None
            assert self.started_at is not None
            assert outcome.ending not in ("unstarted", "ticked")
            attempt.duration = self.engine.store.clock.local.monotonic() - self.started_at
            attempt.outcome = "interrupted" if outcome.ending == "crashed" else outcome.ending
            failure = None if outcome.ending == "postponed" else outcome.failure
            attempt.error = failure.error if failure else None
            attempt.exception = self.exception
            leave()

        self._tell_listeners = tell

    def on_deadline(self) -> None:
        self.outcome = self._failed(_timed_out(self))
        self.time_out()
        self.engine.recorder.lingering.add(self)
        self.engine.recorder.wake()
        if not self.awaits_call:  # end the attempt without its call, which may never return
            self.queue.set_stuck(self, stuck=True)
            self.end(self.outcome)
        elif self._caller is None:
            LOG.warning(
                "Job %s keeps its key or its limit, and its worker, until it returns",
                self.capture.id,
            )

    def _judge(self, failure: Failure | None) -> Outcome:
        if self.controls.timeout:
            self.engine.timeouts.unwatch(self)
        # If it has committed a complete(), a release will find nothing.
        if self.timed_out or self.told_to_stop:
            outcome = self.stopped()
        else:
            outcome = DONE if failure is None else self._judge_failure(failure)
        if failure is not None:
            # Take it: its traceback leads back to `failure`, and a cycle keeps the frames alive.
            raised = getattr(failure, "__dict__", {}).pop("exception", self.exception)
            is_why = not self.timed_out and outcome.ending in ("failed", "retry", "gave_up")
            self.exception = raised if is_why else None
        if self.result is not None:
            self.engine.keeping.encode_result(self)
        if self._tell_listeners:
            self._tell_listeners(outcome)
        return outcome

    def stopped(self) -> Outcome:
        """The outcome of an attempt that was told to stop, and has."""
        if self.timed_out:
            return self.outcome
        if self.cancelled:
            return CANCELLED
        return self._judge_failure(Crashed(self.disruption)) if self.disruption else INTERRUPTED

    def _judge_failure(self, failure: Failure) -> Outcome:
        capture = self.capture
        if isinstance(failure, Crashed):
            if capture.crashes < self.engine.settings.max_deliveries:
                return Outcome("crashed", Failure(*failure))
            most = self.engine.settings.max_deliveries
            last = f"; that was its last delivery (max_deliveries is {most})"
            return Outcome.of(Failure(failure.error + last))
        if isinstance(failure, GaveUp):
            return Outcome("gave_up", Failure(*failure))
        if isinstance(failure, Postponed):
            retry_at = self.engine.store.clock.latest() + failure.seconds
            postponed = Outcome("postponed", Failure(failure.error, retry_at=retry_at))
            return CANCELLED if self.cancelled else postponed
        if isinstance(failure, Raised):
            if awaiting.cancelled_by_host(failure.exception):
                return self._judge_failure(Crashed("its task was cancelled by the host"))
            self.note_error(failure.exception, self.engine.table)
        repeats = capture.attempt - 1 - capture.failures - capture.crashes - capture.postponed
        if self.conflicted and repeats < self.engine.settings.max_deliveries:
            LOG.info("Job %s lost a conflict as it completed, and runs again", capture.id)
            return INTERRUPTED
        return self._failed(Failure(*failure))

    def _broken(self, error: BaseException) -> Outcome:
        """A step of ours has raised."""
        self.engine.timeouts.unwatch(self)
        if awaiting.is_cancel(error) and self.started_at is None:
            return UNSTARTED
        if not self.timed_out:
            self.exception = error
        return self._failed(Failure(describe(error)))

    def _failed(self, failure: Failure) -> Outcome:
        retry = self.controls.retry
        wait = retry.wait_after(self.capture.failures + 1) if retry and failure.started else None
        if wait is None or self.cancelled:
            return Outcome.of(failure)
        return Outcome.of(failure._replace(retry_at=self.engine.store.clock.latest() + wait))

    def _report_left_open(self, outcome: Outcome) -> Outcome:
        LOG.warning("Job %s (%r) %s", self.capture.id, self.capture.call.func_name, _LEFT_OPEN)
        return self._failed(Failure(f"the job {_LEFT_OPEN}")) if outcome is DONE else outcome

    def _finish(self, outcome: Outcome) -> None:
        if self.timed_out and not self.awaits_call:  # it has ended already
            self._note_returned()
        else:
            self.end(outcome)

    def _note_returned(self) -> None:
        self.engine.recorder.lingering.remove(self)
        self.engine.recorder.wake()
        self.queue.set_stuck(self, stuck=False)


def _may_linger(attempt: Attempt) -> bool:
    """Whether an earlier call of the job may have timed out, and still be running."""
    return bool(attempt.controls.timeout) and attempt.capture.attempt > 1


def _timed_out(attempt: Attempt) -> Failure:
    return Failure(f"timed out after {attempt.controls.timeout:g} s")
