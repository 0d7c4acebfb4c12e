"""What runs a queue's captured jobs in this process, or in its children."""

from __future__ import annotations

import abc
import threading
from collections import deque
from collections.abc import Sequence

from mistral_sched.attempts.run import Run


class Pool(abc.ABC):
    """Passes each run through the pipeline, at most `size` at once. The rest wait here."""

    kills = False
    """Whether a job that is told to stop is sure to end soon."""
    instant = False
    """Set while jobs are so short that more threads would only slow them."""

    def __init__(self, size: int) -> None:
        self.size = size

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
    def submit(self, runs: Sequence[Run]) -> None: ...

    @abc.abstractmethod
    def set_spares(self, count: int) -> None:
        """Run so many more at once, in place of calls that timed out and go on."""

    @abc.abstractmethod
    def oldest(self) -> Run | None:
        """The run that has waited longest."""

    @abc.abstractmethod
    def take(self) -> Run | None:
        """Remove a run that waits."""

    @abc.abstractmethod
    def remove(self, run: Run) -> bool:
        """Remove this run. Return False if it no longer waits."""


class RunQueue:
    """Runs that wait, in order. Any thread may use it, and taking needs no lock."""

    def __init__(self) -> None:
        self._queue: deque[Run] = deque()
        self._lock = threading.Lock()

    def append(self, run: Run) -> None:
        with self._lock:
            self._queue.append(run)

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
        with self._lock:
            # Not deque.remove(), which another thread's pop could upset halfway.
            waiting = list(iter(self.take, None))
            self._queue.extend(other for other in waiting if other is not run)
        return run in waiting
