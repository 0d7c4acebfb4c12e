"""The scheduler: it stores jobs, changes them and, once started, has an engine that runs them."""

# ruff: noqa: E402

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import reprlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, get_args

# The stores import this, so it is defined before they are imported.
Session = Any
"""The caller's transaction, in whatever form the store can join."""

from mistral_sched import awaiting
from mistral_sched.calls import envelope
from mistral_sched.calls.contexts import make_context
from mistral_sched.calls.encoding import Encoder, check_key, due_time, storable
from mistral_sched.calls.invocation import Invoker
from mistral_sched.calls.loading import Loader
from mistral_sched.changes import Changes
from mistral_sched.config.settings import Settings
from mistral_sched.controls import MIN_EVERY, PLAIN, Controls, controls_of, seconds
from mistral_sched.engine.engine import Engine
from mistral_sched.engine.hints import announce_unowned
from mistral_sched.engine.queue import Queue
from mistral_sched.engine.ticks import named_run
from mistral_sched.errors import (
    ConfigError,
    InvalidJob,
    SchedulerError,
    StoreUnavailable,
)
from mistral_sched.executors import Drivers
from mistral_sched.forking import ForkAware
from mistral_sched.group_commit import GroupCommit
from mistral_sched.job import (
    DEFAULT_QUEUE,
    FinishedJob,
    Health,
    JobContext,
    Limit,
    RecurringJob,
    SchedulerJob,
    State,
    StoredJob,
)
from mistral_sched.listeners import Listener, Listeners
from mistral_sched.pauses import check_queue, wait_until_known
from mistral_sched.records import JobRecord, NewJob, new_ids
from mistral_sched.recurrence import FIVE_FIELDS, Recurrence, is_ambiguous, respell, zone_name
from mistral_sched.results import Results, pause_for, raise_if_cancelled
from mistral_sched.stores import last_runs, missed_runs, pauses, recurring
from mistral_sched.stores.base import NO_SESSIONS, Admission, Filters, Store
from mistral_sched.stores.history import Groups, History, Lookup, Selection, describe
from mistral_sched.stores.lines import NEW_FOR, Hint
from mistral_sched.stores.recurring import schedule_id
from mistral_sched.stores.survey import Search

if TYPE_CHECKING:
    import asyncio

LOG = logging.getLogger(__name__)

_MAX_COUNTED = 10_000
_CLOCK_SYNC_AGE = 5.0

_Self = TypeVar("_Self", bound="Scheduler")


