"""PostgreSQL. Nothing here depends on session state, so it works behind PgBouncer."""

from __future__ import annotations

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from mistral_sched.errors import ConfigError
from mistral_sched.records import Secret
from mistral_sched.stores.sql.dialects.base import (
    Change,
    Changer,
    Dialect,
    Expression,
    Inserter,
    Query,
    Send,
)
from mistral_sched.stores.sql.dialects.postgresql_lines import CHANNEL, AdvisoryLocks, Notifications
from mistral_sched.stores.sql.pool import Link, Params, Rows

_MIGRATION_LOCK = 0x6D5F7363686564  # "m_sched"
_CONFLICTS = ("40001", "40P01", "55P03")  # serialization failure, deadlock, lock timeout

_to_json = json.JSONEncoder(
    separators=(",", ":"), ensure_ascii=False, check_circular=False, default=datetime.isoformat
).encode


class _IdList(sa.TypeDecorator[Sequence[str]]):
    """A list sent as one array literal, which is far cheaper to send and parse than its items."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Sequence[str] | None, dialect: sa.Dialect) -> str:
        return "{" + _to_json(value)[1:-1] + "}"


class PostgreSQL(Dialect):
    names = ("postgresql",)
    drivers = {"psycopg2": "psycopg2", "psycopg": "psycopg"}  # noqa: RUF012
    hint_line = Notifications
    lock_line = AdvisoryLocks

    def __init__(self, url: sa.URL, host: sa.Engine | None, timeout: float) -> None:
        super().__init__(url, host, timeout)
        _refuse_to_block_eventlet(self.engine.dialect.driver)

    def connect_args(self, driver: str) -> dict[str, Any]:
        return {"connect_timeout": math.ceil(self.timeout), "application_name": "mistral_sched"}

    def fileno(self, raw: Any) -> int:
        return int(raw.fileno())

    def set_up(self, link: Link) -> None:
        raw = link.raw
        if hasattr(raw, "prepare_threshold"):
            raw.prepare_threshold = None  # a plan kept from an empty table goes bad in a burst

    def begin(self, link: Link) -> None:
        link.execute("BEGIN")
        limit = math.ceil(self.timeout * 1000)
        link.execute(f"SET LOCAL idle_in_transaction_session_timeout = {limit}")

    def autocommits(self, raw: Any) -> bool:
        return bool(raw.autocommit)

    def is_conflict(self, error: BaseException) -> bool:
        return (getattr(error, "pgcode", None) or getattr(error, "sqlstate", None)) in _CONFLICTS

    @contextlib.contextmanager
    def migration_lock(self, link: Link) -> Iterator[None]:
        link.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        link.execute(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
        yield
        link.execute("COMMIT")

    def server_time(self) -> Expression:
        return self.epoch(sa.func.statement_timestamp())

    def epoch(self, column: Expression) -> Expression:
        return sa.func.date_part(sa.literal_column("'epoch'"), column, type_=sa.Double)

    def in_ids(self, table: sa.Table) -> Expression:
        # The subquery hides the list's length from the planner, which then always uses the index.
        array = postgresql.ARRAY(sa.Text)
        ids = sa.select(sa.cast(sa.bindparam("ids", type_=_IdList), array)).scalar_subquery()
        return table.c.id == sa.any_(sa.cast(ids, array))

    def changer(self, change: Change) -> Changer:
        # ARRAY() runs its subquery exactly once; IN (...) may run it again, past its LIMIT.
        picked = change.pick(self).with_for_update(skip_locked=True).correlate(None)
        key = change.table.c.id
        statement = (
            change.write()
            .where(key == sa.any_(sa.func.array(picked.scalar_subquery())))
            .returning(key, *change.returning)
        )
        return lambda link, params: link.rows(statement, params)

    def write_then_read(self, write: sa.Update, read: Query) -> Callable[[Link, Params], Rows]:
        statement = read.add_cte(write.cte("written"))
        return lambda link, params: link.rows(statement, params)

    def inserter(self, table: sa.Table, columns: Sequence[str]) -> Inserter:
        """What rows share is sent once, and the rest as one JSON document: cheap to parse."""
        insert_one, into = super().inserter(table, columns), self._insert_into(table, columns)
        types = [_uncollated(table.c[name].type).compile(self.engine.dialect) for name in columns]

        def insert(send: Send, rows: list[tuple[Any, ...]]) -> object:
            if len(rows) == 1:
                return insert_one(send, rows)
            fields, shared = [], []
            varying: list[tuple[Any, ...]] = []
            for kind, values in zip(types, zip(*rows, strict=True), strict=True):
                if values[0] == values[-1] and values.count(values[0]) == len(values):
                    fields.append(f"%s::{kind}")
                    shared.append(values[0])
                else:
                    fields.append(f"(r ->> {len(varying)})::{kind}")
                    varying.append(values)
            sql = f"{into} SELECT {', '.join(fields)} FROM jsonb_array_elements(%s::jsonb) AS r"
            return send(sql, [(*shared, Secret(_to_json(list(zip(*varying, strict=True)))))])

        return insert

    def notify(self, link: Link, payload: str) -> None:
        link.execute(sa.select(sa.func.pg_notify(CHANNEL, payload)))


def _refuse_to_block_eventlet(driver: str) -> None:
    """Both drivers wait in C unless told not to. One wait on a lock would freeze the process."""
    eventlet = sys.modules.get("eventlet")
    if eventlet is None or not eventlet.patcher.is_monkey_patched("thread"):
        return
    if driver == "psycopg2":
        yields = sys.modules["psycopg2.extensions"].get_wait_callback() is not None
        remedy = "pass psycopg=True to eventlet.monkey_patch()"
    else:
        yields = sys.modules["psycopg.waiting"].wait.__name__ != "wait_c"
        remedy = "set PSYCOPG_WAIT_FUNC=wait_select in the environment, or use psycopg2"
    if not yields:
        raise ConfigError(f"{driver} would block all of eventlet's green threads; {remedy}")


def _uncollated(column_type: sa.types.TypeEngine[Any]) -> sa.types.TypeEngine[Any]:
    """Text is cast to plain text: a cast to varchar(n) would cut it short without a word."""
    return sa.Text() if isinstance(column_type, sa.String) else column_type
