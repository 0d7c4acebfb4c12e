"""The threads that run jobs."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence

from mistral_sched.attempts.run import Run


class ThreadPool:
    """A queue, and up to `size` threads that start as they are needed.

    The threads are daemons: a job that never returns must not keep its process from exiting.
    """

    def __init__(self, size: int, work: Callable[[Run], None]) -> None:
        self._work = work
        self._size = size
        self._queue: deque[Run] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._threads = 0
        self._sleeping = 0
        self._running = False

    def start(self) -> None:
        self._running = True
        self.submit([])  # for the jobs that came first

    def stop(self) -> None:
        with self._changed:
            self._running = False
            self._changed.notify_all()

    def resize(self, size: int) -> None:
        """A thread too many ends after its job."""
        with self._changed:
            self._size = size
            self._add_threads(len(self._queue))

    def submit(self, runs: Sequence[Run]) -> None:
        with self._changed:
            self._queue.extend(runs)
            woken = min(len(runs), self._sleeping)
            self._sleeping -= woken
            self._changed.notify(woken)
            self._add_threads((len(runs) if self._threads else len(self._queue)) - woken)

    def _add_threads(self, wanted: int) -> None:
        for _ in range(min(wanted, self._size - self._threads) if self._running else 0):
            name = f"mistral_sched-worker-{self._threads}"
            threading.Thread(target=self._serve, name=name, daemon=True).start()
            self._threads += 1

    def oldest(self) -> Run | None:
        try:
            return self._queue[0]
        except IndexError:
            return None

    def take(self) -> Run | None:
        try:
            return self._queue.popleft()
        except IndexError:
            return None

    def remove(self, run: Run) -> bool:
        """Take a run out of the queue. Return False if a thread has it already."""
        with self._changed:
            # Not deque.remove(), which another thread's pop could upset halfway.
            waiting = list(iter(self.take, None))
            self._queue.extend(other for other in waiting if other is not run)
        return run in waiting

    def run_once(self) -> bool:
        """Run the next job in the calling thread. Return whether there was one."""
        run = self.take()
        if run is not None:
            self._work(run)
        return run is not None

    def _serve(self) -> None:
        while self._running:
            if self._threads > self._size and self._retire():
                return
            if not self.run_once():
                with self._changed:
                    if self._running and not self._queue:
                        self._sleeping += 1
                        self._changed.wait()

    def _retire(self) -> bool:
        with self._changed:
            if self._threads <= self._size:
                return False
            self._threads -= 1
            if self._sleeping:  # in case it was this thread that a job was left for
                self._sleeping -= 1
                self._changed.notify()
            return True
