"""A running job's view of itself."""

from __future__ import annotations

from contextvars import ContextVar

from mistral_sched.attempts.run import Run
from mistral_sched.errors import CaptureLost, SchedulerError
from mistral_sched.scheduler import Scheduler, Session
from mistral_sched.stores.base import JobTable

active: ContextVar[tuple[Run, Scheduler, JobTable] | None] = ContextVar(
    "mistral_sched.run", default=None
)


class CurrentJob:
    """What a running job may know and do. Get it from `current_job()`."""

    def __init__(self, run: Run, scheduler: Scheduler, table: JobTable) -> None:
        self._run = run
        self._scheduler = scheduler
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
        return self._scheduler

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

    def complete(self, session: Session) -> None:
        """Finish the job in its own transaction, so that its effects happen exactly once.

        Raises:
            CaptureLost: The job is no longer this attempt's. Do not commit.
        """
        run = self._run
        if run.timed_out:
            raise CaptureLost(f"job {self.id} has timed out; roll the transaction back")
        run.completing = True
        if not self._table.complete_in(session, run.capture):
            raise CaptureLost(
                f"job {self.id} was taken by another engine, or is complete already; "
                "roll the transaction back"
            )
        run.completed = True


def current_job() -> CurrentJob:
    """The job that is running in this thread or task."""
    if (job := active.get()) is None:
        raise SchedulerError("current_job() works only inside a job, in the job's own thread")
    return CurrentJob(*job)
