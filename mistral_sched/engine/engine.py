"""What runs between one `start()` of a scheduler and its `stop()`."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from mistral_sched.calls.invocation import Invoker
from mistral_sched.config.settings import Settings
from mistral_sched.controls import LIMITED
from mistral_sched.engine import current, signals
from mistral_sched.engine.attempt import Attempt
from mistral_sched.engine.captures import Captures, Timeouts
from mistral_sched.engine.drivers import Driver
from mistral_sched.engine.hints import HintReceiver, announce_unowned
from mistral_sched.engine.intake import Intake
from mistral_sched.engine.keeping import Keeping
from mistral_sched.engine.limiter import Limiter
from mistral_sched.engine.maintenance import Maintenance
from mistral_sched.engine.membership import Membership
from mistral_sched.engine.outcome import DONE, UNSTARTED
from mistral_sched.engine.queue import Queue
from mistral_sched.engine.recorder import Recorder
from mistral_sched.engine.settler import Settler
from mistral_sched.engine.starts import StartSaver
from mistral_sched.errors import SchedulerError, StoreUnavailable
from mistral_sched.loop import Loop
from mistral_sched.records import Note, Roster, new_ids
from mistral_sched.stores.base import JobTable
from mistral_sched.stores.limits import Limits
from mistral_sched.stores.lines import Hint

if TYPE_CHECKING:
    import asyncio

    from mistral_sched.executors import Drivers
    from mistral_sched.scheduler import Scheduler

LOG = logging.getLogger(__name__)

_DRAIN_TICK = 0.1


class Engine:
    """An engine joins, starts and stops once. A restarted scheduler makes a new one.

    With `role = worker` it keeps no timers, and runs the jobs that reach its `intakes`.

    Args:
        drivers: Without them, jobs run on threads, and the caller feeds a worker's intakes.
        host_loop: The event loop from which an async scheduler was started.
        listen: Whether to receive hints.
    """

    keeps_clock = True
    """Whether it reads the store's clock regularly, as each heartbeat does."""

    def __init__(
        self,
        scheduler: Scheduler,
        drivers: Drivers | None = None,
        *,
        settings: Settings | None = None,
        invoker: Invoker | None = None,
        host_loop: asyncio.AbstractEventLoop | None = None,
        node_id: str | None = None,
        listen: bool = True,
    ) -> None:
        self.scheduler = scheduler
        self.store = store = scheduler.store
        self.settings = settings = settings or scheduler.settings
        self.invoker = invoker or scheduler.invoker
        self.listeners = scheduler.listeners
        self.host_loop = host_loop
        self.node_id = node_id or new_ids(1)[0]
        """It changes if peers take this engine for dead."""
        self.table = self._table()
        self.keeping = Keeping(store, settings)
        self.queues: dict[str, Queue] = {}
        self.intakes: dict[str, Intake] = {}
        self.captures = Captures(self)
        self.timeouts = Timeouts(store.clock.local)
        self.recorder = Recorder(self)
        self.membership = Membership(self)
        self.limits = Limits(store)
        self.starts = StartSaver(self.limits, store.clock)
        self.settler = Settler(store.keys, self.left_unowned)
        self.limiter = Limiter(self)
        self._released = threading.Event()
        self._stopped = threading.Event()

        self.feeding_loops: list[Loop] = []
        """These bring work in. They stop first."""
        self.lasting_loops: list[Loop] = [self.timeouts, self.recorder, self.starts, self.captures]
        """These go on until the last job is recorded, and then stop in this order."""
        with self._stopping_pools_on_error():
            self._add_loops(drivers, listen=listen)
        signals.reset_in_forks()

    def _table(self) -> JobTable:
        return self.store

    def _add_loops(self, drivers: Drivers | None, *, listen: bool) -> None:
        store, settings = self.store, self.settings
        self.lasting_loops += [self.settler, self.limiter, self.membership]
        if listen and store.hint_line:
            self.lasting_loops.append(HintReceiver(store.hint_line, self._on_hint))
        for name, size in settings.workers_by_queue.items():
            driver = drivers.of(name) if drivers else Driver(store, settings)
            self.queues[name] = queue = Queue(self, name, driver.pool(self, size))
            if settings.role == "worker":
                self.intakes[name] = intake = Intake(queue)
                self.lasting_loops.append(intake)
                if drivers:
                    queue.feeder = drivers.sender_of(name).consumer(intake)
                    self.feeding_loops.append(queue.feeder)
            else:
                queue.executor = driver.executor(queue)
                self.feeding_loops += filter(None, [queue.executor])
                self.feeding_loops += [queue.balancer, queue, queue.poller]
        if not self.intakes:
            self.feeding_loops.append(Maintenance(store, settings))

    @contextlib.contextmanager
    def _stopping_pools_on_error(self) -> Iterator[None]:
        """A pool may have a child process before it is started."""
        try:
            yield
        except BaseException:
            for queue in self.queues.values():
                queue.pool.stop()
            raise

    # News of jobs and peers.

    def left_unowned(self, queues: Collection[str]) -> None:
        """This process has left jobs with no owner. Peers hear only of those it cannot start."""
        if self.intakes or self.captures.closed:
            announce_unowned(self.store, queues)
            return
        if lines := [name for name in queues if name.startswith(LIMITED)]:
            self.limiter.want(lines)
        served = [self.queues.get(name) for name in queues if not name.startswith(LIMITED)]
        if not all([queue and queue.adopt_soon() for queue in served]):  # noqa: C419 - ask each
            self.store.announce(Hint.JOBS)

    def _on_hint(self, hint: Hint) -> None:
        if hint is Hint.NODES:
            self.membership.wake()
        elif hint is Hint.CANCEL:
            self.check_captures()
        elif self.intakes:
            return
        elif hint is Hint.JOBS:
            for queue in self.queues.values():
                queue.poller.want_adoption()
        elif hint is Hint.NEW_JOBS:
            for queue in self.queues.values():
                queue.poller.want_new_jobs()
        elif hint is Hint.LIMITS and self.store.admission:
            self.limiter.want_notes()

    def on_heartbeat(self, roster: Roster, notes: Sequence[Note]) -> None:
        if not self.intakes:
            self.limiter.see(roster, notes)
            self.settler.see(roster)
            for queue in self.queues.values():
                queue.on_heartbeat(roster)

    def on_recorded(self, attempts: Sequence[Attempt]) -> None:
        """Stop holding attempts whose outcomes are stored."""
        self.captures.remove(attempts)
        self._follow_up(attempts)
        for queue in {attempt.queue for attempt in attempts}:
            queue.forget(attempts)

    def _follow_up(self, attempts: Sequence[Attempt]) -> None:
        self.settler.note(attempts)
        self.limiter.note_recorded(attempts)
        not_done = [attempt for attempt in attempts if attempt.outcome is not DONE]
        for name, queue in self.queues.items():
            ours = [attempt for attempt in not_done if attempt.queue is queue]
            if self.intakes:
                self.intakes[name].hand_back(ours)
            else:
                queue.rearm(ours)

    # For users who pause or cancel.

    def read_pauses(self) -> str:
        """Obey the stored pauses now. Return the id under which this engine is listed, if any."""
        self.membership.read_notes()
        return self.node_id

    def check_captures(self) -> None:
        self.captures.hurry()

    @contextlib.contextmanager
    def holding_back(self, job_id: str) -> Iterator[None]:
        """If the job is captured here and has not started, make it a waiting job for this block."""
        attempt = self.captures.get(job_id)
        if attempt is None or not attempt.queue.pool.remove(attempt):
            yield
            return
        released = set()
        try:
            released = self.table.release([attempt.capture], started=False)
            yield
        finally:
            if released:
                self.on_recorded([attempt])
            else:
                attempt.end(UNSTARTED)

    # Starting and stopping.

    def join(self) -> None:
        """Become one of the store's nodes."""
        with self._stopping_pools_on_error():
            self.membership.join_cluster()

    def start(self) -> None:
        """If this fails, as when no more threads can start, what had started is stopped."""
        try:
            for queue in self.queues.values():
                queue.pool.start()
            for loop in (*self.lasting_loops, *self.feeding_loops):
                loop.on_error = self._on_error
                loop.start()
        except BaseException:
            self.begin_stop()
            self.wait_stopped(graceful=False, timeout=None)
            raise

    def _on_error(self, error: Exception) -> None:
        if isinstance(error, StoreUnavailable):
            self.listeners.count("store_error")

    def troubles(self) -> list[str]:
        # A step makes a few calls to the store, each of which is bounded.
        patience = 4 * self.settings.store_timeout
        found = [loop.trouble(patience) for loop in (*self.lasting_loops, *self.feeding_loops)]
        found += [queue.pool_trouble() for queue in self.queues.values()]
        return [trouble for trouble in found if trouble]

    def close(self) -> None:
        """Start no more jobs, and give back those that wait for a worker."""
        self.captures.closed = True
        for queue in self.queues.values():
            queue.give_back_prefetched()

    def begin_stop(self) -> None:
        for loop in self.feeding_loops:
            loop.stop()
        self.close()
        # On a thread, so that captures are renewed and outcomes stored after `stop()` returns.
        stopping = threading.Thread(
            target=self._finish_stop, name="mistral_sched-stop", daemon=True
        )
        try:
            stopping.start()
        except RuntimeError:  # from an atexit handler, no thread may start
            self._finish_stop()

    def wait_stopped(self, *, graceful: bool, timeout: float | None) -> bool:
        """Return whether the engine has stopped altogether."""
        began = time.monotonic()

        def wait(event: threading.Event, limit: float | None) -> bool:
            if timeout is not None:
                left = max(began + timeout - time.monotonic(), 0)
                limit = left if limit is None else min(limit, left)
            return event.wait(limit)

        if current.running_engine() is self:  # a job would wait for itself
            if not graceful:
                self._interrupt()
            return False
        if graceful and wait(self._stopped, None):
            return True
        self._interrupt()
        wait(self._released, self.settings.store_timeout)
        # Wait for the children to be killed. If the host exits first, their jobs count as crashed.
        self._stopped.wait(max((queue.pool.time_to_stop() for queue in self._busy()), default=0))
        return not self._busy() and wait(self._stopped, self.settings.store_timeout)

    def _busy(self) -> list[Queue]:
        return [queue for queue in self.queues.values() if queue.busy]

    def _interrupt(self) -> None:
        for attempt in self.captures.valid():
            attempt.stop()

    def _finish_stop(self) -> None:
        for loop in self.feeding_loops:
            loop.join()
        _tell_peers(self._give_up_waiting_jobs)
        self._released.set()
        self._drain()
        for loop in self.lasting_loops:
            loop.stop()
            loop.join()
        _tell_peers(self._leave)
        self.store.close()
        self._stopped.set()

    def _drain(self) -> None:
        """Wait for the running jobs however long they take, and then briefly for the store."""
        while self._busy():
            self.captures.wait_until_empty(_DRAIN_TICK)
        if left := self.captures.wait_until_empty(self.settings.store_timeout):
            LOG.warning("%d jobs were not recorded, and may run again", left)
        for queue in self.queues.values():
            queue.pool.stop()

    def _give_up_waiting_jobs(self) -> None:
        self.membership.give_up_waiting_jobs()

    def _leave(self) -> None:
        self.membership.leave()


def _tell_peers(step: Callable[[], None]) -> None:
    try:
        step()
    except (SchedulerError, RuntimeError) as error:  # a connection needs a thread to watch it
        LOG.warning("Peers will learn of this stop only from the missing heartbeat: %s", error)
