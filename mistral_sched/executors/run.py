"""One attempt at one job, and the job's own view of it."""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

from mistral_sched.controls import PLAIN, Controls
from mistral_sched.errors import CaptureLost, InvalidJob, SchedulerError
from mistral_sched.listeners import Ending
from mistral_sched.records import Capture, Failure
from mistral_sched.stores.base import Session

if TYPE_CHECKING:
    from mistral_sched.schedulers.base import Scheduler


class Outcome(enum.Enum):
    DONE = enum.auto()
    TICKED = enum.auto()
    """A schedule has moved itself on, and there is nothing left to write."""
    UNSTARTED = enum.auto()
    INTERRUPTED = enum.auto()
    """It was told to stop, and so may have left its work unfinished."""


class Run:
    """A capture in this process's hands, from its arrival until its outcome is stored."""

    __slots__ = (
        "arrived_at",
        "cancelled",
        "capture",
        "completed",
        "completing",
        "confirmed_at",
        "controls",
        "finished_at",
        "lost",
        "outcome",
        "should_stop",
        "stored",
        "timed_out",
        "told_to_stop",
    )

    def __init__(self, capture: Capture, confirmed_at: float, stored: bool) -> None:
        self.capture = capture
        self.stored = stored
        """False until a job that is inserted already captured has been committed."""
        self.arrived_at = confirmed_at
        self.confirmed_at = confirmed_at
        """A monotonic time at which the capture was fresh."""
        self.should_stop = False
        self.told_to_stop = False
        self.completing = False
        """Whether the job has called `complete`, whatever came of it."""
        self.completed = False
        self.lost = False
        self.cancelled = capture.cancelled
        self.timed_out = False
        self.controls = PLAIN
        self.outcome: Outcome | Failure = Outcome.UNSTARTED
        self.finished_at = 0.0
        if capture.controls is not None:
            try:
                self.controls = Controls.from_json(capture.controls)
            except InvalidJob as error:
                self.outcome = Failure(str(error), started=False, unloadable=True)

    @property
    def due_again_at(self) -> float | None:
        """When the job is to run once this outcome is stored; None if it is gone or has failed."""
        outcome = self.outcome
        if isinstance(outcome, Failure):
            return outcome.retry_at
        return None if outcome in (Outcome.DONE, Outcome.TICKED) else self.capture.run_at

    def ending(self, outcome: Outcome | Failure) -> Ending:
        if isinstance(outcome, Failure):
            return "failed" if outcome.retry_at is None else "retry"
        if self.told_to_stop:
            return "cancelled" if self.cancelled else "interrupted"
        return "done"


class CurrentJob:
    """What a running job may know and do. Get it from `current_job()`."""

    def __init__(
        self, run: Run, scheduler: Scheduler, complete: Callable[[Session, Capture], bool]
    ) -> None:
        self._run = run
        self._scheduler = scheduler
        self._complete = complete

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
        if self._run.timed_out:
            raise CaptureLost(f"job {self.id} has timed out; roll the transaction back")
        self._run.completing = True
        if not self._complete(session, self._run.capture):
            raise CaptureLost(
                f"job {self.id} was taken by another engine, or is complete already; "
                "roll the transaction back"
            )
        self._run.completed = True


Host = tuple["Scheduler", Callable[[Session, Capture], bool]]
active_run: ContextVar[tuple[Run, Host] | None] = ContextVar("mistral_sched.run", default=None)


def current_job() -> CurrentJob:
    """The job that is running in this thread or task."""
    active = active_run.get()
    if active is None:
        raise SchedulerError("current_job() works only inside a job, in the job's own thread")
    run, (scheduler, complete) = active
    return CurrentJob(run, scheduler, complete)
