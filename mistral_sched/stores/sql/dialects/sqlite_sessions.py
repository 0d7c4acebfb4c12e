"""SQLite's notifications and session locks, which are named pipes.

Each engine reads hints from a pipe of its own. Its lock is another, which it keeps open and never
writes to: a peer that waits to read it is woken, by the end of the file, when the engine dies.
"""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import selectors
import socket
import threading
import uuid
from collections.abc import Sequence
from typing import Protocol

import sqlalchemy as sa

from mistral_sched.errors import SchedulerError, StoreUnavailable
from mistral_sched.forking import ForkAware
from mistral_sched.stores.sessions import Hint, Notifications, Notifier
from mistral_sched.stores.sql.dialects.sqlite_pipes import PipeFolder
from mistral_sched.stores.sql.pool import Server
from mistral_sched.stores.sql.schema import nodes
from mistral_sched.stores.sql.sessions import PING_AFTER, SqlSession, SqlSessionLocks

LOG = logging.getLogger(__name__)

_HINTS, _LOCK = ".hints", ".lock"
_READ_SIZE = 65536
_MAYBE_FULL = 4000
"""In bytes. The smallest pipe holds a little more, and a full one drops hints."""


class ServerWithPipes(Server, Protocol):
    pipes: PipeFolder


class PipeNotifier(Notifier):
    def __init__(self, dialect: ServerWithPipes) -> None:
        self.listen = functools.partial(PipeNotifications, dialect)
        self._folder = dialect.pipes

    def send(self, hint: Hint) -> None:
        self._folder.broadcast(_HINTS, f"{hint.value}\n".encode())


class _PipeSession(SqlSession, ForkAware):
    """It may own one pipe, which it removes when it is closed."""

    def __init__(self, dialect: ServerWithPipes) -> None:
        super().__init__(dialect)
        self._folder = dialect.pipes
        self._name: str | None = None
        self._pipe: io.FileIO | None = None
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._opening = threading.Lock()
        self._watch_forks()

    def usable(self) -> bool:
        probe = f"probe-{uuid.uuid4().hex}{_HINTS}"  # if we die, peers clear it as a hint pipe
        try:
            self._folder.create(probe).close()
        except OSError as error:
            LOG.info("Cannot make a pipe in %s: %s", self._folder.path, error)
            return False
        self._folder.remove(probe)
        return True

    def interrupt(self) -> None:
        self._interrupted = True
        with contextlib.suppress(OSError):  # it is closed
            self._wake_writer.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        name, self._name = self._name, None
        if name:
            self._folder.remove(name)
        self._close_files()
        super().close()

    def _own(self, name: str) -> bool:
        """Make our pipe, unless it is there. Return whether it is new."""
        if self._pipe and self._folder.has(name):
            return False
        with contextlib.suppress(OSError), self._opening:  # heartbeats serve until the next try
            old, self._pipe, self._name = self._pipe, self._folder.create(name), name
            if old:  # somebody removed it
                old.close()
            return True
        return False

    def _wait(self, pipe: io.FileIO | None = None) -> bool:
        """Wait a while for the pipe to be readable."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._wake_reader, selectors.EVENT_READ)
            if pipe:
                selector.register(pipe, selectors.EVENT_READ)
            ready = not self._interrupted and selector.select(PING_AFTER)
        self._check_interrupt()
        return bool(ready)

    def _check_interrupt(self) -> None:
        if self._interrupted:
            raise StoreUnavailable("the session was ended")

    def _remove_dead_hint_pipes(self) -> None:
        for name in filter(self._folder.lacks_reader, self._folder.names(_HINTS)):
            self._folder.remove(name)

    def _close_files(self) -> None:
        for file in (self._pipe, self._wake_reader, self._wake_writer):
            if file:
                file.close()

    def _before_fork(self) -> None:
        self._opening.acquire()  # or the child could get a pipe that it does not know of

    def _after_fork_in_parent(self) -> None:
        self._opening.release()

    def _after_fork_in_child(self) -> None:
        """The pipe stays the parent's, and must end with it."""
        self._opening = threading.Lock()
        self._name, self._interrupted = None, True
        self._close_files()


class PipeNotifications(_PipeSession, Notifications):
    def receive(self) -> set[Hint]:
        self._check_interrupt()
        if self._own(self._name or f"{uuid.uuid4().hex}{_HINTS}"):
            self._remove_dead_hint_pipes()
            return set(Hint)
        if not (self._wait(self._pipe) and self._pipe):
            return set()
        received = self._pipe.read(_READ_SIZE) or b""
        if len(received) >= _MAYBE_FULL:
            return set(Hint)
        payloads = received.split()
        return {hint for hint in Hint if hint.value.encode() in payloads}

    def close(self) -> None:
        self._remove_dead_hint_pipes()
        super().close()


class PipeLocks(_PipeSession, SqlSessionLocks):
    """A lock whose pipe is missing counts as held: removing the folder must evict nobody."""

    _lock_name = ""

    def take(self, name: str) -> bool:
        self._check_interrupt()
        self._lock_name = name + _LOCK
        if self._folder.has(self._lock_name) and not self._folder.lacks_writer(self._lock_name):
            return False
        self._own(self._lock_name)
        return True

    def keep(self) -> None:
        self._remove_dead_locks()
        self._wait()
        self._own(self._lock_name)

    def held(self, names: Sequence[str]) -> set[str]:
        self._check_interrupt()
        return {name for name in names if not self._folder.lacks_writer(name + _LOCK)}

    def wait_for_release(self, name: str) -> bool:
        self._check_interrupt()
        try:
            pipe = self._folder.reader(name + _LOCK)
        except OSError:
            return self._wait()
        with pipe:
            return pipe.read(_READ_SIZE) == b"" or self._wait(pipe)

    def close(self) -> None:
        """The watcher's session is closed when the peer that it watched has been evicted."""
        self._remove_dead_hint_pipes()
        self._remove_dead_locks()
        super().close()

    def _remove_dead_locks(self) -> None:
        """A dead engine's pipe is how peers know that it is dead, so it stays until eviction."""
        if dead := set(filter(self._folder.lacks_writer, self._folder.names(_LOCK))):
            roster = _Roster(self._dialect)
            with contextlib.suppress(SchedulerError), contextlib.closing(roster):
                for name in dead - {node_id + _LOCK for node_id in roster.ids()}:
                    self._folder.remove(name)


class _Roster(SqlSession):
    def usable(self) -> bool:
        return True

    def ids(self) -> list[str]:
        with self._session() as conn:
            return [row[0] for row in conn.rows(sa.select(nodes.c.id))]
