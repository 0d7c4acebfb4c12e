"""The hooks that a database fills in."""

from __future__ import annotations

import abc
import importlib.util
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

import sqlalchemy as sa

from mistral_sched.errors import ConfigError
from mistral_sched.stores.sql.lines import SqlHintLine, SqlLockLine
from mistral_sched.stores.sql.pool import Link, Params, Rows

Expression = sa.ColumnElement[Any]
Query = Any  # a Select; SQLAlchemy 2.0 and 2.1 spell its type differently
Send = Callable[[str, list[tuple[Any, ...]]], object]
"""Runs the driver's own SQL once for each tuple of values."""
Changer = Callable[[Link, Params], Rows]
Inserter = Callable[[Send, list[tuple[Any, ...]]], object]


@dataclass(frozen=True)
class Change:
    """Update, or else delete, the matching rows that nobody has locked, and return them.

    Rows are named by the parameter `ids`, or else are the first `limit` by `order_by`.
    """

    table: sa.Table
    where: Expression
    values: Mapping[str, Any] | None = None
    """A value that reads a column must come before that column's own: MySQL assigns in order."""
    returning: Sequence[Expression] = ()
    """What to return after the id."""
    order_by: Sequence[Expression] | None = None

    def pick(self, dialect: Dialect) -> Query:
        query = sa.select(self.table.c.id).where(self.where)
        if self.order_by is None:
            return query.where(dialect.in_ids(self.table))
        return query.order_by(*self.order_by).limit(sa.bindparam("limit", type_=sa.Integer))

    def write(self) -> sa.Update | sa.Delete:
        if self.values is None:
            return self.table.delete()
        return self.table.update().ordered_values(*self.values.items())


class Dialect(abc.ABC):
    names: ClassVar[tuple[str, ...]]
    """URL schemes. The first is also the name of the extra that installs a driver."""
    drivers: ClassVar[Mapping[str, str]]
    """SQLAlchemy's name and the module of each driver that works, the preferred one first."""
    embedded: ClassVar[bool] = False
    """An embedded database creates its own schema."""
    survives_fork: ClassVar[bool] = True
    atomic_insert: ClassVar[bool] = True
    """Whether a batch of inserts is one statement."""
    on_conflict: ClassVar[str] = "ON CONFLICT (id) DO UPDATE SET"
    hint_line: ClassVar[type[SqlHintLine] | None] = None
    """A dialect that has one also has `notify`."""
    lock_line: ClassVar[type[SqlLockLine] | None] = None

    def __init__(self, url: sa.URL, host: sa.Engine | None, timeout: float) -> None:
        self.timeout = timeout
        self.location = url.set(query={}).render_as_string(hide_password=True)
        url = self._with_driver(url)
        options: dict[str, Any]
        if host is None:
            wanted = self.connect_args(url.get_driver_name())
            options = {"connect_args": {k: v for k, v in wanted.items() if k not in url.query}}
        else:
            options = {"creator": _connector(host)}
        self.engine = sa.create_engine(
            url,
            poolclass=sa.NullPool,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            logging_name="mistral_sched",
            **options,
        )
        logging.getLogger("sqlalchemy.engine.Engine.mistral_sched").addFilter(_is_not_a_row)

    def _with_driver(self, url: sa.URL) -> sa.URL:
        backend, _, named = url.drivername.partition("+")
        if named and named not in self.drivers:
            raise ConfigError(
                f"the {named} driver is not supported; use {' or '.join(self.drivers)}"
            )
        for driver in [named] if named else self.drivers:
            if importlib.util.find_spec(self.drivers[driver]):
                return url.set(drivername=f"{backend}+{driver}")
        raise ConfigError(
            f"no driver for {url.drivername}:// is installed; install the extra "
            f"mistral-sched[{self.names[0]}], and name no driver in the URL"
        )

    # Connections.

    @abc.abstractmethod
    def connect_args(self, driver: str) -> dict[str, Any]: ...

    @abc.abstractmethod
    def fileno(self, raw: Any) -> int | None:
        """The socket of a driver's connection."""

    @abc.abstractmethod
    def set_up(self, link: Link) -> None:
        """Prepare a new connection of ours."""

    @abc.abstractmethod
    def begin(self, link: Link) -> None:
        """Start a transaction whose locks cannot outlast a frozen process for long."""

    @abc.abstractmethod
    def autocommits(self, raw: Any) -> bool:
        """Whether the write just made on a driver's connection is committed already."""

    @abc.abstractmethod
    def is_conflict(self, error: BaseException) -> bool:
        """Whether the database undid the work because of another transaction."""

    @abc.abstractmethod
    def migration_lock(self, link: Link) -> AbstractContextManager[None]:
        """Keep other upgrades out."""

    # Expressions.

    @abc.abstractmethod
    def server_time(self) -> Expression | None:
        """When the statement began, or None if the database has no clock of its own."""

    @abc.abstractmethod
    def epoch(self, column: Expression) -> Expression:
        """A column of naive UTC datetimes, as seconds since the epoch."""

    def same_text(self, column: Expression, value: Expression) -> Expression:
        return column == value

    def in_ids(self, table: sa.Table) -> Expression:
        """Match the parameter `ids`, a list."""
        return table.c.id.in_(sa.bindparam("ids", expanding=True))

    # Statements.

    @abc.abstractmethod
    def changer(self, change: Change) -> Changer: ...

    def write_then_read(self, write: sa.Update, read: Query) -> Callable[[Link, Params], Rows]:
        """Both, in as few statements as possible. The read may not see the write."""

        def run(link: Link, params: Params) -> Rows:
            link.execute(write, params)
            return link.rows(read, params)

        return run

    def inserter(self, table: sa.Table, columns: Sequence[str]) -> Inserter:
        """In the driver's SQL: every job pays for this, and SQLAlchemy would double the cost."""
        dialect = self.engine.dialect
        mark = "?" if dialect.paramstyle == "qmark" else "%s"
        sql = f"{self._insert_into(table, columns)} VALUES ({', '.join([mark] * len(columns))})"
        types = [table.c[name].type for name in columns]
        dates = {
            index: convert
            for index, kind in enumerate(types)
            if isinstance(kind, sa.DateTime)
            and (convert := kind.dialect_impl(dialect).bind_processor(dialect))
        }

        def converted(row: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(dates[i](value) if i in dates else value for i, value in enumerate(row))

        return lambda send, rows: send(sql, list(map(converted, rows)) if dates else rows)

    def _insert_into(self, table: sa.Table, columns: Sequence[str]) -> str:
        quote = self.engine.dialect.identifier_preparer.quote
        return f"INSERT INTO {quote(table.name)} ({', '.join(map(quote, columns))})"

    # Hints.

    def notify(self, link: Link, payload: str) -> None:
        raise NotImplementedError


def _is_not_a_row(record: logging.LogRecord) -> bool:
    """At DEBUG, SQLAlchemy logs the rows that it reads, and ours hold request contexts."""
    return record.levelno > logging.DEBUG


def _connector(host: sa.Engine) -> Callable[[], Any]:
    """Connect as the host's engine does, with its TLS settings and hooks, but outside its pool."""

    def connect() -> Any:
        pooled = host.pool.recreate().connect()
        pooled.detach()
        return pooled.dbapi_connection

    return connect