class Scheduler(ForkAware):
    """Schedules jobs and, once started, runs them. Get one from `create_scheduler`.

    Every method may be called from any thread. In a forked child, the object is a client again
    until the child starts it. The attributes are for this package's own use.
    """

    refusal: ClassVar[str | None] = None
    """Why no scheduler in this process may start or schedule for now."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        session_provider: Callable[[], Session | None] | None = None,
        context: JobContext | None = None,
        listeners: Sequence[Listener] = (),
    ) -> None:
        if session_provider is not None and not store.joins_transactions:
            raise ConfigError(f"session_provider is of no use: {NO_SESSIONS}")
        if context is not None:
            settings = dataclasses.replace(settings, context_class=None)
        elif settings.context_class:
            context = make_context(settings.context_class)
        if _runs_tasks(settings):
            awaiting.refuse_thread_local(context, "use an executor other than asyncio")
        loader = Loader(settings.allowed_modules)
        self.store = store
        self.settings = settings
        self.session_provider = session_provider
        self.context = context
        self.listeners = Listeners(listeners)
        self.invoker = Invoker(loader, context)
        self.drivers = Drivers(store, settings)
        self.results = Results(store, self.invoker)
        self._encoder = Encoder(loader.for_scheduling(), settings.max_job_size, context)
        if settings.finished_job_retention and store.history is None:
            raise ConfigError("this store keeps no history; unset finished_job_retention")
        self._changes = Changes(self, self._left_unowned, self._tell_to_stop)
        self._after_fork_in_child()
        self._watch_forks()
        self.listeners.attach(self)

    def _after_fork_in_child(self) -> None:
        self._lifecycle = threading.RLock()
        self._engine: Engine | None = None
        self._stopping: list[Engine] = []
        self._group_commit = GroupCommit(self._insert)

    def _check_controls(self, controls: Controls) -> None:
        """Raise InvalidJob unless this scheduler can honour them."""
        if controls.limit:
            self._admission()
        if controls.keep:
            self._history("keep")

    # Starting and stopping.

    def __enter__(self: _Self) -> _Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(graceful=True)

    def start(self) -> None:
        """Begin to run jobs. Does nothing if started already.

        Raises:
            StoreUnavailable, SchemaError: The scheduler stays stopped.
        """
        self.start_on(None)

    def start_on(self, loop: asyncio.AbstractEventLoop | None) -> bool:
        """For `AsyncScheduler`: start, with a loop for tasks. Return whether it was stopped."""
        if self.refusal:
            raise ConfigError(self.refusal)
        with self._lifecycle:
            earlier = self._engine.host_loop if self._engine else None
            if loop and earlier and earlier is not loop and _runs_tasks(self.settings):
                if not earlier.is_closed():
                    raise SchedulerError(
                        "the scheduler runs its jobs on another event loop; stop it first, or "
                        "make a scheduler for each loop"
                    )
                self.stop()
            if self._engine is not None:
                return False
            engine = self._new_engine(loop)
            engine.join()
            self._engine = engine
            try:
                engine.start()
            except BaseException:
                self._engine = None
                self._stopping.append(engine)
                raise
            return True

    def _new_engine(self, loop: asyncio.AbstractEventLoop | None = None) -> Engine:
        return Engine(self, self.drivers, host_loop=loop)

    def health(self) -> Health:
        """Ask the store one question, and look for loops that have stalled or keep failing."""
        problems = []
        try:
            self.store.get("health")
        except SchedulerError as error:
            problems.append(str(error))
        # Not while start() is half-way, when a loop yet to start would pass for dead.
        if self._lifecycle.acquire(blocking=False):
            try:
                problems += self._engine.troubles() if self._engine else []
            finally:
                self._lifecycle.release()
        return Health(self._engine is not None, tuple(problems))

    def stop(self, graceful: bool = False, timeout: float | None = None) -> None:
        """Start no more jobs, and leave the waiting ones to other engines or a restart.

        With `graceful`, wait for the running jobs, at most `timeout` seconds. Those that are not
        waited for see `should_stop`, and keep their captures until they return. Child processes
        are waited for even then, since they are killed after `kill_grace`.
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
        self.results.stop_if_idle()
        self.store.close()

    # Scheduling.

    def schedule(self, job: SchedulerJob, *, session: Session | None = None) -> StoredJob:
        """Store a job. It is durable on return or, with a session, when that commits.

        `session` is a SQLAlchemy Session or Connection, and defaults to what `session_provider`
        returns. It is never committed here.

        If the job is skipped, the one that waits in its place is returned; but with a session
        that is decided only after the commit.

        Raises:
            InvalidJob: Nothing was stored, and the session is untouched.
            StoreUnavailable: The job may or may not have been stored.
        """
        return self.schedule_many([job], session=session)[0]

    def schedule_many(
        self, jobs: Iterable[SchedulerJob], *, session: Session | None = None
    ) -> list[StoredJob]:
        """Store all of the jobs or none, as `schedule` does one."""
        if self.refusal:
            raise ConfigError(self.refusal)
        try:
            return self._store_jobs(self._prepare(list(jobs)), session)
        except StoreUnavailable:
            self.listeners.count("store_error")
            raise

    def _prepare(self, jobs: list[SchedulerJob]) -> list[NewJob]:
        """Check and encode the jobs, and time them by the store's clock."""
        clock, encode = self.store.clock, self._encoder.encode
        called_at = clock.local.monotonic()
        context = self._encoder.save_context(self.listeners.headers())
        calls, new = [], []
        try:
            for job in jobs:
                calls.append(encode(job, context))
            # Where heartbeats keep the clock, a job's successor need not wait for a reading.
            engine = self._engine
            clock.sync(math.inf if engine and engine.keeps_clock else _CLOCK_SYNC_AGE)
            # Delays count from the call, not from whenever connecting and encoding were done.
            elapsed = clock.local.monotonic() - called_at
            earliest, latest = clock.earliest() - elapsed, clock.latest() - elapsed
            for job_id, job, call in zip(new_ids(len(jobs)), jobs, calls, strict=True):
                key = check_key(job.key)
                if controls := controls_of(job, key):
                    self._check_controls(controls)
                run_at = due_time(job, earliest, latest)
                new.append(NewJob(job_id, run_at, key, call, None, None, controls))
        except InvalidJob as error:
            all_encoded = len(calls) == len(jobs)
            error.index = len(new) if all_encoded else len(calls)
            raise
        return new

    def _store_jobs(self, new: list[NewJob], session: Session | None) -> list[StoredJob]:
        if not new:
            return []
        controlled = [job for job in new if job.controls]
        skipped: dict[str, str] = {}
        if (session := self._session(session)) is not None:
            self._insert_in(session, new)
        elif any(job.keyed for job in controlled):
            skipped = self._insert(new)
        elif len(new) == 1:
            self._group_commit.write(new[0])
        else:
            self._insert(new)
        to_datetime, utc = datetime.fromtimestamp, timezone.utc
        stored = [
            StoredJob(job.id, "waiting", to_datetime(job.run_at, utc), 0, job.key, *job.call[:3])
            for job in new
        ]
        if controlled:
            return [self._describe(*pair, skipped) for pair in zip(new, stored, strict=True)]
        return stored

    def _insert(self, jobs: Sequence[NewJob]) -> dict[str, str]:
        """For each job that was skipped, return the id of the one that waits in its place."""
        me, ours, others = self._assign(jobs, keyed_too=True)
        reserved = [(queue, own, queue.reserve(me, own)) for queue, own in ours.items()]
        let_through, skipped = set[str](), dict[str, str]()
        try:
            if any(job.controls and job.keyed for job in jobs):
                let_through, skipped = self.store.keys.insert(jobs)
            else:
                self.store.insert(jobs)
        except BaseException:
            for queue, own, reservation in reserved:
                queue.drop(reservation)
                queue.arm_stored(me, own)  # they may have been stored all the same
            raise
        for queue, own, reservation in reserved:
            queue.take_stored(me, own, reservation)
        self._announce([job for job in others if not job.keyed])
        self._left_unowned(let_through)
        return skipped

    def _insert_in(self, session: Session, jobs: Sequence[NewJob]) -> None:
        me, ours, others = self._assign(jobs, keyed_too=False)

        def committed() -> None:
            for queue, own in ours.items():
                queue.arm_stored(me, own)
            self._announce([job for job in others if not job.keyed])
            self._changes.settle({job.key for job in others if job.keyed})

        self.store.insert_in(session, jobs, committed)

    def _assign(
        self, jobs: Sequence[NewJob], *, keyed_too: bool
    ) -> tuple[str, dict[Queue, list[NewJob]], list[NewJob]]:
        """Make our engine the owner of what it can run. Return its id, those jobs, and the rest."""
        engine = self._engine
        me, queues = "", {}
        if engine and not engine.intakes:
            me, queues = engine.node_id, engine.queues
        ours: dict[Queue, list[NewJob]] = defaultdict(list)
        others: list[NewJob] = []
        usual = queues.get(DEFAULT_QUEUE)
        for job in jobs:
            queue = usual
            if job.controls is not None:
                queue = None if job.keyed and not keyed_too else queues.get(job.line)
            job.owner, job.captured_at = me if queue else None, None
            (ours[queue] if queue else others).append(job)
        return me, ours, others

    def _announce(self, jobs: Sequence[NewJob]) -> None:
        """Heartbeats find the jobs that are due later in good time, unless they have a limit."""
        if not jobs:
            return
        now = self.store.clock.latest()
        soon = now + 2 * self.settings.heartbeat_interval
        lines = {job.line for job in jobs if job.run_at <= soon or job.line != job.queue}
        if self._engine is None and all(job.run_at >= now - NEW_FOR for job in jobs):
            announce_unowned(self.store, lines, Hint.NEW_JOBS)
        else:
            self._left_unowned(lines)

    def _describe(self, job: NewJob, stored: StoredJob, skipped: dict[str, str]) -> StoredJob:
        if controls := job.controls:
            stored.queue, stored.priority = controls.queue, controls.priority
            stored.serial = controls.serial
            stored.limit = controls.limit and Limit(*controls.limit)
        if job.id in skipped:
            stored.id = skipped[job.id]
            with contextlib.suppress(SchedulerError):  # the write itself has succeeded
                return self.store.get(stored.id) or stored
        return stored

    def _session(self, given: Session | None) -> Session | None:
        if given is not None and not self.store.joins_transactions:
            raise InvalidJob(NO_SESSIONS)
        session = self.session_provider() if given is None and self.session_provider else given
        if session is not None:
            awaiting.refuse_async(session, "mistral_sched.aio.create_async_scheduler")
        return session

    def _left_unowned(self, queues: Collection[str]) -> None:
        if queues and (engine := self._engine):
            engine.left_unowned(queues)
        else:
            announce_unowned(self.store, queues)

    # Changing.

    def cancel(self, id: str, *, session: Session | None = None) -> bool:
        """Remove a waiting job. True means that it will not start, once any session commits.

        For a job that has started, or is about to, the answer is False. It sees `should_stop`, and
        never starts again.
        """
        session = self._session(session)
        return self._changes.cancel(_check_id(id), session, self._engine)

    def reschedule(
        self,
        id: str,
        run_after: float | timedelta | None = None,
        run_at: datetime | None = None,
        *,
        session: Session | None = None,
    ) -> bool:
        """Move a waiting job to `run_after` from now, or to `run_at`. Return whether it waited."""
        if (run_after is None) == (run_at is None):
            raise InvalidJob("give either run_after or run_at")
        self.store.clock.sync(_CLOCK_SYNC_AGE)
        when = SchedulerJob(0 if run_after is None else run_after, run_at=run_at)
        due = due_time(when, self.store.clock.earliest(), self.store.clock.latest())
        session = self._session(session)
        return self._changes.reschedule(_check_id(id), due, session)

    def retry(self, id: str) -> bool:
        """Run a failed job again now, with all its attempts. Return whether there was one."""
        return self._changes.retry(_check_id(id))

    def cancel_all(
        self,
        *,
        key: str | None = None,
        queue: str | None = None,
        func_name: str | Callable[..., object] | None = None,
        session: Session | None = None,
    ) -> int:
        """As `cancel`, for the jobs that match every filter. Return how many will not start.

        Without a session, it commits a thousand jobs at a time.
        """
        selection = self._selection(key, queue, func_name)
        return self._changes.cancel_all(self._groups(), selection, self._session(session))

    def retry_all(
        self,
        *,
        key: str | None = None,
        queue: str | None = None,
        func_name: str | Callable[..., object] | None = None,
        session: Session | None = None,
    ) -> int:
        """As `retry`, for the failed jobs that match every filter. Return how many."""
        selection = self._selection(key, queue, func_name)
        return self._changes.retry_all(self._groups(), selection, self._session(session))

    def _selection(self, key: object, queue: object, func_name: object) -> Selection:
        if (key, queue, func_name) == (None, None, None):
            raise InvalidJob("that would change every job; give a key, a queue or a function")
        return Selection(
            check_key(key),
            None if queue is None else check_queue(queue),
            None if func_name is None else self._encoder.name_of(func_name),
        )

    def _groups(self) -> Groups:
        if self.store.groups is None:
            raise InvalidJob("this store has no cancel_all or retry_all; use a SQL store, or etcd")
        return self.store.groups

    def purge(self, older_than: float | timedelta = 0) -> int:
        """Remove the jobs that failed at least so long ago. Return how many."""
        age, total = seconds("older_than", older_than), 0
        while count := self.store.purge(age, self.settings.batch_size):
            LOG.info("Purged %d failed job(s), on request", count)
            total += count
        return total

    def _tell_to_stop(self) -> None:
        if engine := self._engine:
            engine.check_captures()
        self.store.announce(Hint.CANCEL)

    # Recurring jobs.

    def add_recurring(
        self,
        name: str,
        job: SchedulerJob,
        *,
        cron: str | None = None,
        every: float | timedelta | None = None,
        timezone: str | tzinfo = "UTC",
        catch_up: bool = True,
    ) -> None:
        """Schedule `job` at each tick of `cron`, in `timezone`, or else of `every`, with no zone.

        This adds or changes the schedule with that name, and every engine may call it at each
        start: the next tick moves only if the times have changed, and it is not yet due. With
        `catch_up`, ticks that were missed make one run, and without it none. The runs carry no
        request context.
        """
        job_id, call = schedule_id(name), self._encoder.encode(job, None)
        if job.run_after or job.run_at is not None:
            raise InvalidJob("a recurring job is timed by cron or every; drop run_after and run_at")
        if (cron is None) == (every is None):
            raise InvalidJob("give either cron or every")
        if type(catch_up) is not bool:
            raise InvalidJob(f"catch_up must be True or False, not {reprlib.repr(catch_up)}")
        interval = None if every is None else seconds("every", every, least=MIN_EVERY)
        cron = None if cron is None else respell(cron)
        recurrence = Recurrence(name, cron, interval, zone_name(timezone), catch_up)
        if every is not None and recurrence.timezone != "UTC":
            raise InvalidJob(
                "every counts elapsed time, so timezone would have no effect; drop timezone, or "
                "use cron to keep to a local hour"
            )
        if cron is not None and is_ambiguous(cron):
            raise InvalidJob(
                f"cron {reprlib.repr(cron)} is ambiguous: of six fields, some programs read the "
                "first as seconds, and others the last as seconds or as the year. "
                f"{FIVE_FIELDS}; for less than a minute, use every"
            )
        key = check_key(job.key)
        controls = (controls_of(job, key) or PLAIN)._replace(key=key, recurrence=recurrence)
        self.store.clock.sync(0)
        now = self.store.clock.latest()
        schedule = NewJob(job_id, recurrence.next_after(now, now), None, call, controls=controls)
        self._check_controls(schedule.controls or PLAIN)
        if self.store.schedules.put(schedule):
            self._left_unowned([schedule.queue])

    def remove_recurring(self, name: str) -> bool:
        """Return whether there was such a schedule. Its runs are left, but for missed ticks."""
        removed = self.store.schedules.remove(schedule_id(name))
        if self.store.admission:
            pauses.resume(self.store.admission, pauses.SCHEDULE, schedule_id(name))
        last_runs.forget(self.store, schedule_id(name))
        missed_runs.drop(self.store)
        return removed

    def list_recurring(self) -> list[RecurringJob]:
        """All the schedules, by name."""
        return recurring.listed(self.store)

    def run_recurring(self, name: str) -> StoredJob | None:
        """Make one run now, even if paused, and move no tick. None if it does not exist."""
        if (schedule := self._find_schedule(name)) is None:
            return None
        self.store.clock.sync(0)
        controls = Controls.from_json(schedule.controls or "")
        run = named_run(schedule.call, controls, self.store.clock.earliest())
        context = envelope.with_header(run.call.context, envelope.REQUESTED_HEADER, "")
        run.call = run.call._replace(context=context)
        last_runs.expect(self.store, schedule.id, run)
        if run.controls:
            self._check_controls(run.controls)
        return self._store_jobs([run], None)[0]

    def _find_schedule(self, name: str) -> JobRecord | None:
        wanted = schedule_id(name)
        nearby = self.store.archive.dump(wanted[:-1], 1)  # no other hash is so nearly the same
        return next((record for record in nearby if record.id == wanted), None)

    # Pauses.

    def pause_queue(self, name: str) -> None:
        """Start no more of the queue's jobs, anywhere, until it is resumed. Running jobs finish.

        This returns once every live engine and worker knows.

        Raises:
            SchedulerError: A live one has not confirmed the pause in time. The pause stays.
        """
        note = pauses.pause(self._admission(), pauses.QUEUE, check_queue(name))
        wait_until_known(self.store, self.settings, name, note, self._spread_pauses())

    def resume_queue(self, name: str) -> None:
        """Undo `pause_queue`, if it was called."""
        pauses.resume(self._admission(), pauses.QUEUE, check_queue(name))
        self._spread_pauses()

    def pause_recurring(self, name: str) -> bool:
        """Drop the schedule's ticks until it is resumed. Return whether it exists."""
        admission = self._admission()
        if exists := self._find_schedule(name) is not None:
            pauses.pause(admission, pauses.SCHEDULE, schedule_id(name))
        return exists

    def resume_recurring(self, name: str) -> bool:
        """Go on from the next tick. Return whether there is such a schedule."""
        pauses.resume(self._admission(), pauses.SCHEDULE, schedule_id(name))
        return self._find_schedule(name) is not None

    def _admission(self) -> Admission:
        return self.store._require_admission()

    def _spread_pauses(self) -> str:
        """Return the id of this process's engine, which knows at once."""
        self.store.announce(Hint.NODES)
        engine = self._engine
        return engine.read_pauses() if engine else ""

    # Looking.

    def has_scheduled_jobs(self, /, **filters: Any) -> bool:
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
        return self.store.exists(checked, self._session(None))

    def get(self, id: str) -> StoredJob | None:
        """The job, or None if it has finished or never was."""
        return self.store.get(_check_id(id))

    def list_jobs(
        self, state: State | None = None, key: str | None = None, limit: int = 100
    ) -> list[StoredJob]:
        """The first `limit` jobs in due order, of one state and one key if those are given."""
        if state not in (None, *get_args(State)):
            raise InvalidJob(f"state must be waiting, running or failed, not {state!r}")
        return self.store.find(Search(state, check_key(key)), _check_limit(limit)).jobs

    def backlog(self) -> dict[str, int]:
        """For each queue in use, how many jobs are due and wait. Counting stops at 10,000."""
        jobs = dict.fromkeys(self.settings.workers_by_queue, 0)
        for tally in self.store.census(_MAX_COUNTED).tallies:
            jobs.setdefault(tally.queue, 0)
            if tally.stage == "due":
                jobs[tally.queue] += tally.jobs
        return jobs

    def result(self, id: str, timeout: float | None = None) -> Any:
        """Wait for a job that leaves a record, and return what it returned.

        Raises:
            JobFailed, JobCancelled: It has no result.
            JobNotFound: There is no such job, and no record of one.
            TimeoutError: It had not ended after `timeout` seconds.
            SchedulerError: It is done, but its result could not be kept.
        """
        self._history("result")
        return self.results.wait_for(_check_id(id), timeout)

    def history(
        self,
        *,
        id: str | None = None,
        key: str | None = None,
        func_name: str | Callable[..., object] | None = None,
        recurring: str | None = None,
        limit: int = 100,
    ) -> list[FinishedJob]:
        """The records of the finished jobs that match every filter, latest first."""
        if recurring is not None:
            schedule_id(recurring)  # raises for a name that no schedule can have
        function = None if func_name is None else self._encoder.name_of(func_name)
        lookup = Lookup(None if id is None else _check_id(id), check_key(key), function, recurring)
        return list(map(describe, self._history("history").find(lookup, _check_limit(limit))))

    def _history(self, feature: str) -> History:
        return self.store._require_history(feature)

    def wait(self, id: str, timeout: float | None = None) -> None:
        """Return when the job is gone. This polls the store: it suits tests and scripts.

        Raises:
            JobFailed: The job is kept as failed.
            JobCancelled: Its record says that it was cancelled. With no record, nothing tells.
            TimeoutError: It was still there after `timeout` seconds.
        """
        began = time.monotonic()
        while job := self.get(id):
            time.sleep(pause_for(job, began, timeout))
        raise_if_cancelled(self.store, id)


def _runs_tasks(settings: Settings) -> bool:
    """Whether the jobs of some queue share an event loop."""
    return "asyncio" in map(settings.executor_of, settings.workers_by_queue)


def _check_limit(limit: object) -> int:
    if type(limit) is not int or not 0 < limit < 2**31:
        raise InvalidJob(f"limit must be a positive whole number, not {limit!r}")
    return limit


def _check_id(job_id: object) -> str:
    if not isinstance(job_id, str):
        raise InvalidJob(f"a job's id is a string, not {type(job_id).__name__}; pass job.id")
    return storable(job_id)
