"""Sessions of their own, for locks and notifications."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from mistral_sched.stores.sessions import DedicatedSession, SessionLocks
from mistral_sched.stores.sql.pool import DRIVER_ERRORS, Connection, Pool, Server

LOCK_WAIT = 15
"""Longer waits would mean fewer statements, but an abandoned one keeps its connection."""
PING_AFTER = 60.0
"""A silent session is tested this often, in case its connection has died unnoticed."""


class SqlSession(DedicatedSession):
    def __init__(self, dialect: Server) -> None:
        self._dialect = dialect
        self._pool = Pool(dialect, 1)  # for its watchdog and its fork hooks
        self._conn: Connection | None = None
        self._interrupted = False

    def interrupt(self) -> None:
        self._interrupted = True
        if conn := self._conn:
            conn.interrupt()

    def close(self) -> None:
        conn, self._conn = self._conn, None
        if conn:
            self._pool.release(conn, reusable=False)
            self._pool.close()

    @contextlib.contextmanager
    def _session(self) -> Iterator[Connection]:
        try:
            if (conn := self._conn) is None:
                conn = self._conn = self._pool.acquire()
                conn.keep_alive()  # it connects, and until then there is nothing to interrupt
            if self._interrupted:
                raise ConnectionAbortedError("the session was ended")
            yield conn
        except DRIVER_ERRORS as error:
            raise self._dialect.translate(error, self._conn) from None


class SqlSessionLocks(SqlSession, SessionLocks):
    def keep(self) -> None:
        with self._session() as conn:
            conn.readable(PING_AFTER)  # the server sends unasked only when it ends the session
            conn.execute("SELECT 1")
