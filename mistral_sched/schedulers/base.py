"""The interface of both schedulers, and all that they do alike."""

from __future__ import annotations

import abc
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timezone
from typing import Any, TypeVar, get_args

from mistral_sched.encoding import Encoder, check_key, due_time, storable
from mistral_sched.errors import InvalidJob, JobFailed
from mistral_sched.executors.runner import Runner
from mistral_sched.forking import ForkAware
from mistral_sched.invocation import Invoker
from mistral_sched.job import JobContext, SchedulerJob, State, StoredJob
from mistral_sched.loading import Loader
from mistral_sched.records import NewJob, new_ids
from mistral_sched.schedulers.engine import Engine
from mistral_sched.schedulers.group_commit import GroupCommit
from mistral_sched.settings import Settings
from mistral_sched.stores.base import Filters, JobTable, Session, Store
from mistral_sched.stores.lines import Hint

_Self = TypeVar("_Self", bound="Scheduler")

_CLOCK_SYNC_AGE = 5.0
_FIRST_PAUSE, _MAX_PAUSE = 0.01, 0.5


class Scheduler(ForkAware, abc.ABC):
    """Schedules jobs and, once started, runs them. Get one from `create_scheduler`.

    Every method may be called from any thread. In a forked child, the object is a client again
    until the child starts it.
    """

    def __init__(
        self,
        store: Store,
        settings: Settings,
        session_provider: Callable[[], Session | None] | None = None,
        context: JobContext | None = None,
    ) -> None:
        self._store = store
        self._settings = settings
        self._session_provider = session_provider or (lambda: None)
        loader = Loader(settings.allowed_modules)
        self._encoder = Encoder(loader, settings.max_job_size, context)
        self._invoker = Invoker(loader, context)
        self._after_fork_in_child()
        self._watch_forks()

    def _after_fork_in_child(self) -> None:
        self._lifecycle = threading.RLock()
        self._engine: Engine | None = None
        self._stopping: list[Engine] = []
        self._group_commit = GroupCommit(self._insert)

    @abc.abstractmethod
    def _new_engine(self) -> Engine: ...

    @abc.abstractmethod
    def _insert(self, jobs: Sequence[NewJob]) -> None: ...

    @abc.abstractmethod
    def _insert_in(self, session: Session, jobs: Sequence[NewJob]) -> None: ...

    def _new_runner(self, table: JobTable) -> Runner:
        return Runner(self, table, self._store.clock, self._invoker, self._settings)

    # Lifecycle.

    def start(self) -> None:
        """Begin to run jobs. Does nothing if started already.

        Raises:
            StoreUnavailable, SchemaError: The scheduler stays stopped.
        """
        with self._lifecycle:
            if self._engine is None:
                self._engine = self._new_engine()
                self._engine.start()

    def stop(self, graceful: bool = False, timeout: float | None = None) -> None:
        """Start no more jobs, and leave the waiting ones to other engines or a restart.

        With `graceful`, wait for the running jobs, at most `timeout` seconds. Those that are not
        waited for see `should_stop`, and keep their captures until they return.
        """
        with self._lifecycle:
            engine, self._engine = self._engine, None
            if engine is not None:
                self._stopping.append(engine)
                engine.begin_stop()
            stopping = list(self._stopping)
        stopped = [e for e in stopping if e.wait_stopped(graceful=graceful, timeout=timeout)]
        with self._lifecycle:
            self._stopping = [engine for engine in self._stopping if engine not in stopped]
        self._store.close()

    def __enter__(self: _Self) -> _Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(graceful=True)

    # Scheduling.

    def schedule(self, job: SchedulerJob, *, session: Session | None = None) -> StoredJob:
        """Store a job. It is durable on return or, with a session, when that commits.

        `session` is a SQLAlchemy Session or Connection, and defaults to what `session_provider`
        returns. It is never committed or rolled back here.

        Raises:
            InvalidJob: Nothing was stored, and the session is untouched.
            StoreUnavailable: The job may or may not have been stored.
        """
        return self.schedule_many([job], session=session)[0]

    def schedule_many(
        self, jobs: Iterable[SchedulerJob], *, session: Session | None = None
    ) -> list[StoredJob]:
        """Store all of the jobs or none, as `schedule` does one."""
        new = self._prepare(list(jobs))
        if not new:
            return []
        if session is None:
            session = self._session_provider()
        if session is not None:
            self._insert_in(session, new)
        elif len(new) == 1:
            self._group_commit.write(new[0])
        else:
            self._insert(new)
        to_datetime, utc = datetime.fromtimestamp, timezone.utc
        return [
            StoredJob(job.id, "waiting", to_datetime(job.run_at, utc), 0, job.key, *job.call[:3])
            for job in new
        ]

    def _prepare(self, jobs: list[SchedulerJob]) -> list[NewJob]:
        clock, encode = self._store.clock, self._encoder.encode
        called_at = clock.local.monotonic()
        context = self._encoder.save_context()
        calls = [encode(job, context) for job in jobs]
        clock.sync(_CLOCK_SYNC_AGE)
        # Delays count from the call, not from whenever connecting and encoding were done.
        elapsed = clock.local.monotonic() - called_at
        earliest, latest = clock.earliest() - elapsed, clock.latest() - elapsed
        return [
            NewJob(job_id, due_time(job, earliest, latest), check_key(job.key), call)
            for job_id, job, call in zip(new_ids(len(jobs)), jobs, calls, strict=True)
        ]

    def retry(self, id: str) -> bool:
        """Run a failed job again, now. Return whether there was such a job."""
        retried = self._store.retry(_check_id(id))
        if retried:
            self._left_unowned()
        return retried

    def _left_unowned(self) -> None:
        self._store.announce(Hint.JOBS)

    # Looking.

    def has_scheduled_jobs(self, **filters: Any) -> bool:
        """Whether a job that has not failed matches the filters.

        `key=` matches exactly, and `key=None` means jobs with no key. `processing=True` matches
        running jobs and `processing=False` waiting ones. Jobs scheduled in the transaction that
        `session_provider` returns count too.
        """
        checked = Filters()
        if "key" in filters:
            checked["key"] = check_key(filters.pop("key"))
        processing = filters.pop("processing", None)
        if filters or processing not in (None, True, False):
            raise InvalidJob("has_scheduled_jobs takes only key=<text> and processing=<bool>")
        if processing is not None:
            checked["processing"] = bool(processing)
        return self._store.exists(checked, self._session_provider())

    def get(self, id: str) -> StoredJob | None:
        """The job, or None if it has finished or never was."""
        return self._store.get(_check_id(id))

    def list_jobs(
        self, state: State | None = None, key: str | None = None, limit: int = 100
    ) -> list[StoredJob]:
        """The first `limit` jobs in due order, of one state and one key if those are given."""
        if state not in (None, *get_args(State)):
            raise InvalidJob(f"state must be waiting, running or failed, not {state!r}")
        if type(limit) is not int or not 0 < limit < 2**31:
            raise InvalidJob(f"limit must be a positive whole number, not {limit!r}")
        return self._store.find(state, check_key(key), limit)

    def wait(self, id: str, timeout: float | None = None) -> None:
        """Return when the job is gone. This polls the store: it suits tests and scripts.

        Raises:
            JobFailed: The job is kept as failed.
            TimeoutError: It was still there after `timeout` seconds.
        """
        began, pause = time.monotonic(), _FIRST_PAUSE
        while job := self.get(id):
            if job.state == "failed":
                raise JobFailed(job.id, job.error or "")
            left = _MAX_PAUSE if timeout is None else began + timeout - time.monotonic()
            if not left > 0:
                raise TimeoutError(f"job {job.id} is still {job.state} after {timeout:g} s")
            time.sleep(min(pause, left))
            pause = min(pause * 1.3, _MAX_PAUSE)


def _check_id(job_id: object) -> str:
    if not isinstance(job_id, str):
        raise InvalidJob(f"a job's id is a string, not {type(job_id).__name__}; pass job.id")
    return storable(job_id)
