"""A running job's view of itself."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from mistral_sched import awaiting
from mistral_sched.calls.encoding import Encoded, encode_value
from mistral_sched.config.settings import Settings
from mistral_sched.controls import PLAIN, Options, from_json
from mistral_sched.engine.workflow import Workflow
from mistral_sched.errors import CaptureLost, InvalidJob, SchedulerError, StoreUnavailable
from mistral_sched.records import Edit, Finished, Job
from mistral_sched.rules import outcomes, workflows
from mistral_sched.stores import editing, schedules, uncommitted
from mistral_sched.stores.base import Store, Transaction
from mistral_sched.typed.hints import ALWAYS_JSON

if TYPE_CHECKING:
    from mistral_sched.aio import AsyncScheduler
    from mistral_sched.calls.coroutines import Canceller
    from mistral_sched.engine.engine import Engine
    from mistral_sched.engine.journal import Journal

_MAX_PROGRESS = 4096

active: ContextVar[CallState | None] = uncommitted.running


class Now(NamedTuple):
    """One moment on both clocks."""

    in_store: float
    monotonic: float


class CallState(Struct, eq=False):
    """What a job's call and its engine tell each other. A child process has a copy of its own."""

    job: Job
    options: Options = PLAIN
    corrupt: str | None = None
    """Why its options cannot be read."""
    started_at: float | None = None
    finished_at: float = 0
    on_start: Callable[[], None] | None = None
    """Tells the job's limit that its function starts."""

    should_stop: bool = False
    told_to_stop: bool = False
    """The job has seen `should_stop`, or its task was cancelled."""
    leaving: bool = False
    """Its engine is stopping. A plain job may finish, but one with steps gives way at the next."""
    timed_out: bool = False
    cancel_on_stop: bool = False
    """Any reason to stop cancels its task, and not only a timeout."""
    _task: Canceller | None = None

    result: object = None
    """What the job returned. Once the attempt has ended, it is encoded or dropped."""
    function: Callable[..., object] | None = None
    """Its steps' results, and a typed call's own, are encoded by the classes that this names."""
    completing: bool = False
    """The job has called `complete`, whatever came of that."""
    completed: bool = False
    conflicted: bool = False
    """The job raised because its transaction lost to a write of the scheduler's."""
    sessions: dict[Any, Any] | None = None
    """See `stores.uncommitted`."""
    progress: str | None = None
    refusal: str | None = None
    """Why it can store neither progress nor steps, with a place for the feature's name."""
    journal: Journal | None = None
    on_step: Callable[[], None] | None = None
    """Tells a child's engine of `note_step`."""
    current_job: CurrentJob | None = None

    def __post_init__(self) -> None:
        self.should_stop = self.job.cancelled
        try:
            self.options = from_json(self.job.options)
        except InvalidJob as error:
            self.corrupt = str(error)

    def view(self) -> CurrentJob:
        """What `current_job()` returns."""
        assert self.current_job is not None
        return self.current_job

    def summary(self, outcome: str, result: object, settings: Settings, now: Now) -> Finished:
        """How the call ended, or is ending now, in the store's time."""
        offset = now.in_store - now.monotonic
        started_at = None if self.started_at is None else self.started_at + offset
        finished_at = (self.finished_at or now.monotonic) + offset
        function = self.function if self.options.typed else None
        encoded = encode_value(result, settings.max_job_size, function)
        return outcomes.summary(self.job, outcome, finished_at, settings, started_at, encoded)

    def encode(self, result: object, settings: Settings) -> Encoded:
        """For the job's record, or its parent. If neither wants the result, it is dropped."""
        function = self.function if self.options.typed else None
        if not outcomes.keep_for(self.options, settings):
            result = None if self.job.parent is None else result
            function = None if type(result) in ALWAYS_JSON else function  # a parent needs no notes
        return encode_value(result, settings.max_job_size, function)

    def note_error(self, error: BaseException, store: Store) -> None:
        """A renewal may abort the transaction that completes a job. That is not the job's fault."""
        self.conflicted = self.completing and all(
            store.is_conflict(leaf) or (isinstance(leaf, StoreUnavailable) and not self.completed)
            for leaf in awaiting.leaves(error)
        )

    def note_start(self) -> None:
        on_start, self.on_start = self.on_start, None
        if on_start:
            on_start()

    def note_step(self) -> None:
        """The attempt's first step is in the store."""
        self.job.update(workflows.progressed(self.job))
        if self.on_step:
            self.on_step()

    async def finish_steps(self) -> None:
        if self.journal:
            await self.journal.finish_steps()

    def cancel(self) -> None:
        self.job.cancelled = True
        self.stop()

    def time_out(self) -> None:
        self.timed_out = self.should_stop = True
        self._cancel()

    def stop(self) -> None:
        """Tell the job to stop."""
        told, self.should_stop = self.should_stop, True
        if self.cancel_on_stop and not told:
            self._cancel()

    def set_task(self, task: Canceller | None) -> None:
        """The job is a coroutine, which a timeout cancels."""
        self._task = task
        if self.timed_out or (self.cancel_on_stop and self.should_stop):
            self._cancel()

    def _cancel(self) -> None:
        if task := self._task:
            with contextlib.suppress(RuntimeError):  # its loop has just closed
                task.cancel(self._note_told)

    def _note_told(self) -> None:
        self.told_to_stop = True


