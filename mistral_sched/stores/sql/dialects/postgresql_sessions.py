"""What no pooler keeps, because it belongs to a session: locks, LISTEN and prepared statements."""

from __future__ import annotations

import functools
import hashlib
import itertools
import logging
import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mistral_sched.errors import SchedulerError
from mistral_sched.pacing import Pacer
from mistral_sched.stores.sessions import Hint, Notifications, Notifier, SessionLocks
from mistral_sched.stores.sql.dialects.base import Dialect
from mistral_sched.stores.sql.dialects.sessions import LOCK_WAIT, PING_AFTER, SqlSession
from mistral_sched.stores.sql.pool import Connection, Run

LOG = logging.getLogger(__name__)

CHANNEL = "mistral_sched"
_GAPS = (0, 0.002, 0.008)
"""For a lone hint, a stream, and one so dense that the searches would slow its commits."""
_DENSE = 8
"""Hints in the longest gap. For fewer, that gap would only make their jobs late."""
_AGAIN = "+"

# A waiting statement holds a snapshot, which holds back vacuum and CREATE INDEX CONCURRENTLY. So
# the block waits in short steps, and commits after each. Errors are caught in it, so that a wait
# that runs out leaves none in the server's log.
_WAIT = """DO $$ BEGIN FOR step IN 1..{steps} LOOP
    BEGIN
        SET LOCAL lock_timeout = '{milliseconds}ms';
        PERFORM pg_advisory_xact_lock_shared({key});
        RETURN;
    EXCEPTION WHEN lock_not_available THEN NULL; WHEN query_canceled THEN RETURN;
    END;
    {commit}
END LOOP; END $$"""
_STEP = 0.9  # under the default deadlock_timeout, past which log_lock_waits logs a wait
_COMMITS_SINCE = 11_00_00
_ONLY_STEP = 1.8  # where a block cannot commit, and each step costs a statement

_PREPARE_AT, _MAX_PREPARED = 10, 100
_REPLAN_EVERY = 500
_NAMED = re.compile(r"%\((\w+)\)s")


class Prepared:
    """Parsing and planning are a tenth of the time that it takes to store one job."""

    def __init__(self, conn: Connection) -> None:
        self._conn = conn
        self._uses = Counter[str]()
        self._kept: dict[str, str] = {}

    def __call__(self, sql: str) -> str:
        """SQL with the same effect, which is quicker once it has been used often."""
        self._uses[sql] += 1
        if self._uses[sql] == _PREPARE_AT and len(self._kept) < _MAX_PREPARED:
            name, count = f"mistral_sched_{len(self._kept)}", sql.replace("%%", "").count("%s")
            self._conn.send(f"PREPARE {name} AS {numbered(sql, count)}")
            self._kept[sql] = f"EXECUTE {name} ({', '.join(['%s'] * count)})"
        return self._kept.get(sql, sql)

    def with_plan(self, sql: str, values: Any) -> tuple[str, Any]:
        """For a statement that reads jobs. A plan made for a small table must not last long."""
        sql, names = _positional(sql)
        quicker = self(sql)
        if self._uses[sql] % _REPLAN_EVERY == 0:
            quicker = f"DISCARD PLANS; {quicker}"
        return quicker, tuple(map(values.get, names))


@functools.lru_cache(_MAX_PREPARED)
def _positional(sql: str) -> tuple[str, list[str]]:
    return _NAMED.sub("%s", sql), _NAMED.findall(sql)


@functools.lru_cache(256)
def numbered(sql: str, count: int) -> str:
    """With PostgreSQL's own placeholders in place of `%s`."""
    return sql % tuple(f"${place + 1}" for place in range(count))


