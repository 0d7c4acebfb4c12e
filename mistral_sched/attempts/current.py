"""A running job's view of itself."""

from __future__ import annotations

import contextlib
import functools
import math
from contextvars import ContextVar
from typing import TYPE_CHECKING

from mistral_sched import awaiting
from mistral_sched.attempts.run import Run, RunOwner
from mistral_sched.attempts.runtime import Runtime
from mistral_sched.calls import envelope
from mistral_sched.calls.encoding import encode_value
from mistral_sched.errors import CaptureLost, InvalidJob, SchedulerError, StoreUnavailable
from mistral_sched.stores import last_runs
from mistral_sched.stores.base import JobTable

if TYPE_CHECKING:
    from mistral_sched.aio import AsyncScheduler
    from mistral_sched.scheduler import Scheduler, Session

_MAX_PROGRESS = 4096

active: ContextVar[CurrentJob | None] = ContextVar("mistral_sched.run", default=None)


class CurrentJob:
    """What a running job may know and do. Get it from `current_job()`."""

    def __init__(self, run: Run, runtime: Runtime, table: JobTable) -> None:
        self._run = run
        self._runtime = runtime
        self._table = table

    @property
    def id(self) -> str:
        return self._run.capture.id

    @property
    def attempt(self) -> int:
        """1 the first time the job starts, and one more each time after."""
        return self._run.capture.attempt

    @property
    def scheduler(self) -> Scheduler:
        return self._runtime.scheduler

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
        run = self._run
        if run.should_stop:
            run.told_to_stop = True
        return run.told_to_stop

    def progress(self, value: object) -> None:
        """Report how far the job has come. Only the latest value is sent, with the next renewal.

        Raises:
            InvalidJob: The value is larger than 4 KiB as JSON, or cannot be written as that.
        """
        text, problem = encode_value(value, _MAX_PROGRESS)
        if problem:
            raise InvalidJob(f"the progress {problem}")
        self._require_progress()
        self._run.progress = text or "null"

    def _require_progress(self) -> None:
        self._table._require_history("progress")

    def complete(self, session: Session, result: object = None) -> None:
        """Finish the job in its own transaction, so that its effects happen exactly once.

        If the job leaves a record, that is written in the same transaction, with `result`.

        Raises:
            CaptureLost: The job is no longer this attempt's. Do not commit.
        """
        run = self._run
        awaiting.refuse_async(session, "await current_job().acomplete(session)")
        if run.timed_out:
            raise CaptureLost(f"job {self.id} has timed out; roll the transaction back")
        run.completing = True
        if not self._remove_in(session, result):
            raise CaptureLost(
                f"job {self.id} was taken by another engine, or is complete already; "
                "roll the transaction back"
            )
        run.completed = True

    def _remove_in(self, session: Session, result: object) -> bool:
        run, runtime = self._run, self._runtime
        kept = runtime.keeping.seconds(run.controls)
        if not (kept or envelope.schedule_in(run.capture.call.context)):
            return self._table.complete_in(session, run.capture)
        runtime.store.clock.sync(math.inf)
        record = runtime.keeping.record_of(run, "done", result if kept else None)

        def committed() -> None:
            with contextlib.suppress(SchedulerError):
                last_runs.note(runtime.store, record, None, run.capture.call.context)
            runtime.note_ended()

        if kept:
            removed = self._table._require_history().finish_in(session, run.capture, record)
        else:
            removed = self._table.complete_in(session, run.capture)
        if removed:
            runtime.store.after_commit(session, committed)
        return removed

    async def acomplete(self, session: Session, result: object = None) -> None:
        """As `complete`, for an AsyncSession or AsyncConnection."""
        complete = functools.partial(self.complete, result=result)
        await awaiting.in_session(session, complete, "current_job().complete(session)")

    def _note_error(self, error: BaseException) -> None:
        """A renewal may abort the transaction that completes a job. That is not the job's fault."""
        run = self._run
        run.conflicted = run.completing and all(
            self._table._is_conflict(leaf)
            or (isinstance(leaf, StoreUnavailable) and not run.completed)
            for leaf in awaiting.leaves(error)
        )


def current_job() -> CurrentJob:
    """The job that is running in this thread or task."""
    if (job := active.get()) is None:
        raise SchedulerError("current_job() works only inside a job, in the job's own thread")
    return job


def owner() -> RunOwner | None:
    """What is running the job in this thread or task, if there is one."""
    job = active.get()
    return job._run.owner if job else None
