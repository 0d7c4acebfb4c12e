"""Advisory locks and LISTEN, which need a session to themselves."""

from __future__ import annotations

import functools
import hashlib
import logging
import time
from collections.abc import Sequence

from mistral_sched.errors import SchedulerError
from mistral_sched.stores.sessions import Hint, Notifications, Notifier
from mistral_sched.stores.sql.dialects.base import OnOwnConnection
from mistral_sched.stores.sql.pool import Connection, Server
from mistral_sched.stores.sql.sessions import (
    LOCK_WAIT,
    PING_AFTER,
    SqlSession,
    SqlSessionLocks,
)

LOG = logging.getLogger(__name__)

CHANNEL = "mistral_sched"

# Caught in the block, so that a wait that runs out leaves no error in the server's log.
_WAIT = """DO $$ BEGIN
    SET LOCAL lock_timeout = '{seconds}s';
    PERFORM pg_advisory_xact_lock_shared({key});
EXCEPTION WHEN lock_not_available OR query_canceled THEN NULL;
END $$"""


class _DirectSession(SqlSession):
    def usable(self) -> bool:
        """A pooler reports a made-up process id when a client connects."""
        with self._session() as conn:
            pid = conn.execute("SELECT pg_backend_pid()").scalar()
            return bool(pid == conn.raw.info.backend_pid)


class AdvisoryLocks(_DirectSession, SqlSessionLocks):
    def take(self, name: str) -> bool:
        with self._session() as conn:
            return bool(conn.execute(f"SELECT pg_try_advisory_lock({_key(name)})").scalar())

    def held(self, names: Sequence[str]) -> set[str]:
        tries = ", ".join(f"pg_try_advisory_xact_lock_shared({_key(name)})" for name in names)
        with self._session() as conn:
            free = conn.execute(f"SELECT ARRAY[{tries}]").scalar_one()
        return {name for name, is_free in zip(names, free, strict=True) if not is_free}

    def wait_for_release(self, name: str) -> bool:
        """A block returns nothing. A release at the very end cuts the next wait short instead."""
        with self._session() as conn:
            began = time.monotonic()
            conn.execute(_WAIT.format(seconds=LOCK_WAIT, key=_key(name)), blocks_for=LOCK_WAIT)
            return time.monotonic() - began < 0.9 * LOCK_WAIT


def _key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big") >> 1


class PgNotifier(Notifier):
    def __init__(self, dialect: Server, on_own: OnOwnConnection) -> None:
        self.listen = functools.partial(ListenSession, dialect)
        self._on_own = on_own

    def send(self, hint: Hint) -> None:
        try:
            self._on_own(lambda c: c.send("SELECT pg_notify(%s, %s)", [(CHANNEL, hint.value)]))
        except (SchedulerError, RuntimeError) as error:  # a connection needs a thread to watch it
            LOG.debug("A hint was lost: %s", error)


class ListenSession(_DirectSession, Notifications):
    _payloads: list[str] | None = None

    def receive(self) -> set[Hint]:
        with self._session() as conn:
            if self._payloads is None:
                payloads = self._payloads = []
                if hasattr(conn.raw, "add_notify_handler"):  # psycopg 3
                    conn.raw.add_notify_handler(lambda notice: payloads.append(notice.payload))
                conn.execute(f"LISTEN {CHANNEL}")
                return set(Hint)
            if not conn.readable(PING_AFTER):
                conn.execute("SELECT 1")
            with conn.bounded():
                heard = {*_read(conn), *self._payloads}
            self._payloads.clear()
            return {hint for hint in Hint if hint.value in heard}


def _read(conn: Connection) -> list[str]:
    """Neither driver's way of doing this without blocking works on the other."""
    raw = conn.raw
    try:
        if hasattr(raw, "pgconn"):
            raw.pgconn.consume_input()
            return [notice.extra.decode() for notice in iter(raw.pgconn.notifies, None)]
        raw.poll()
    except raw.Error as error:
        raise ConnectionError(str(error)) from None
    notices, raw.notifies = raw.notifies, []
    return [notice.payload for notice in notices]
