"""Dedicated sessions, on which a thread waits for a notification or a lock."""

from __future__ import annotations

import abc
import enum
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from mistral_sched.errors import SchedulerError
from mistral_sched.loop import Loop

NEW_FOR = 0.1


class Hint(enum.Enum):
    """A notification to the engines. Losing or doubling one costs only time."""

    JOBS = "jobs"
    """There are jobs with no owner."""
    NEW_JOBS = "new-jobs"
    """As JOBS, but none has been due for longer than `NEW_FOR`, which narrows the search."""
    NODES = "nodes"
    """An engine came or went, or a queue was paused or resumed."""
    CANCEL = "cancel"
    """A running job was cancelled."""
    LIMITS = "limits"
    """Jobs that wait for a limit may be free to start."""
    ENDED = "ended"
    """A job that leaves a record has ended, or failed."""


class DedicatedSession(abc.ABC):
    """One session, for one thread. It connects on first use, and is useless once it has raised."""

    @abc.abstractmethod
    def usable(self) -> bool:
        """False if this deployment does not keep sessions apart, as behind a connection pooler."""

    @abc.abstractmethod
    def interrupt(self) -> None:
        """Make the call in progress fail, and every later one. Any thread may do this."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Notifications(DedicatedSession):
    @abc.abstractmethod
    def receive(self) -> set[Hint]:
        """Wait a while for hints. The first call subscribes, and reports that any may be missed."""


class SessionLocks(DedicatedSession):
    """Locks that the store frees when their holder's connection ends."""

    @abc.abstractmethod
    def take(self, name: str) -> bool:
        """Take a lock if it is free."""

    @abc.abstractmethod
    def keep(self) -> None:
        """Wait a while, and raise as soon as the session is lost."""

    @abc.abstractmethod
    def held(self, names: Sequence[str]) -> set[str]:
        """Which of the locks another session holds."""

    @abc.abstractmethod
    def wait_for_release(self, name: str) -> bool:
        """Wait a while for a lock to be free. Return whether it may be."""


L = TypeVar("L", bound=DedicatedSession)


class SessionLoop(Loop, Generic[L]):
    """A loop that blocks on a session. It opens another after an error, and stops at once."""

    blocks = True

    def __init__(self, open_line: Callable[[], L]) -> None:
        super().__init__()
        self._open_line = open_line
        self._guard = threading.Lock()
        self._line: L | None = None
        self._disconnected = False

    @abc.abstractmethod
    def use(self, line: L) -> float | None:
        """As `run_once`."""

    def line_closed(self, *, lost: bool) -> None:
        """The session was lost, or else we disconnected."""

    def run_once(self) -> float | None:
        with self._guard:
            if self.stopping:
                return None
            line = self._line = self._line or self._open_line()
        try:
            return self.use(line)
        except SchedulerError:
            lost = not self._disconnected
            self.finish()
            self.line_closed(lost=lost)
            if lost:
                raise
            return 0

    def disconnect(self) -> None:
        with self._guard:
            if self._line is not None:
                self._disconnected = True
                self._line.interrupt()

    hang_up = disconnect  # its released name

    def stop(self) -> None:
        super().stop()
        self.disconnect()

    def finish(self) -> None:
        with self._guard:
            line, self._line, self._disconnected = self._line, None, False
        if line is not None:
            line.close()


# The released names.
Line = DedicatedSession
HintLine = Notifications
LockLine = SessionLocks
LineLoop = SessionLoop
