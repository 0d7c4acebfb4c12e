"""MySQL and MariaDB."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from mistral_sched.stores.sql.dialects.base import Change, Changer, Dialect, Expression
from mistral_sched.stores.sql.dialects.mysql_lines import NamedLocks
from mistral_sched.stores.sql.pool import MAX_IDLE, Link, Params, Rows

_CONFLICTS = (1020, 1205, 1213)  # row changed, lock wait timeout, deadlock or Galera conflict
_NOT_SUPPORTED = 1235
_MIGRATION_LOCK = "CONCAT('mistral_sched.', MD5(DATABASE()))"
_BY_PRIMARY_KEY = "FORCE INDEX (PRIMARY)"


class MySQL(Dialect):
    names = ("mysql", "mariadb")
    drivers = {"pymysql": "pymysql"}  # noqa: RUF012
    on_conflict = "ON DUPLICATE KEY UPDATE"
    lock_line = NamedLocks

    def connect_args(self, driver: str) -> dict[str, Any]:
        # The read timeout bounds the handshake, which the watchdog cannot see yet.
        return {"connect_timeout": self.timeout, "read_timeout": self.timeout}

    def fileno(self, raw: Any) -> int:
        return int(raw._sock.fileno())  # PyMySQL has no public way

    def set_up(self, link: Link) -> None:
        link.raw._read_timeout = None  # the watchdog takes over
        link.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")  # no gap locks
        if getattr(self.engine.dialect, "is_mariadb", False):
            idle = f"idle_transaction_timeout = {math.ceil(self.timeout)}"
        else:
            idle = f"wait_timeout = {math.ceil(MAX_IDLE + self.timeout)}"
        link.execute(f"SET SESSION innodb_lock_wait_timeout = 1, {idle}")

    def begin(self, link: Link) -> None:
        link.execute("BEGIN")

    def autocommits(self, raw: Any) -> bool:
        return bool(raw.get_autocommit())

    def is_conflict(self, error: BaseException) -> bool:
        return bool(error.args) and error.args[0] in _CONFLICTS

    @contextlib.contextmanager
    def migration_lock(self, link: Link) -> Iterator[None]:
        """The lock goes when the upgrade closes its connection. Galera has no such lock."""
        try:
            while not link.execute(f"SELECT GET_LOCK({_MIGRATION_LOCK}, 60)").scalar():
                pass
        except sa.exc.DBAPIError as error:
            if error.orig is None or error.orig.args[0] != _NOT_SUPPORTED:
                raise
        yield

    def server_time(self) -> Expression:
        return self.epoch(sa.literal_column("UTC_TIMESTAMP(6)"))

    def epoch(self, column: Expression) -> Expression:
        # UNIX_TIMESTAMP() would go through the session's time zone.
        micros = sa.func.timestampdiff(sa.text("MICROSECOND"), sa.text("'1970-01-01'"), column)
        return sa.type_coerce(micros.op("/")(sa.literal_column("1e6")), sa.Double)

    def same_text(self, column: Expression, value: Expression) -> Expression:
        # Collations ignore trailing spaces, if not case. The first test is for the index.
        return sa.and_(column == value, sa.cast(column, sa.BINARY) == sa.cast(value, sa.BINARY))

    def changer(self, change: Change) -> Changer:
        """With no UPDATE ... RETURNING, lock and read the rows as they will be, then write."""
        table, values = change.table, change.values or {}
        after = [values.get(getattr(column, "name", ""), column) for column in change.returning]
        lock = (
            sa.select(table.c.id, *(_as_expression(value).label(None) for value in after))
            .with_hint(table, _BY_PRIMARY_KEY)
            .where(self.in_ids(table), change.where)
            .with_for_update(skip_locked=True)
        )
        write = self._write_by_id(change)

        def by_id(link: Link, params: Params) -> Rows:
            if not params["ids"]:
                return []
            with link.transaction():
                rows = link.rows(lock, params)
                if rows:
                    link.execute(write, {**params, "ids": [row[0] for row in rows]})
            return rows

        if change.order_by is None:
            return by_id
        search = change.pick(self)
        search_on = search.where(table.c.id.not_in(sa.bindparam("seen", expanding=True)))

        def first_few(link: Link, params: Params) -> Rows:
            # Searching takes no locks, and is all that an idle engine pays.
            ids = [row[0] for row in link.rows(search, params)]
            if not ids:
                return []
            rows: list[Sequence[Any]] = []
            seen: list[str] = []
            wanted = params["limit"]
            with link.transaction():
                while True:
                    taken = by_id(link, {**params, "ids": ids})
                    rows += taken
                    if len(ids) < wanted or len(taken) == wanted:
                        return rows
                    # Others have locked or taken some. A short answer must mean "no more".
                    seen += ids
                    wanted -= len(taken)
                    found = link.rows(search_on, {**params, "seen": seen, "limit": wanted})
                    ids = [row[0] for row in found]

        return first_few

    def _write_by_id(self, change: Change) -> sa.Executable:
        """Without the hint a small table is scanned, and the scan waits for others' locks."""
        if change.values is not None:
            return change.write().with_hint(_BY_PRIMARY_KEY).where(self.in_ids(change.table))
        quote = self.engine.dialect.identifier_preparer.quote
        name = quote(change.table.name)
        # A statement that reads only the key may scan it, hint or no hint. So read another column.
        other = quote(next(c.name for c in change.table.c if not c.primary_key))
        delete = (
            f"DELETE {name} FROM {name} {_BY_PRIMARY_KEY} WHERE id IN :ids AND {other} <=> {other}"
        )
        return sa.text(delete).bindparams(sa.bindparam("ids", expanding=True))


def _as_expression(value: Any) -> Expression:
    return value if isinstance(value, sa.ColumnElement) else sa.literal(value)
