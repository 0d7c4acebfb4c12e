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
    MANY_SOON = "many-soon"
    """More jobs with no owner are due soon than one engine has room for."""
    ARRIVED = "arrived"
    """As NEW_JOBS, but only the engine whose turn it is need look at once."""
    DUE_SOON = "due-soon"
    """Jobs with no owner are due soon. Only the engine whose turn it is need look at once."""
    NODES = "nodes"
    """An engine came or went, or a queue was paused or resumed."""
    CANCEL = "cancel"
    """A running job was cancelled."""
    HELD = "held"
    """A job with a limit is held until it is due, which is soon."""
    PARENTS = "parents"
    """A job that waits for its children may have to fail, or go on."""
    EXPIRING = "expiring"
    """A job that waits will expire soon."""
    ENDED = "ended"
    """A job has left a record."""
    FAILED = "failed"
    """A job that would have left a record is kept as failed."""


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


class Notifier:
    """Passes hints between processes. This one passes none, so heartbeats must find new jobs."""

    listen: Callable[[], Notifications] | None = None
    """Opens a session that receives them."""

    def send(self, hint: Hint) -> None:
        """Never raises."""

    def close(self) -> None:
        """Drop any idle connection of its own. `Store.close` calls this."""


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


S = TypeVar("S", bound=DedicatedSession)


class SessionLoop(Loop, Generic[S]):
    """A loop that blocks on a session. It opens another after an error, and stops at once."""

    blocks = True

    def __init__(self, open_session: Callable[[], S]) -> None:
        super().__init__()
        self._open_session = open_session
        self._guard = threading.Lock()
        self._session: S | None = None
        self._disconnected = False

    @abc.abstractmethod
    def use(self, session: S) -> float | None:
        """As `run_once`."""

    def session_closed(self, *, lost: bool) -> None:
        """The session was lost, or else we disconnected."""

    def run_once(self) -> float | None:
        with self._guard:
            if self.stopping:
                return None
            session = self._session = self._session or self._open_session()
        try:
            return self.use(session)
        except SchedulerError:
            lost = not self._disconnected
            self.finish()
            self.session_closed(lost=lost)
            if lost:
                raise
            return 0

    def disconnect(self) -> None:
        with self._guard:
            if self._session is not None:
                self._disconnected = True
                self._session.interrupt()

    def stop(self) -> None:
        super().stop()
        self.disconnect()

    def finish(self) -> None:
        with self._guard:
            session, self._session, self._disconnected = self._session, None, False
        if session is not None:
            session.close()
