"""One attempt at one job, from its capture to its outcome. Every executor takes these steps."""

from __future__ import annotations

import contextvars
import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from mistral_sched import awaiting, listeners
from mistral_sched.calls import envelope
from mistral_sched.calls.invocation import Crashed, GaveUp, Postponed, Raised, Waiting, describe
from mistral_sched.engine import current
from mistral_sched.engine.current import CallState, CurrentJob
from mistral_sched.errors import JobCrashed, JobUnloadable, SchedulerError
from mistral_sched.records import UNREAD, Edit, Failure
from mistral_sched.rules import outcomes, schedules, states
from mistral_sched.rules.outcomes import (
    CANCELLED,
    DONE,
    EXPIRED,
    INTERRUPTED,
    TICKED,
    UNSTARTED,
    WAITING,
    Outcome,
)
from mistral_sched.rules.workflows import Wait
from mistral_sched.stores import schedules as stored_schedules
from mistral_sched.stores import uncommitted

if TYPE_CHECKING:
    import asyncio

    from mistral_sched.engine.engine import Engine
    from mistral_sched.engine.queue import Queue

LOG = logging.getLogger(__name__)

_MAX_EARLY = 1.0
_LINGERING_RECHECK = 1.0
_OWN_HEADERS = "mistral_sched."
_LEFT_OPEN = (
    "wrote in a transaction that it left open, which is now rolled back; "
    "commit the session before the job returns"
)


class Caller(Protocol):
    """Makes calls in another process, which is killed if a call is told to stop and does not."""

    def call(self, attempt: Attempt) -> Failure | None:
        """Make the call, and wait for it. Pass on `attempt.should_stop`."""


