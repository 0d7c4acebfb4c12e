"""The hooks that a database fills in."""

from __future__ import annotations

import abc
import functools
import importlib.util
import logging
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import sqlalchemy as sa

from mistral_sched.errors import ConfigError, InvalidJob, SchedulerError, StoreUnavailable
from mistral_sched.stores.sessions import Notifier, SessionLocks
from mistral_sched.stores.sql.dialects.faults import Fault
from mistral_sched.stores.sql.pool import AnyConnection, Connection, Params, Rows
from mistral_sched.stores.sql.schema import MISTRAL_SCHEMA, MISTRAL_TABLES

Expression = sa.ColumnElement[Any]
Query = Any  # a Select; SQLAlchemy 2.0 and 2.1 spell its type differently
Statement = Callable[[AnyConnection, Params], Rows]
"""One that is ready to run. On some databases it is several."""
Inserter = Callable[[AnyConnection, Sequence[Sequence[Any]]], object]
"""Is given the values of each column."""
DeleteInto = Callable[[AnyConnection, Params, Sequence[tuple[Any, ...]]], Rows]
ChangeAndAdd = Callable[[AnyConnection, Params, Mapping[str, tuple[Any, ...]]], Rows]
OnOwnConnection = Callable[[Callable[[Connection], Any]], Any]
GroupsOf = Callable[[Expression], list[Query]]
"""Given a name, a query for each group of its rows. It selects their ids, in order."""

LIMIT = sa.bindparam("limit", type_=sa.Integer)
MAX_PADDED = 256


def force_index(query: Query, table: sa.FromClause, index: str) -> Query:
    """Without a hint, MariaDB may use only an index's first column, and read all before a span.

    SQLite, which seldom has statistics, may choose the wrong index.
    """
    for dialect in ("mysql", "mariadb"):
        query = query.with_hint(table, f"FORCE INDEX ({index})", dialect)
    return query if index == "PRIMARY" else query.with_hint(table, f"INDEXED BY {index}", "sqlite")


@functools.lru_cache(256)
def numbered(sql: str, count: int) -> str:
    """With PostgreSQL's own placeholders in place of `%s`."""
    return sql % tuple(f"${place + 1}" for place in range(count))


def padded(count: int) -> int:
    """The size of statement to use for so many values. Few sizes mean few statements to build."""
    return next(size for size in (1, 4, 16, 64, MAX_PADDED) if size >= count)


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
    index: str | None = None
    """The one to search."""
    wait: bool = False
    """Wait for a locked row. Only such a change can run in a caller's transaction."""

    def pick(self, dialect: Dialect) -> Query:
        query = sa.select(self.table.c.id).where(self.where)
        if self.order_by is None:
            return query.where(dialect.in_ids(self.table))
        if self.index:
            query = force_index(query, self.table, self.index)
        return query.order_by(*self.order_by).limit(LIMIT)

    def write(self) -> sa.Update | sa.Delete:
        if self.values is None:
            return self.table.delete()
        return self.table.update().ordered_values(*self.values.items())


