"""Sessions of their own, for locks and notifications."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from mistral_sched.stores.lines import DedicatedSession, Notifications, SessionLocks
from mistral_sched.stores.sql.pool import DRIVER_ERRORS, Link, Pool, Server

LOCK_WAIT = 15
"""Longer waits would mean fewer statements, but a waiting statement holds back vacuum."""
PING_AFTER = 60.0
"""A silent session is tested this often, in case its connection has died unnoticed."""


class SqlSession(DedicatedSession):
    def __init__(self, dialect: Server) -> None:
        self._dialect = dialect
        self._pool = Pool(dialect, 1)  # for its watchdog and its fork hooks
        self._link: Link | None = None
        self._interrupted = False

    def interrupt(self) -> None:
        self._interrupted = True
        if link := self._link:
            link.interrupt()

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            self._pool.release(link, reusable=False)
            self._pool.close()

    @contextlib.contextmanager
    def _session(self) -> Iterator[Link]:
        try:
            if (link := self._link) is None:
                link = self._link = self._pool.acquire()
                link.keep_alive()  # it connects, and until then there is nothing to interrupt
            if self._interrupted:
                raise ConnectionAbortedError("the session was ended")
            yield link
        except DRIVER_ERRORS as error:
            raise self._dialect.translate(error, self._link) from None


class SqlNotifications(SqlSession, Notifications):
    pass


class SqlSessionLocks(SqlSession, SessionLocks):
    def keep(self) -> None:
        with self._session() as link:
            link.readable(PING_AFTER)  # the server sends unasked only when it ends the session
            link.execute("SELECT 1")
