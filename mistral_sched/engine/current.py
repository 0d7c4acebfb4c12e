"""A running job's view of itself."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

from mistral_sched import awaiting
from mistral_sched.calls import envelope
from mistral_sched.calls.encoding import encode_value
from mistral_sched.calls.invocation import Cancel
from mistral_sched.controls import PLAIN, Controls
from mistral_sched.errors import CaptureLost, InvalidJob, SchedulerError, StoreUnavailable
from mistral_sched.records import Capture
from mistral_sched.stores import last_runs
from mistral_sched.stores.base import JobTable

if TYPE_CHECKING:
    from mistral_sched.aio import AsyncScheduler
    from mistral_sched.engine.engine import Engine
    from mistral_sched.scheduler import Scheduler, Session

_MAX_PROGRESS = 4096

active: ContextVar[CurrentJob | None] = ContextVar("mistral_sched.run", default=None)


class CallState:
    """What a job's call and its engine tell each other. A child process has a copy of its own.

    The class attributes are the state that every call begins in.
    """

    controls = PLAIN
    started_at: float | None = None
    corrupt: str | None = None
    """Why its controls cannot be read."""

    finished_at = 0.0

    should_stop = False
    told_to_stop = False
    """The job has seen `should_stop`, or its task was cancelled."""
    cancelled = False
    timed_out = False
    cancel_on_stop = False
    """Any reason to stop cancels its task, and not only a timeout."""

    completing = False
    """The job has called `complete`, whatever came of that."""
    completed = False
    conflicted = False
    """The job raised because its transaction lost to a write of the scheduler's."""

    result: object = None
    """What the job returned. Once the attempt has ended, it is encoded or dropped."""
    typed_function: Callable[..., object] | None = None
    """Of a typed call. Its result is encoded by the classes that this names."""
    progress: str | None = None

    on_start: Callable[[], None] | None = None
    """Tells the job's limit that its function starts."""
    _cancel_task: Cancel | None = None

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        if capture.cancelled:
            self.cancel()
        if capture.controls is not None:
            try:
                self.controls = Controls.from_json(capture.controls)
            except InvalidJob as error:
                self.corrupt = str(error)

    def note_error(self, error: BaseException, table: JobTable) -> None:
        """A renewal may abort the transaction that completes a job. That is not the job's fault."""
        self.conflicted = self.completing and all(
            table._is_conflict(leaf) or (isinstance(leaf, StoreUnavailable) and not self.completed)
            for leaf in awaiting.leaves(error)
        )

    def note_start(self) -> None:
        on_start, self.on_start = self.on_start, None
        if on_start:
            on_start()

    def cancel(self) -> None:
        self.cancelled = True
        self.stop()

    def time_out(self) -> None:
        self.timed_out = self.should_stop = True
        self._cancel()

    def stop(self) -> None:
        """Tell the job to stop."""
        told, self.should_stop = self.should_stop, True
        if self.cancel_on_stop and not told:
            self._cancel()

    def set_task(self, cancel: Cancel) -> None:
        """The job is a coroutine, which a timeout cancels."""
        self._cancel_task = cancel
        if self.timed_out or (self.cancel_on_stop and self.should_stop):
            self._cancel()

    def _cancel(self) -> None:
        if self._cancel_task:
            with contextlib.suppress(RuntimeError):  # its loop has just closed
                self._cancel_task(self._note_told)

    def _note_told(self) -> None:
        self.told_to_stop = True


class CurrentJob:
    """What a running job may know and do. Get it from `current_job()`."""

    def __init__(self, state: CallState, engine: Engine) -> None:
        self._state = state
        self._engine = engine

    @property
    def id(self) -> str:
        return self._state.capture.id

    @property
    def attempt(self) -> int:
        """1 the first time the job starts, and one more each time after."""
        return self._state.capture.attempt

    @property
    def scheduler(self) -> Scheduler:
        return self._engine.scheduler

    @property
    def async_scheduler(self) -> AsyncScheduler:
        """The same scheduler, for a coroutine."""
        from mistral_sched.aio import AsyncScheduler  # asyncio is slow to import

        return AsyncScheduler(self.scheduler)

    @property
    def should_stop(self) -> bool:
        """True once the job is cancelled, timed out or another engine's, or on a hard stop.

        In the last two cases a job that has seen True is taken to be unfinished. Unless it calls
        `complete`, it will run again.
        """
        state = self._state
        if state.should_stop:
            state.told_to_stop = True
        return state.told_to_stop

    def progress(self, value: object) -> None:
        """Report how far the job has come. Only the latest value is sent, with the next renewal.

        Raises:
            InvalidJob: The value is larger than 4 KiB as JSON, or cannot be written as that.
        """
        text, problem = encode_value(value, _MAX_PROGRESS)
        if problem:
            raise InvalidJob(f"the progress {problem}")
        self._require_progress()
        self._state.progress = text or "null"

    def _require_progress(self) -> None:
        self._engine.table._require_history("progress")

    def complete(self, session: Session, result: object = None) -> None:
        """Finish the job in its own transaction, so that its effects happen exactly once.

        If the job leaves a record, that is written in the same transaction, with `result`.

        Raises:
            CaptureLost: The job is no longer this attempt's. Do not commit.
        """
        state = self._state
        awaiting.refuse_async(session, "await current_job().acomplete(session)")
        if state.timed_out:
            raise CaptureLost(f"job {self.id} has timed out; roll the transaction back")
        state.completing = True
        if not self._remove_in(session, result):
            raise CaptureLost(
                f"job {self.id} was taken by another engine, or is complete already; "
                "roll the transaction back"
            )
        state.completed = True

    def _remove_in(self, session: Session, result: object) -> bool:
        state, engine = self._state, self._engine
        kept = engine.keeping.seconds(state.controls)
        if not (kept or envelope.schedule_in(state.capture.call.context)):
            return self._engine.table.complete_in(session, state.capture)
        engine.store.clock.sync(math.inf)
        record = engine.keeping.record_of(state, "done", result if kept else None)

        def committed() -> None:
            with contextlib.suppress(SchedulerError):
                last_runs.note(engine.store, record, None, state.capture.call.context)
            engine.scheduler.results.note_ended()

        if kept:
            removed = self._engine.table._require_history().finish_in(
                session, state.capture, record
            )
        else:
            removed = self._engine.table.complete_in(session, state.capture)
        if removed:
            engine.store.after_commit(session, committed)
        return removed

    async def acomplete(self, session: Session, result: object = None) -> None:
        """As `complete`, for an AsyncSession or AsyncConnection."""
        complete = functools.partial(self.complete, result=result)
        await awaiting.in_session(session, complete, "current_job().complete(session)")


def current_job() -> CurrentJob:
    """The job that is running in this thread or task."""
    if (job := active.get()) is None:
        raise SchedulerError("current_job() works only inside a job, in the job's own thread")
    return job


def running_engine() -> Engine | None:
    """The engine whose job is running in this thread or task, if there is one."""
    job = active.get()
    return job._engine if job else None