class AdvisoryLocks(SqlSession, SessionLocks):
    def take(self, name: str) -> bool:
        with self.use() as conn:
            return bool(conn.execute(f"SELECT pg_try_advisory_lock({_key(name)})").scalar())

    def held(self, names: Sequence[str]) -> set[str]:
        tries = ", ".join(f"pg_try_advisory_xact_lock_shared({_key(name)})" for name in names)
        with self.use() as conn:
            free = conn.execute(f"SELECT ARRAY[{tries}]").scalar_one()
        return {name for name, is_free in zip(names, free, strict=True) if not is_free}

    def wait_for_release(self, name: str) -> bool:
        """A block returns nothing. A release at the very end cuts the next wait short instead."""
        with self.use() as conn:
            if conn.raw.info.server_version >= _COMMITS_SINCE:
                steps, step, commit = math.ceil(LOCK_WAIT / _STEP), _STEP, "COMMIT;"
            else:
                steps, step, commit = 1, _ONLY_STEP, ""
            wait = _WAIT.format(
                steps=steps, milliseconds=round(1000 * step), key=_key(name), commit=commit
            )
            began = time.monotonic()
            conn.execute(wait, blocks_for=steps * step)
            return time.monotonic() - began < 0.9 * steps * step


def _key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big") >> 1


class _Stream:
    """One hint, as a process keeps sending it."""

    def __init__(self) -> None:
        self._sent_at, self._step, self._covered = -math.inf, 0, 0
        self._pacer = Pacer(_GAPS[-1], time.monotonic, enough=_DENSE)

    def next_step(self) -> int | None:
        """The place in `_GAPS` of the time that a hint sent now stands for; None to send none."""
        now, gap = time.monotonic(), _GAPS[self._step]
        self._covered += 1
        if now - self._sent_at < gap:
            return None
        in_stream = now - self._sent_at < gap + _GAPS[1]
        self._step = in_stream and 1 + self._pacer.should_pause(self._covered)
        self._sent_at, self._covered = now, 0
        return self._step


class PgNotifier(Notifier):
    """In a stream, one hint stands for all of the next gap: it asks to be reported again then.

    So no hint is left to send later, when the process may have exited.
    """

    def __init__(self, dialect: Dialect, on_own: Run) -> None:
        self.listen = functools.partial(ListenSession, dialect)
        self._on_own = on_own
        self._streams = {hint: _Stream() for hint in Hint}

    def send(self, hint: Hint) -> None:
        if (step := self._streams[hint].next_step()) is None:
            return
        payload = hint.value + _AGAIN * step
        try:
            self._on_own(lambda c: c.send("SELECT pg_notify(%s, %s)", [(CHANNEL, payload)]))
        except (SchedulerError, RuntimeError) as error:  # a connection needs a thread to watch it
            LOG.debug("A hint was lost: %s", error)


class ListenSession(SqlSession, Notifications):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        self._payloads: list[str] | None = None
        self._again: dict[Hint, float] = {}
        """Until when each hint stands for those that are not sent."""

    def receive(self) -> set[Hint]:
        with self.use() as conn:
            if self._payloads is None:
                payloads = self._payloads = []
                if hasattr(conn.raw, "add_notify_handler"):  # psycopg 3
                    conn.raw.add_notify_handler(lambda notice: payloads.append(notice.payload))
                conn.execute(f"LISTEN {CHANNEL}")
                return set(Hint)
            if self._again:
                time.sleep(_GAPS[1])
            elif not conn.readable(PING_AFTER):
                conn.execute("SELECT 1")
            with conn.bounded():
                heard = {*_read(conn), *self._payloads}
            self._payloads.clear()
        now = time.monotonic()
        hints = {hint for hint, until in self._again.items() if until <= now}
        self._again = {hint: until for hint, until in self._again.items() if until > now}
        for hint, (step, gap) in itertools.product(Hint, enumerate(_GAPS)) if heard else ():
            if hint.value + _AGAIN * step in heard:
                hints.add(hint)
                if gap:
                    self._again[hint] = max(self._again.get(hint, 0), now + gap)
        return hints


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
