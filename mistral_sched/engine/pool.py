"""What runs a queue's captured jobs in this process, or in its children."""

from __future__ import annotations

import abc
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence

from mistral_sched.engine.attempt import Attempt
from mistral_sched.pacing import Pacer

_PAUSE = 0.005


class Pool(abc.ABC):
    """Runs attempts, at most `size` at once. The rest wait here."""

    kills = False
    """Whether a job that is told to stop is sure to end soon."""
    instant = False
    """Set while jobs are so short that more threads would only slow them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._queue: deque[Attempt] = deque()
        """Any thread may take from it without the lock."""
        self._lock = threading.Lock()

    def capacity(self) -> int:
        """How many jobs it should hold for now."""
        return self.size

    def time_to_stop(self) -> float:
        """For how long it is worth waiting for the jobs, once they are told to stop."""
        return 0

    def trouble(self) -> str | None:
        return None

    @abc.abstractmethod
    def start(self) -> None: ...

    @abc.abstractmethod
    def stop(self) -> None:
        """Every attempt has ended, though calls that timed out may go on."""

    @abc.abstractmethod
    def submit(self, attempts: Sequence[Attempt]) -> None: ...

    @abc.abstractmethod
    def set_spares(self, count: int) -> None:
        """Run so many more at once, in place of calls that timed out and go on."""

    def oldest(self) -> Attempt | None:
        """The attempt that has waited longest."""
        try:
            return self._queue[0]
        except IndexError:
            return None

    def take(self) -> Attempt | None:
        """Remove an attempt that waits."""
        try:
            return self._queue.popleft()
        except IndexError:
            return None

    def remove(self, attempt: Attempt) -> bool:
        """Remove this attempt. Return False if it no longer waits."""
        with self._lock:
            # Not deque.remove(), which another thread's pop could upset halfway.
            waiting = list(iter(self.take, None))
            self._queue.extend(other for other in waiting if other is not attempt)
        return attempt in waiting


class ThreadPool(Pool):
    """Up to `size` threads, which start as they are needed.

    One thread is woken at a time, and wakes the next if jobs are left. So quick jobs share a
    thread, and slow ones spread out.

    The threads are daemons: a job that never returns must not keep its process from exiting.
    """

    def __init__(self, size: int, work: Callable[[Attempt], None] = Attempt.run) -> None:
        super().__init__(size)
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

    def submit(self, attempts: Sequence[Attempt]) -> None:
        with self._lock:
            self._queue.extend(attempts)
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
        attempt = self.take()
        if attempt is not None:
            self._work(attempt)
        return attempt is not None

    def _serve(self) -> None:
        with self._lock:
            self._stand_by()
            self._working += 1
        while attempt := self._wait_for_job():
            while attempt:
                self._work(attempt)
                attempt = self.take() if self._running and self._threads <= self._size else None

    def _wait_for_job(self) -> Attempt | None:
        """None means that this thread is to end."""
        with self._lock:
            self._working -= 1
            while self._running and self._threads <= self._size:
                if attempt := self.take():
                    self._working += 1
                    break
                self._sleep()
            else:
                attempt = None
                self._threads -= 1
            with contextlib.suppress(RuntimeError):  # no more threads can start
                self._wake_one()
            return attempt

    def _sleep(self) -> None:
        pause = False
        if not self._one_is_coming:
            pause, self._submissions = self._pacer.should_pause(self._submissions), 0
        if pause:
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