class Dialect(abc.ABC):
    names: ClassVar[tuple[str, ...]]
    """URL schemes. The first is also the name of the extra that installs a driver."""
    drivers: ClassVar[Mapping[str, str]]
    """SQLAlchemy's name and the module of each driver that works, the preferred one first."""
    async_drivers: ClassVar[tuple[str, ...]] = ()
    """These work in callers' sessions. In a URL, they stand for the preferred driver."""
    embedded: ClassVar[bool] = False
    """An embedded database creates its own schema."""
    survives_fork: ClassVar[bool] = True
    atomic_insert: ClassVar[bool] = True
    """Whether a batch of inserts is one statement."""
    writers_retry_within: ClassVar[float] = 0
    """Where writers poll for a lock, and form no queue, it must stay free for this long."""
    chains_writes: ClassVar[bool] = False
    """Whether it has `delete_into` and `change_and_add`."""
    on_conflict: ClassVar[str] = "ON CONFLICT (id) DO UPDATE SET"
    max_by_id: ClassVar[int] = MAX_PADDED
    """How many rows `by_id` can serve in one statement."""
    session_locks: Callable[[], SessionLocks] | None = None
    priority_index: ClassVar[str] = "scheduled_jobs_priority"
    blocked_index: ClassVar[str] = "scheduled_jobs_blocked"
    """It has a key's held jobs in order, even those that are due together."""
    placeholder: ClassVar[str] = "%s"
    text_from_hex: ClassVar[str | None] = None
    """SQL that turns a parameter, UTF-8 in hex, into text: for a connection of any charset."""
    max_statement: float = math.inf
    """In bytes. It is known once a connection has been set up."""
    follow_indexes = ""
    """SQL, up to a semicolon, that stands in for `force_index` until the transaction ends."""
    schema: str | None = None
    """The option of that name."""

    def __init__(self, url: sa.URL, host: sa.Engine | None, timeout: float) -> None:
        self.timeout = timeout
        self.connect_timeout = timeout
        self.own_addresses: set[Hashable] = set()
        self.after_work: Callable[[Connection], None] = lambda _: None
        """Does any upkeep, on a connection whose work is committed."""
        self.cached: Callable[..., Any] = functools.lru_cache(1024)(lambda f, *a: f(self, *a))
        """Calls `build(self, *shape)` once. Building a statement costs more than running it."""
        self.location = url.set(query={}).render_as_string(hide_password=True)
        if host is not None and host.dialect.is_async:  # it can connect only on its event loop
            host = None
        if host is not None:  # SQLAlchemy's default driver need not be ours
            url = url.set(drivername=f"{url.get_backend_name()}+{host.dialect.driver}")
        url = self._with_driver(url)
        options: dict[str, Any]
        if host is None:
            wanted = self.connect_args(url.get_driver_name())
            options = {"connect_args": {k: v for k, v in wanted.items() if k not in url.query}}
        else:
            options = {"creator": lambda: self._connect_as(host)}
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
        if named in self.async_drivers:
            url, named = self._for_sync_driver(url), ""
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

    def _for_sync_driver(self, url: sa.URL) -> sa.URL:
        return url

    # Connections.

    def _connect_as(self, host: sa.Engine) -> Any:
        """Connect as the host's engine does, with its TLS settings and hooks, outside its pool."""
        pooled = host.pool.recreate().connect()
        pooled.detach()
        pooled.commit()  # what its hooks have set would be lost when autocommit is turned on
        return pooled.dbapi_connection

    @abc.abstractmethod
    def connect_args(self, driver: str) -> dict[str, Any]: ...

    @abc.abstractmethod
    def fileno(self, raw: Any) -> int | None:
        """The socket of a driver's connection."""

    @abc.abstractmethod
    def set_up(self, conn: Connection) -> None:
        """Prepare a new connection of ours."""

    @abc.abstractmethod
    def begin(self, conn: Connection) -> None:
        """Start a transaction whose locks cannot outlast a frozen process for long."""

    @abc.abstractmethod
    def is_conflict(self, error: BaseException) -> bool:
        """Whether the database undid the work because of another transaction."""

    @abc.abstractmethod
    def permanent_fault(self, error: BaseException) -> Fault | None:
        """What a driver's error means, if it will not pass by itself."""

    def translate(self, error: Exception, conn: Connection | None) -> SchedulerError:
        cause = getattr(error, "orig", error)
        # Only the first line: the later ones may quote the statement's values.
        reason = str(cause).strip().partition("\n")[0][:300]
        if conn is not None and conn.timed_out:
            reason = f"no answer in {self.timeout:g} s (store_timeout)"
        if password := self.engine.url.password:
            reason = reason.replace(password, "***")
        if isinstance(error, sa.exc.DataError | UnicodeError):
            return InvalidJob(f"the database cannot hold the job: {reason}")
        problem = f"cannot use {self.location}: {reason}"
        if fault := self.permanent_fault(cause):
            return fault.error(f"{problem}; {fault.remedy}")
        return StoreUnavailable(problem)

    def version_note(self) -> str | None:
        return None

    def warnings(self, conn: Connection) -> list[str]:
        return []

    def check_size(self, row: Iterable[object]) -> None:  # noqa: B027
        """Raise InvalidJob if no statement can carry the row."""

    def notifier(self, on_own: OnOwnConnection) -> Notifier:
        return Notifier()

    # The option `schema`. Statements name it, because no search path holds behind a pooler.

    def schema_for(self, table: str) -> str | None:
        """None leaves the table to the search path."""
        return None if table in MISTRAL_TABLES else self.schema

    def qualified(self, table: sa.Table, schema: str | None = None) -> str:
        """The table's name, for SQL that SQLAlchemy does not write."""
        quote = self.engine.dialect.identifier_preparer.quote
        schema = schema or self.schema_for(table.name)
        return quote(table.name) if schema is None else f"{quote(schema)}.{quote(table.name)}"

    def placed(self, table: sa.Table) -> sa.Table:
        """The table to build statements from. One of Mistral's is kept out of our schema."""
        if self.schema is None or table.name not in MISTRAL_TABLES:
            return table
        return table.to_metadata(sa.MetaData(), schema=MISTRAL_SCHEMA)

    # Callers' connections.

    def address(self, raw: Any, url: sa.URL) -> Hashable | None:
        """Connections with one address reach one database. This costs no statement."""
        return None

    @abc.abstractmethod
    def databases(
        self, conn: AnyConnection, schemas: Mapping[str, str]
    ) -> Mapping[Hashable, str | None]:
        """The identity of each database in reach, its own first, and any alias that it has there.

        `schemas` says where the store's tables are.
        """

    @abc.abstractmethod
    def schema_of(self, conn: Connection, table: sa.Table) -> str:
        """The schema in which our own connections find the table."""

    @abc.abstractmethod
    def autocommits(self, pooled: Any) -> bool:
        """Whether the write just made on a caller's pooled connection is committed already."""

    def join_savepoint(self, connection: sa.Connection) -> None:
        """See that what is written in the connection's savepoint is undone by an outer rollback."""
        if self.autocommits(connection.connection):
            self._require_begin(connection)

    def _require_begin(self, connection: sa.Connection) -> None:
        """A host may turn the driver's transactions off, and send BEGIN from an event instead."""
        if not connection.dispatch.begin:
            raise ConfigError(
                "the session is in begin_nested() on a connection in autocommit mode, so a "
                "rollback would not undo its jobs; turn autocommit off for this session"
            )

    def identity(self, conn: Connection, table: sa.Table) -> tuple[str, str]:
        """See `Diagnosis`."""
        schema = self.schema_of(conn, table)
        return schema, str(next(iter(self.databases(conn, {table.name: schema}))))

    def catch_up(self, conn: AnyConnection, on_own: OnOwnConnection) -> None:  # noqa: B027
        """Wait until the connection's server has every earlier commit."""

    def in_callers_transaction(self, latest: bool, statement: Query) -> sa.Executable:
        """Make it suit any driver. With `latest`, let it reach rows newer than the snapshot."""
        return cast(sa.Executable, statement)

    # Expressions.

    @abc.abstractmethod
    def server_time(self) -> Expression | None:
        """When the statement began, or None if the database has no clock of its own."""

    @abc.abstractmethod
    def epoch(self, column: Expression) -> Expression:
        """A column of naive UTC datetimes, as seconds since the epoch."""

    def elapsed(self) -> Expression:
        """Seconds since the statement began, if dead rows can slow it."""
        return sa.literal_column("0")

    def length(self, column: Expression) -> Expression:
        """Of a text, found as cheaply as the database can."""
        return sa.func.length(column)

    def json_array(self, *values: Expression) -> Expression:
        """As text. A boolean in it may be 0 or 1."""
        return sa.func.json_array(*values)

    def same_text(self, column: Expression, value: Expression) -> Expression:
        return column == value

    def same_key(self, column: Expression, value: Expression) -> Expression:
        """As `same_text`, for a query that is in the order of an index that the column leads."""
        return self.same_text(column, value)

    @abc.abstractmethod
    def in_ids(self, table: sa.Table) -> Expression:
        """Match the list `ids` with the first column. It is one parameter, for speed."""

    def by_id(self, name: str, column: Expression, size: int) -> Expression:
        """A value for the column that differs from row to row. `by_id_params` supplies it."""
        arms: Iterable[Any] = (
            (sa.bindparam(f"id_{n}"), sa.bindparam(f"{name}_{n}", type_=column.type))
            for n in range(size)
        )
        return sa.case(*arms, value=column.table.c.id)

    def by_id_params(
        self, ids: Sequence[str], values: Mapping[str, Sequence[Any]]
    ) -> tuple[int, Params]:
        """The size to give `by_id`, and the parameters for its names."""
        size = padded(len(ids))
        padding = [None] * (size - len(ids))
        return size, {
            f"{name}_{n}": value
            for name, column in {"id": ids, **values}.items()
            for n, value in enumerate([*column, *padding])
        }

    # Statements.

    @abc.abstractmethod
    def changer(self, change: Change) -> Statement: ...

    @abc.abstractmethod
    def first_of_each(self, groups_of: GroupsOf, columns: Sequence[Expression]) -> Statement:
        """Read the first `limit` rows of each group of each of the `names`, and no others.

        All the groups of one name are read by one statement.
        """

    @abc.abstractmethod
    def upsert(self, table: sa.Table) -> sa.Insert:
        """An insert that replaces any row with the same primary key."""

    def delete_into(self, removal: Change, table: sa.Table) -> DeleteInto:
        """One statement that removes rows, and adds to `table` those given for their ids."""
        raise NotImplementedError

    def change_and_add(self, change: Change, table: sa.Table) -> ChangeAndAdd:
        """One statement that changes rows, and adds to `table` the row given for each one's id."""
        raise NotImplementedError

    def delete_by_id(self, table: sa.Table) -> sa.Delete:
        return table.delete().where(self.in_ids(table))

    def send_together(
        self, conn: Connection, first: str, lock: int, sql: str, row: Sequence[Any]
    ) -> int:
        """Take a lock with the first statement, and return the second's count of rows."""
        with conn.transaction():
            conn.send(first, [(lock,)])
            return int(conn.send(sql, [row]).rowcount)

    def write_then_read(self, write: sa.Update, read: Query) -> Statement:
        """Both, in as few statements as possible. The read may not see the write."""

        def run(conn: AnyConnection, params: Params) -> Rows:
            conn.execute(write, params)
            return conn.tuples(read, params)

        return run

    def insert_into(self, table: sa.Table, columns: Sequence[str], schema: str | None) -> str:
        quote = self.engine.dialect.identifier_preparer.quote
        return f"INSERT INTO {self.qualified(table, schema)} ({', '.join(map(quote, columns))})"

    def inserter(self, table: sa.Table, columns: Sequence[str], schema: str | None) -> Inserter:
        """In the driver's SQL: every job pays for this, and SQLAlchemy would double the cost.

        With `schema` it is for a caller's connection, whose character set is not ours to choose.
        """
        into = self.insert_into(table, columns, schema)
        insert = self._inserter(into, table, columns)
        if schema is None or self.text_from_hex is None:
            return insert
        # The other text is ASCII: ids, queues and JSON.
        names = [i for i, name in enumerate(columns) if table.c[name].info.get("any_text")]
        marks = ", ".join(self.text_from_hex if i in names else "%s" for i in range(len(columns)))

        def insert_any_text(conn: AnyConnection, given: Sequence[Sequence[Any]]) -> object:
            if all(text is None or text.isascii() for i in names for text in given[i]):
                return insert(conn, given)
            rows = list(zip(*given, strict=True))
            values = tuple(
                value.encode().hex() if i in names and value else value
                for row in rows
                for i, value in enumerate(row)
            )
            return conn.send(f"{into} VALUES {', '.join([f'({marks})'] * len(rows))}", [values])

        return insert_any_text

    @abc.abstractmethod
    def _inserter(self, into: str, table: sa.Table, columns: Sequence[str]) -> Inserter: ...


def all_alike(values: Sequence[object]) -> bool:
    return values[0] == values[-1] and values.count(values[0]) == len(values)


def _is_not_a_row(record: logging.LogRecord) -> bool:
    """At DEBUG, SQLAlchemy logs the rows that it reads, and ours hold request contexts."""
    return record.levelno > logging.DEBUG
