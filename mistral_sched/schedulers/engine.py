"""What runs between one `start()` of a scheduler and its `stop()`."""

from __future__ import annotations

import abc
import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence

from mistral_sched.errors import SchedulerError
from mistral_sched.executors.runner import Runner
from mistral_sched.loop import Loop
from mistral_sched.stores.base import Store

LOG = logging.getLogger(__name__)


class Engine(abc.ABC):
    """An engine is started once and stopped once. A restarted scheduler makes a new one."""

    loops: Sequence[Loop]
    """The loops that bring work in. They stop first."""
    keeps_clock = False
    """Whether it reads the store's clock regularly."""

    def __init__(self, store: Store, runners: Sequence[Runner], timeout: float) -> None:
        self.runners = runners
        self.presence: list[Loop] = []
        """The loops that go on until the last job is recorded."""
        self._store = store
        self._timeout = timeout
        self._released = threading.Event()
        self._stopped = threading.Event()

    @abc.abstractmethod
    def _release_waiting_jobs(self) -> None: ...

    @abc.abstractmethod
    def left_unowned(self, queues: Collection[str]) -> None:
        """This process has left jobs with no owner in these queues."""

    def check_captures(self) -> None:
        for runner in self.runners:
            runner.renewer.hurry()

    def _leave(self) -> None:  # noqa: B027
        """The last job is recorded."""

    def start(self, on_error: Callable[[Exception], None]) -> None:
        for loop in self._all_loops():
            loop.on_error = on_error
        for runner in self.runners:
            runner.start()
        for loop in (*self.loops, *self.presence):
            loop.start()

    def troubles(self) -> list[str]:
        # A step makes a few calls to the store, each of which is bounded.
        found = [loop.trouble(patience=4 * self._timeout) for loop in self._all_loops()]
        found += [runner.trouble() for runner in self.runners]
        return [trouble for trouble in found if trouble]

    def _all_loops(self) -> list[Loop]:
        return [*self.loops, *self.presence, *(loop for r in self.runners for loop in r.loops)]

    def begin_stop(self) -> None:
        for loop in self.loops:
            loop.stop()
        for runner in self.runners:
            runner.close()
        # On a thread, so that captures are renewed and outcomes stored after `stop()` returns.
        winding_down = threading.Thread(
            target=self._wind_down, name="mistral_sched-stop", daemon=True
        )
        try:
            winding_down.start()
        except RuntimeError:  # from an atexit handler, no thread may start
            self._wind_down()

    def wait_stopped(self, *, graceful: bool, timeout: float | None) -> bool:
        """Return whether the engine has stopped altogether."""
        began = time.monotonic()

        def wait(event: threading.Event, limit: float | None) -> bool:
            if timeout is not None:
                left = max(began + timeout - time.monotonic(), 0)
                limit = left if limit is None else min(limit, left)
            return event.wait(limit)

        if any(r.owns_this_thread() for r in self.runners):  # a job cannot wait for itself
            if not graceful:
                self._interrupt()
            return False
        if graceful and wait(self._stopped, None):
            return True
        self._interrupt()
        wait(self._released, self._timeout)
        return not any(r.busy for r in self.runners) and wait(self._stopped, self._timeout)

    def _interrupt(self) -> None:
        for runner in self.runners:
            runner.interrupt()

    def _wind_down(self) -> None:
        for loop in self.loops:
            loop.join()
        _attempt(self._release_waiting_jobs)
        self._released.set()
        for runner in self.runners:
            runner.drain()
        for loop in self.presence:
            loop.stop()
            loop.join()
        _attempt(self._leave)
        self._store.close()
        self._stopped.set()


def _attempt(step: Callable[[], None]) -> None:
    try:
        step()
    except SchedulerError as error:
        LOG.warning("Peers will learn of this stop only from the missing heartbeat: %s", error)
