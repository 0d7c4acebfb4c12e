"""`executor = asyncio`: coroutines are tasks on one event loop, and plain functions get threads."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Sequence

from mistral_sched.awaiting import Canary
from mistral_sched.engine.attempt import Attempt
from mistral_sched.engine.drivers import Driver
from mistral_sched.engine.engine import Engine
from mistral_sched.engine.pool import Pool, ThreadPool

_CANCEL_WITHIN = 1.0
_STARTS_PER_TURN = 25
"""After starting so many tasks, let the event loop do its other work."""


class AsyncioDriver(Driver):
    def pool(self, engine: Engine, size: int) -> Pool:
        return TaskPool(engine, size)


class TaskPool(Pool):
    """One thread imports each job's function, and passes the job to the loop or to the threads.

    The pool's own queue has the coroutines that wait for the loop.
    """

    def __init__(self, engine: Engine, size: int) -> None:
        super().__init__(size)
        self._invoker = engine.invoker
        self._max_deliveries = engine.settings.max_deliveries
        self._host_loop = engine.host_loop
        self._sorter = ThreadPool(1, self._sort)
        self._threads = ThreadPool(min(size, engine.settings.in_memory_workers), self._run_plain)
        self._tasks: dict[asyncio.Task[None], Attempt] = {}
        self._on_threads: set[Attempt] = set()
        self._canary: Canary | None = None
        self._spares = 0
        self._running = False
        self._loop_is_woken = False

    def start(self) -> None:
        self._loop = self._host_loop or asyncio.new_event_loop()
        self._running = True
        if self._host_loop is None:
            thread = threading.Thread(target=self._run_loop, name="mistral_sched-loop", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                self._loop.close()
                raise
        self._threads.start()
        self._sorter.start()

    def _run_loop(self) -> None:
        asyncio.set_event_loop(self._loop)
        while self._running:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # from a task that a job made
                self._loop.run_forever()
        self._loop.close()

    def stop(self) -> None:
        started, self._running = self._running, False
        self._sorter.stop()
        self._threads.stop()
        if started and self._host_loop is None:
            with contextlib.suppress(RuntimeError):  # it has closed already
                self._loop.call_soon_threadsafe(self._loop.stop)

    def capacity(self) -> int:
        """Once the threads are full, it takes few more: they may be plain functions too."""
        if self._host_loop and self._host_loop.is_closed():
            return 0
        threads = self._threads.size
        if len(self._on_threads) >= threads + self._spares or self._threads.oldest():
            return min(self.size, len(self._tasks) + 2 * threads)
        return self.size

    def time_to_stop(self) -> float:
        return _CANCEL_WITHIN if self._tasks else 0

    def trouble(self) -> str | None:
        if self._host_loop and self._host_loop.is_closed():
            return "the event loop was closed before the scheduler was stopped"
        if sum(attempt.timed_out for attempt in list(self._on_threads)) >= 2 * self._threads.size:
            return "every thread is held by a timed-out job that has not returned"
        return None

    def submit(self, attempts: Sequence[Attempt]) -> None:
        self._sorter.submit(attempts)

    def set_spares(self, count: int) -> None:
        self._spares = count
        stuck = sum(attempt.timed_out for attempt in list(self._on_threads))
        self._threads.set_spares(min(stuck, self._threads.size))
        self._wake_loop()

    def oldest(self) -> Attempt | None:
        self._end_tasks_of_closed_loop()
        return self._threads.oldest() or super().oldest() or self._sorter.oldest()

    def take(self) -> Attempt | None:
        return self._threads.take() or super().take() or self._sorter.take()

    def remove(self, attempt: Attempt) -> bool:
        removed = (
            self._threads.remove(attempt) or super().remove(attempt) or self._sorter.remove(attempt)
        )
        self._wake_loop()  # it may have found its queue empty meanwhile
        return removed

    def _end_tasks_of_closed_loop(self) -> None:
        while self._tasks and self._loop.is_closed():
            self._tasks.popitem()[1].abandon()

    def _sort(self, attempt: Attempt) -> None:
        coroutine = False
        # A job past max_deliveries is not imported: that may be what killed its engines.
        if attempt.job.crashes <= self._max_deliveries and not attempt.job.tick:
            with contextlib.suppress(BaseException):  # the attempt will meet it again
                coroutine = self._invoker.is_coroutine(attempt.job)
        if coroutine:
            with self._lock:
                self._queue.append(attempt)
            self._wake_loop()
        else:
            self._threads.submit([attempt])

    def _run_plain(self, attempt: Attempt) -> None:
        self._on_threads.add(attempt)
        try:
            attempt.run(loop=self._loop)
        finally:
            self._on_threads.discard(attempt)
            attempt.queue.offer_room()
            self._wake_loop()

    def _wake_loop(self) -> None:
        if self._queue and not self._loop_is_woken:
            self._loop_is_woken = True
            with contextlib.suppress(RuntimeError):  # it is closed, and the attempts are given back
                self._loop.call_soon_threadsafe(self._start_tasks, context=contextvars.Context())

    # On the loop.

    def _start_tasks(self) -> None:
        self._loop_is_woken = False
        for _ in range(_STARTS_PER_TURN):
            full = len(self._tasks) + len(self._on_threads) >= self.size + self._spares
            if full or not (attempt := super().take()):
                return
            if self._canary is None or self._canary.cancelled:
                self._canary = Canary(self._loop)
            self._canary.watch_this_context()
            task = self._loop.create_task(attempt.arun())
            self._tasks[task] = attempt
            task.add_done_callback(self._on_done)
            attempt.queue.offer_room()  # `capacity` may have grown
        self._wake_loop()

    def _on_done(self, task: asyncio.Task[None]) -> None:
        attempt = self._tasks.pop(task)
        if task.cancelled():  # before its first step
            attempt.abandon()
        if not self._loop_is_woken:
            self._start_tasks()
        if self._canary and not self._tasks:  # a host may wait for all of its loop's tasks
            self._canary.release()
            self._canary = None
