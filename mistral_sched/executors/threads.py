"""The threads that run jobs."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence

from mistral_sched.attempts.run import Run
from mistral_sched.attempts.services import AttemptServices
from mistral_sched.executors.pool import Pool, RunQueue
from mistral_sched.pacing import Pacer

_PAUSE = 0.005


class ThreadPool(RunQueue, Pool):
    """A queue, and up to `size` threads that start as they are needed.

    One thread is woken at a time, and wakes the next if jobs are left. So quick jobs share a
    thread, and slow ones spread out.

    The threads are daemons: a job that never returns must not keep its process from exiting.
    """

    def __init__(self, size: int, work: Callable[[Run], None]) -> None:
        RunQueue.__init__(self)
        Pool.__init__(self, size)
        self._work = work
        self._size = size
        self._changed = threading.Condition(self._lock)
        self._pacer = Pacer(_PAUSE)
        self._submissions = 0
        self._threads = 0
        self._working = 0
        self._sleeping = 0
        self._one_is_coming = False
        self._running = False

    def start(self) -> None:
        self._running = True
        self.submit([])  # for the jobs that came first

    def stop(self) -> None:
        with self._lock:
            self._running = False
            self._changed.notify_all()

    def set_spares(self, count: int) -> None:
        """A thread too many ends after its job."""
        with self._lock:
            self._size = self.size + count
            self._wake_one()

    def submit(self, runs: Sequence[Run]) -> None:
        with self._lock:
            self._queue.extend(runs)
            self._submissions += 1
            self._wake_one()

    def _wake_one(self) -> None:
        if self._one_is_coming or not (self._queue and self._running):
            return
        if self._sleeping:
            self._sleeping -= 1
            self._changed.notify()
        elif self._threads < self._size:
            name = f"mistral_sched-worker-{self._threads}"
            threading.Thread(target=self._serve, name=name, daemon=True).start()
            self._threads += 1
        else:
            return
        self._one_is_coming = True

    def run_once(self) -> bool:
        """Run the next job in the calling thread. Return whether there was one."""
        run = self.take()
        if run is not None:
            self._work(run)
        return run is not None

    def _serve(self) -> None:
        with self._lock:
            self._stand_by()
            self._working += 1
        while run := self._wait_for_job():
            while run:
                self._work(run)
                run = self.take() if self._running and self._threads <= self._size else None

    def _wait_for_job(self) -> Run | None:
        """None means that this thread is to end."""
        with self._lock:
            self._working -= 1
            while self._running and self._threads <= self._size:
                if run := self.take():
                    self._working += 1
                    break
                self._sleep()
            else:
                run = None
                self._threads -= 1
            with contextlib.suppress(RuntimeError):  # no more threads can start
                self._wake_one()
            return run

    def _sleep(self) -> None:
        if not self._one_is_coming and self._should_pause():
            self._one_is_coming = True
            self._changed.wait(_PAUSE)
        else:
            self._sleeping += 1
            self._changed.wait()
        self._stand_by()

    def _stand_by(self) -> None:
        """After a wake-up, wait for as long as another thread keeps up with the instant jobs."""
        seen = None
        while self._working and self.instant and (first := self.oldest()) not in (None, seen):
            seen = first
            self._changed.wait(_PAUSE)
        self._one_is_coming = False

    def _should_pause(self) -> bool:
        submissions, self._submissions = self._submissions, 0
        return self._pacer.should_pause(submissions)


def threads_for(size: int, attempts: AttemptServices) -> ThreadPool:
    pipeline = attempts.pipeline
    return ThreadPool(size, functools.partial(pipeline.run, pipeline.on_this_thread))