class CurrentJob(Workflow):
    """What a running job may know and do. Get it from `current_job()`."""

    def __init__(self, state: CallState, engine: Engine) -> None:
        self._state = state
        self._engine = engine

    @property
    def id(self) -> str:
        return self._state.job.id

    @property
    def attempt(self) -> int:
        """1 the first time the job starts, and one more each time after."""
        return self._state.job.attempt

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
        if should_stop := state.should_stop:
            state.told_to_stop = True
        return should_stop

    def progress(self, value: object) -> None:
        """Report how far the job has come. Only the latest value is sent, with the next renewal.

        Raises:
            InvalidJob: The value is larger than 4 KiB as JSON, or cannot be written as that.
        """
        if self._state.refusal:
            raise InvalidJob(self._state.refusal.format("progress"))
        text, problem = encode_value(value, _MAX_PROGRESS)
        if problem:
            raise InvalidJob(f"the progress {problem}")
        self._state.progress = text or "null"

    def complete(self, session: Transaction, result: object = None) -> None:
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

    def _remove_in(self, session: Transaction, result: object) -> bool:
        state, job, engine = self._state, self._state.job, self._engine
        store, kept = engine.store, outcomes.keep_for(state.options, engine.settings)
        if not kept and job.schedule is None and job.parent is None:
            return editing.write_captured(store, job, lambda: Edit(job, None), session)
        store.clock.sync(math.inf)
        now = Now(store.clock.earliest(), store.clock.local.monotonic())
        encoded = state.encode(result, engine.settings)
        record = state.summary("done", encoded if kept else None, engine.settings, now)
        edit = workflows.removed(job, "done", record if kept else None, now.in_store, encoded)

        def committed() -> None:
            with contextlib.suppress(SchedulerError):
                schedules.note_last_run(store, job, record, None)
            engine.scheduler.results.note_ended()

        if removed := editing.write_captured(store, job, lambda: edit, session):
            store.after_commit(session, committed)
        return removed

    async def acomplete(self, session: Transaction, result: object = None) -> None:
        """As `complete`, for an AsyncSession or AsyncConnection."""
        complete = functools.partial(self.complete, result=result)
        await awaiting.in_session(session, complete, "current_job().complete(session)")


def current_job() -> CurrentJob:
    """The job that is running in this thread or task."""
    if (state := active.get()) is None:
        raise SchedulerError("current_job() works only inside a job, in the job's own thread")
    return state.view()


def running_engine() -> Engine | None:
    """The engine whose job is running in this thread or task, if there is one."""
    state = active.get()
    return state.view()._engine if state else None
