"""Writes in the caller's transaction, and notices when it has committed.

SQLAlchemy has no event for that. A Connection's `commit` fires before the commit, and a
Session's `after_commit` also fires for savepoints and inside an outer transaction. So we note
the first, and a thread of ours sees the transaction end.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from mistral_sched.forking import ForkAware
from mistral_sched.pacing import Pacer
from mistral_sched.records import NewJob
from mistral_sched.stores.base import Session
from mistral_sched.stores.sql.database import off_loop
from mistral_sched.stores.sql.dialects.base import Dialect
from mistral_sched.stores.sql.sessions import Joined, Sessions

LOG = logging.getLogger(__name__)

_THREAD = "mistral_sched-commits"
_LINGER = 0.1
_CATCH_UP = 1.0
_STREAM_PAUSE = 0.015
"""In a stream of commits, the jobs of so many seconds share one capture."""
_MIN_PAUSE, _MAX_PAUSE = 0.0002, 0.005


@dataclass(eq=False)
class _Written:
    jobs: list[NewJob] = field(default_factory=list)
    callbacks: list[Callable[[], None]] = field(default_factory=list)


class CallerTransactions(ForkAware):
    def __init__(self, dialect: Dialect, sessions: Sessions) -> None:
        self.sessions = sessions
        self._dialect = dialect
        self._after_fork_in_child()
        self._watch_forks()

    def _after_fork_in_child(self) -> None:
        self._changed = threading.Condition()
        self._hooked: weakref.WeakSet[sa.Connection] = weakref.WeakSet()
        # A transaction that rolls back is simply forgotten.
        self._open: weakref.WeakKeyDictionary[Any, _Written] = weakref.WeakKeyDictionary()
        self._committing: list[tuple[sa.Transaction, _Written]] = []
        self._watched = False

    def note(
        self, joined: Joined, jobs: Sequence[NewJob], after_commit: Callable[[], None]
    ) -> None:
        """Remember jobs that were just written."""
        connection = joined.connection
        if self._dialect.autocommits(connection.connection):
            off_loop(after_commit)
            return
        if jobs:
            joined.note_write()
        with self._changed:
            written = self._open.setdefault(connection.get_transaction(), _Written())
            written.jobs += jobs
            written.callbacks.append(after_commit)
            if connection not in self._hooked:
                self._hooked.add(connection)
                sa.event.listen(connection, "commit", self._on_commit)
                sa.event.listen(connection, "commit_twophase", self._on_commit)

    def uncommitted(self, session: Session) -> list[NewJob]:
        """The jobs written in the session's transaction, including any a savepoint has undone."""
        if not self._open:
            return []
        transaction = self.sessions.connection_of(session).get_transaction()
        with self._changed:
            written = self._open.get(transaction) if transaction else None
        return written.jobs if written else []

    def catch_up(self) -> None:
        """Give the callbacks of ended transactions a moment, so that callers read their effects."""
        if self._committing and threading.current_thread().name != _THREAD:
            off_loop(self._wait_for_ended)

    def _wait_for_ended(self) -> None:
        with self._changed:
            ended = [entry for entry in self._committing if not entry[0].is_active]
            self._changed.wait_for(
                lambda: not any(entry in self._committing for entry in ended), _CATCH_UP
            )

    def _on_commit(self, connection: sa.Connection, *_: object) -> None:
        transaction = connection.get_transaction()
        with self._changed:
            if transaction is None or transaction not in self._open:
                return
            self._committing.append((transaction, self._open.pop(transaction)))
            self._changed.notify_all()
            if not self._watched:
                # Not a daemon, so that a script's last commit is still announced. If no thread
                # can start, the commit must go on all the same: the poller finds the jobs.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(target=self._watch, name=_THREAD, daemon=False).start()
                    self._watched = True

    def _watch(self) -> None:
        pause, pacer = _MIN_PAUSE, Pacer(_STREAM_PAUSE)
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._committing, _LINGER):
                    self._watched = False
                    return
                ended = [entry for entry in self._committing if not entry[0].is_active]
            for _, written in ended:
                for callback in written.callbacks:
                    try:
                        callback()
                    except Exception:
                        LOG.exception("Committed jobs were left for the poller")
            if ended:
                with self._changed:
                    for entry in ended:
                        self._committing.remove(entry)
                    self._changed.notify_all()
                pause = _MIN_PAUSE
                if pacer.should_pause(len(ended)):
                    time.sleep(pacer.pause)
            else:
                time.sleep(pause)
                pause = min(pause * 1.25, _MAX_PAUSE)
