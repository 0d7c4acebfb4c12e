"""A scheduler on real SQLite, whose clock moves and whose jobs run only when told."""

from __future__ import annotations

import asyncio
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from typing import TYPE_CHECKING, Any

from mistral_sched.calls.application import calling_package
from mistral_sched.clock import Clock
from mistral_sched.config.settings import load_settings
from mistral_sched.controls import seconds as check_seconds
from mistral_sched.engine import current
from mistral_sched.engine.engine import Engine
from mistral_sched.engine.pool import ThreadPool
from mistral_sched.errors import ConfigError, SchedulerError
from mistral_sched.job import DEFAULT_QUEUE, JobContext, SchedulerJob
from mistral_sched.listeners import Listener
from mistral_sched.records import Job, PausedQueue, Schedule, Timer
from mistral_sched.scheduler import Scheduler
from mistral_sched.stores import open_store
from mistral_sched.stores.base import Low, Unowned, Urgent
from mistral_sched.stores.queries import Filter
from mistral_sched.stores.sessions import Hint

if TYPE_CHECKING:
    import sqlalchemy
    from typing_extensions import Unpack

    from mistral_sched.config.keywords import Keywords

_OWNER = "manual"  # never registered, so whatever it owns can be adopted again
_TIES = 20
"""A store may pick any of the jobs that are due together, so we take several and choose."""


class ManualClock(Clock):
    def __init__(self, now: float) -> None:
        self.now = now

    def time(self) -> float:
        return self.now

    def monotonic(self) -> float:
        return self.now

    def sleep(self, seconds: float) -> None:
        self.now += seconds


class ManualScheduler(Scheduler):
    """Stores and runs jobs as an engine does, for every queue, in the thread that calls `run_due`.

    Args:
        connection: A SQLite URL or Engine, for jobs that join your transactions. By default, a
            temporary file.
        now: The time at which the clock starts.

    The other arguments are those of `create_scheduler`.
    """

    def __init__(
        self,
        connection: str | sqlalchemy.Engine | None = None,
        *,
        now: datetime | None = None,
        session_provider: Callable[[], Any] | None = None,
        context: JobContext | None = None,
        listeners: Iterable[Listener] = (),
        **options: Unpack[Keywords],
    ) -> None:
        if now is not None and (not isinstance(now, datetime) or now.utcoffset() is None):
            raise ConfigError("now must be a datetime with a time zone")
        settings = load_settings(None, **{**options, "executor": None, "queue_executors": None})
        settings = settings.for_application(calling_package())
        self._directory = None
        if connection is None:
            self._directory = tempfile.TemporaryDirectory(prefix="mistral_sched-")
            connection = f"sqlite:///{self._directory.name}/jobs.db"
        clock = ManualClock(float(int(time.time())) if now is None else now.timestamp())
        store = open_store(connection, settings, clock)
        super().__init__(store, settings, session_provider, context, tuple(listeners))
        self._reset()

    def _reset(self) -> None:
        """Forget all that is not in the store."""
        self._clock = self.store.clock.local
        self._manual = Engine(self, settings=self.settings.serving(DEFAULT_QUEUE), node_id=_OWNER)
        self._queues = {DEFAULT_QUEUE}

    @property
    def now(self) -> datetime:
        return datetime.fromtimestamp(self._clock.time(), timezone.utc)

    def advance(self, seconds: float | timedelta) -> None:
        """Move the clock on, and run nothing. In a job, it may time out or save progress."""
        self._clock.sleep(check_seconds("seconds", seconds))
        self._manual.timeouts.run_once()
        self._manual.captures.run_once()

    def run_due(self, limit: int = 10_000) -> int:
        """Run the jobs that are due, and the due jobs that those schedule. Return how many.

        As on an engine, a job that raises is retried or kept as failed.

        Raises:
            SchedulerError: Jobs were still due after `limit` runs.
        """
        queue, ran = self._manual.queues[DEFAULT_QUEUE], 0
        assert isinstance(queue.pool, ThreadPool)
        if queue.busy or current.running_engine() is self._manual:
            raise SchedulerError("run_due() and wait() cannot be called while a job is running")
        self._queues |= {tally.queue for tally in self.store.count(Filter(), limit).tallies}
        self._queues |= {schedule.queue for schedule in self.store.read(Schedule)}
        self._manual.releaser.sweep_parents()
        while timer := self._next_due():
            if ran >= limit:
                raise SchedulerError(f"jobs are still due after {limit} runs; is one in a loop?")
            queue.capture([timer])
            _outside_any_event_loop(queue.pool.run_once)
            self._manual.recorder.hurry()
            self._manual.recorder.run_once()
            ran += not timer.tick
        return ran

    def _next_due(self) -> Timer | None:
        queues = sorted(self._queues - {paused.name for paused in self.store.read(PausedQueue)})
        while self._manual.expirer.expire_some(self._clock.time())[1]:
            pass
        self._manual.releaser.release_due(queues)
        due: list[Timer] = []
        searches = (Urgent(), Unowned(0, self._clock.time(), skip_low=True), Low())
        for queue in queues:
            found = (self.store.take(_OWNER, queue, which, _TIES) for which in searches)
            due += next(filter(None, found), [])
        return min(due, key=lambda timer: (-timer.priority, timer), default=None)

    def _notify_jobs_available(self, jobs: Sequence[Job]) -> None:
        self._queues |= {job.queue for job in jobs}
        super()._notify_jobs_available(jobs)

    def _encode(self, jobs: list[SchedulerJob]) -> list[Job]:
        """A gather's children come this way too."""
        new = super()._encode(jobs)
        self._queues |= {job.queue for job in new}
        return new

    def start_on(self, loop: asyncio.AbstractEventLoop | None) -> bool:
        """Does nothing, so that code under test may call `start`."""
        return False

    def wait(self, id: str, timeout: float | None = None) -> None:
        """Run what is due, then answer at once: the clock does not move by itself."""
        self.run_due()
        super().wait(id, 0)

    def result(self, id: str, timeout: float | None = None) -> Any:
        """As `wait`."""
        self.run_due()
        return super().result(id, 0)

    def _tell_engines(self, hint: Hint) -> None:
        self._manual.on_hint(hint)
        self._manual.captures.run_once()

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._manual.recorder.finish()
        if self._directory is not None:
            self._directory.cleanup()


def _outside_any_event_loop(work: Callable[[], object]) -> None:
    """An `async def` job starts a loop of its own, which an async test's thread would refuse."""
    if asyncio._get_running_loop() is None:
        work()
    else:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(work).result()
