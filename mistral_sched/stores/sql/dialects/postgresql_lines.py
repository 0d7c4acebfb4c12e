"""Advisory locks and LISTEN, which need a session to themselves."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Sequence

from mistral_sched.stores.lines import Hint
from mistral_sched.stores.sql.lines import (
    LOCK_WAIT,
    PING_AFTER,
    SqlNotifications,
    SqlSession,
    SqlSessionLocks,
)
from mistral_sched.stores.sql.pool import Link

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
        with self._session() as link:
            pid = link.execute("SELECT pg_backend_pid()").scalar()
            return bool(pid == link.raw.info.backend_pid)


class AdvisoryLocks(_DirectSession, SqlSessionLocks):
    def take(self, name: str) -> bool:
        with self._session() as link:
            return bool(link.execute(f"SELECT pg_try_advisory_lock({_key(name)})").scalar())

    def held(self, names: Sequence[str]) -> set[str]:
        tries = ", ".join(f"pg_try_advisory_xact_lock_shared({_key(name)})" for name in names)
        with self._session() as link:
            free = link.execute(f"SELECT ARRAY[{tries}]").scalar_one()
        return {name for name, is_free in zip(names, free, strict=True) if not is_free}

    def wait_for_release(self, name: str) -> bool:
        """A block returns nothing. A release at the very end cuts the next wait short instead."""
        with self._session() as link:
            began = time.monotonic()
            link.execute(_WAIT.format(seconds=LOCK_WAIT, key=_key(name)), blocks_for=LOCK_WAIT)
            return time.monotonic() - began < 0.9 * LOCK_WAIT


def _key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big") >> 1


class ListenSession(_DirectSession, SqlNotifications):
    _payloads: list[str] | None = None

    def receive(self) -> set[Hint]:
        with self._session() as link:
            if self._payloads is None:
                payloads = self._payloads = []
                if hasattr(link.raw, "add_notify_handler"):  # psycopg 3
                    link.raw.add_notify_handler(lambda notice: payloads.append(notice.payload))
                link.execute(f"LISTEN {CHANNEL}")
                return set(Hint)
            if not link.readable(PING_AFTER):
                link.execute("SELECT 1")
            with link.bounded():
                heard = {*_read(link), *self._payloads}
            self._payloads.clear()
            return {hint for hint in Hint if hint.value in heard}


def _read(link: Link) -> list[str]:
    """Neither driver's way of doing this without blocking works on the other."""
    raw = link.raw
    try:
        if hasattr(raw, "pgconn"):
            raw.pgconn.consume_input()
            return [notice.extra.decode() for notice in iter(raw.pgconn.notifies, None)]
        raw.poll()
    except raw.Error as error:
        raise ConnectionError(str(error)) from None
    notices, raw.notifies = raw.notifies, []
    return [notice.payload for notice in notices]