class Attempt(CallState, kw_only=True):
    """A capture that this process holds, until its outcome is stored. Times are monotonic."""

    queue: Queue
    engine: Engine
    arrived_at: float
    confirmed_at: float
    """When the capture was last known to be fresh."""
    stored: bool
    """False until a job that is inserted already captured has been committed."""
    lost: bool = False
    """Another engine has the job, or is about to."""
    disruption: str | None = None
    """Why it was told to stop, if that is to cost the job a delivery."""
    awaits_call: bool = False
    """A timeout ends the attempt only once its call has ended."""
    saved_progress: str | None = None
    lateness: float = 0

    outcome: Outcome = UNSTARTED
    wait: Wait | None = None
    edit: Edit | None = None
    """What the outcome does to the job. The recorder sets it, except for `TICKED`."""
    exception: BaseException | None = None
    """What the job raised. It holds the job's frames, so it is dropped once it is reported."""
    exception_is_copy: bool = False
    left_open: bool = False
    """The job left a transaction open in which it had written jobs."""
    _tell_listeners: Callable[[Outcome], None] | None = None

    def view(self) -> CurrentJob:
        """Made only for a job that asks."""
        view = self.current_job = self.current_job or CurrentJob(self, self.engine)
        return view

    @property
    def blocks_others(self) -> bool:
        """Whether other jobs may be waiting for this one to end."""
        limit = self.options.limit
        return self.job.serial or (limit is not None and limit.concurrent is not None)

    def cause(self) -> BaseException:
        """Why it failed: what the job raised, or else an exception that stands for the reason."""
        if self.exception is not None:
            return self.exception
        failure = self.outcome.failure
        assert failure is not None
        kind = JobUnloadable if failure.unloadable else failure.kind
        return kind(f"{self.job.function}: {failure.error}")

    # Running.

    def run(
        self, caller: Caller | None = None, loop: asyncio.AbstractEventLoop | None = None
    ) -> None:
        """Take the job to its outcome. Nothing that it raises escapes.

        Without a `caller`, the call is made in this thread. A coroutine is then run on `loop`, or
        else on a new loop of its own.
        """
        try:
            outcome = contextvars.copy_context().run(self._run_in_thread, caller, loop)
        except self.engine.invoker.fatal:
            raise
        except BaseException as error:
            outcome = self._broken(error)
        self._finish(outcome)

    def _run_in_thread(
        self, caller: Caller | None, loop: asyncio.AbstractEventLoop | None
    ) -> Outcome:
        engine, clock = self.engine, self.engine.clock
        while 0 < (early := self.job.run_at - clock.earliest()) < _MAX_EARLY:  # captured ahead
            clock.local.sleep(early)
        if refusal := self._refuse(early):
            return refusal
        if self._must_read() and (outcome := self._read() or self._refuse(early)):
            return outcome
        if caller:
            self.awaits_call = True
            failure = self._begin(-early) or caller.call(self)
        else:
            self.cancel_on_stop = loop is not None
            failure = self._begin(-early) or engine.invoker.invoke(self, loop)
        outcome = self._judge(failure)
        if self.sessions and (sessions := uncommitted.left_open(self)):  # a listener may commit
            self.left_open = True
            uncommitted.roll_back(sessions)
        return self._report_left_open(outcome) if self.left_open else outcome

    async def arun(self) -> None:
        """As `run`, for a coroutine function, in a task of its own."""
        try:
            outcome = await self._run_in_task()
        except GeneratorExit:  # its loop is gone
            raise
        except BaseException as error:
            outcome = self._broken(error)
        self._finish(outcome)

    async def _run_in_task(self) -> Outcome:
        while 0 < (early := self.job.run_at - self.engine.clock.earliest()) < _MAX_EARLY:
            import asyncio

            await asyncio.sleep(early)
        if refusal := self._refuse(early):
            return refusal
        if self._must_read() and (
            outcome := await awaiting.in_thread(self._read) or self._refuse(early)
        ):
            return outcome
        self.cancel_on_stop = True
        failure = self._begin(-early) or await self.engine.invoker.ainvoke(self)
        outcome = self._judge(failure)
        if self.sessions and (sessions := uncommitted.left_open(self)):
            await uncommitted.aroll_back(sessions)
            return self._report_left_open(outcome)
        return outcome

    # Before the call.

    def _refuse(self, early: float) -> Outcome | None:
        """How the attempt ends, if the job must not start now."""
        job = self.job
        # Whoever cancelled a captured job was told that it starts. So it does, but only once.
        if job.cancelled and job.attempt > 1:
            return CANCELLED
        if job.expires_at is not None and job.has_expired(self.engine.clock.latest()):
            return EXPIRED
        if self.corrupt:
            return Outcome.of(Failure(self.corrupt, started=False, unloadable=True))
        if early > 0 or not (states.has_slot(job) and self.engine.captures.may_start(self)):
            return UNSTARTED
        return None

    def _must_read(self) -> bool:
        job = self.job
        may_linger = job.attempt > 1 and self.options.timeout is not None
        return job.tick or may_linger or job.arguments == UNREAD

    def _read(self) -> Outcome | None:
        """Read what the capture did not bring. Return an outcome if there is to be no call."""
        job = self.job
        try:
            if job.tick:
                return self._tick()
            if self.engine.timeouts.lingers(job):
                retry_at = self.engine.clock.latest() + _LINGERING_RECHECK
                failure = self._timeout()._replace(started=False, retry_at=retry_at)
                return Outcome("put_off", failure)
            return None if job.arguments != UNREAD or self._read_call() else UNSTARTED
        except SchedulerError as error:
            self.engine.throttle.warn(LOG, "Job %s cannot be read for now: %s", job.id, error)
            return UNSTARTED

    def _read_call(self) -> bool:
        """Read a large call, which the capture left in the store. Return whether it was there."""
        for whole in self.engine.store.get([self.job.id], whole=True):
            self.job.update(whole.call._asdict())
            return True
        return False

    def _tick(self) -> Outcome:
        schedule = stored_schedules.read(self.engine.store, self.job.schedule or "")
        try:
            self.edit = schedules.tick(self.job, schedule, self.engine.clock.earliest())
        except (ValueError, TypeError, ArithmeticError) as error:
            return Outcome.of(Failure(str(error), started=False, unloadable=True))
        return TICKED

    def _begin(self, due_for: float) -> Failure | None:
        """Return why the call is not to be made after all, if so."""
        job, engine = self.job, self.engine
        if (resumed_at := engine.membership.resumed_at.get(job.queue, 0)) or job.released_at:
            due_for -= max(job.run_at, job.released_at or 0, resumed_at) - job.run_at
        self.lateness = due_for if due_for > 0 else 0
        if job.limit_name is not None:
            self.on_start = functools.partial(engine.releaser.note_start, job)
        engine.membership.report.lateness.append(self.lateness)
        current.active.set(self)
        if engine.listeners.listeners:
            self._enter_listeners()
        self.started_at = engine.clock.local.monotonic()
        if job.crashes > engine.settings.max_deliveries:
            return Failure(
                f"its engine died or stalled {job.crashes} times while running it "
                f"(max_deliveries is {engine.settings.max_deliveries})",
                started=False,
                kind=JobCrashed,
            )
        if timeout := self.options.timeout:
            self.awaits_call |= self.blocks_others
            engine.timeouts.watch(self, timeout)
        return None

    def _enter_listeners(self) -> None:
        job, stored = self.job, envelope.headers_in(self.job.context)
        headers = {name: stored[name] for name in stored if not name.startswith(_OWN_HEADERS)}
        shown = listeners.Attempt(
            job.id, job.func_name, job.queue, job.attempt, self.lateness, headers
        )
        leave = self.engine.listeners.enter(shown)

        def tell(outcome: Outcome) -> None:
            self._tell_listeners = None
            assert self.started_at is not None
            assert outcome.ending not in ("unstarted", "put_off", "ticked", "expired")
            shown.duration = self.engine.clock.local.monotonic() - self.started_at
            shown.outcome = "interrupted" if outcome.ending == "crashed" else outcome.ending
            failure = None if outcome.ending == "postponed" else outcome.failure
            shown.error = failure.error if failure else None
            shown.exception = self.exception
            leave()

        self._tell_listeners = tell

    # After the call.

    def _judge(self, failure: Failure | None) -> Outcome:
        if self.options.timeout:
            self.engine.timeouts.unwatch(self)
        if self.journal:
            failure = self.journal.judge(failure)
        # If it has committed a complete(), the edit for any outcome will find nothing.
        if self.timed_out or self.told_to_stop:
            outcome = self.stopped()
        else:
            outcome = DONE if failure is None else self._judge_failure(failure)
        if failure is not None:
            # Take it: its traceback leads back to `failure`, and a cycle keeps the frames alive.
            raised = getattr(failure, "__dict__", {}).pop("exception", self.exception)
            is_why = not self.timed_out and outcome.ending in ("failed", "retry", "gave_up")
            self.exception = raised if is_why else None
        if self.result is not None:  # encode it now, before the job's objects can change
            self.result = self.encode(self.result, self.engine.settings)
        if self._tell_listeners:
            self._tell_listeners(outcome)
        return outcome

    def stopped(self) -> Outcome:
        """The outcome of an attempt that was told to stop, and has."""
        if self.timed_out:
            return self.outcome
        if self.job.cancelled:
            return CANCELLED
        return self._judge_failure(Crashed(self.disruption)) if self.disruption else INTERRUPTED

    def _judge_failure(self, failure: Failure) -> Outcome:
        job, max_deliveries = self.job, self.engine.settings.max_deliveries
        if isinstance(failure, Crashed):
            return outcomes.crashed(job, failure.error, max_deliveries)
        if isinstance(failure, Waiting):
            self.wait = failure.wait
            return CANCELLED if job.cancelled else WAITING if self.wait else INTERRUPTED
        if isinstance(failure, GaveUp):
            return Outcome("gave_up", Failure(*failure))
        if isinstance(failure, Postponed):
            retry_at = self.engine.clock.latest() + failure.seconds
            postponed = Outcome("postponed", Failure(failure.error, retry_at=retry_at))
            return CANCELLED if job.cancelled else postponed
        if isinstance(failure, Raised):
            if awaiting.cancelled_by_host(failure.exception):
                return outcomes.crashed(job, "its task was cancelled by the host", max_deliveries)
            self.note_error(failure.exception, self.engine.store)
        repeats = job.attempt - 1 - job.failures - job.crashes - job.postponed
        if self.conflicted and repeats < max_deliveries:
            LOG.info("Job %s lost a conflict as it completed, and runs again", job.id)
            return INTERRUPTED
        return self._failed(Failure(*failure))

    def _failed(self, failure: Failure) -> Outcome:
        return outcomes.failed(self.job, failure, self.engine.clock.latest())

    def _broken(self, error: BaseException) -> Outcome:
        """A step of ours has raised."""
        self.engine.timeouts.unwatch(self)
        if awaiting.is_cancel(error) and self.started_at is None:
            return UNSTARTED
        if not self.timed_out:
            self.exception = error
        return self._failed(Failure(describe(error)))

    def _report_left_open(self, outcome: Outcome) -> Outcome:
        self.engine.throttle.warn(
            LOG, f"Job %s ('%s') {_LEFT_OPEN}", self.job.id, self.job.func_name
        )
        return self._failed(Failure(f"the job {_LEFT_OPEN}")) if outcome is DONE else outcome

    # Ending.

    def _finish(self, outcome: Outcome) -> None:
        self.current_job = self.journal = None  # they refer back to this attempt
        if self.timed_out and not self.awaits_call:  # it has ended already
            self.engine.timeouts.set_lingering(self, lingering=False)
        else:
            self.end(outcome)

    def end(self, outcome: Outcome) -> None:
        self.outcome, self.finished_at = outcome, self.engine.clock.local.monotonic()
        if self.on_start:  # it never got as far as its function
            self.note_start()
        self.queue.on_ended(self)
        self.engine.recorder.add(self)

    def abandon(self) -> None:
        """End an attempt whose task will take no further step, unless it has ended."""
        self.engine.timeouts.unwatch(self)
        if (self.timed_out and not self.awaits_call) or not self.finished_at:
            self._finish(UNSTARTED if self.started_at is None else INTERRUPTED)

    def on_deadline(self) -> None:
        self.outcome = self._failed(self._timeout())
        self.time_out()
        if not self.awaits_call:  # end the attempt without its call, which may never return
            self.engine.timeouts.set_lingering(self, lingering=True)
            self.end(self.outcome)
            return
        self.engine.recorder.show_timeout(self)
        if not self.queue.pool.kills:
            self.engine.throttle.warn(
                LOG,
                "Job %s keeps its key or its limit, and its worker, until it returns",
                self.job.id,
            )

    def _timeout(self) -> Failure:
        return Failure(f"timed out after {self.options.timeout:g} s", kind=TimeoutError)
