"""MySQL and MariaDB."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.compiler import compiles

from mistral_sched.errors import ConfigError, InvalidJob
from mistral_sched.stores.sql import schema
from mistral_sched.stores.sql.dialects import faults
from mistral_sched.stores.sql.dialects import mysql_server as server
from mistral_sched.stores.sql.dialects.base import (
    Change,
    Changer,
    Dialect,
    Expression,
    Locking,
    OnOwnLink,
)
from mistral_sched.stores.sql.dialects.mysql_lines import NamedLocks
from mistral_sched.stores.sql.pool import Link, Params, Rows

_CONFLICTS = (1020, 1205, 1213)  # row changed, lock wait timeout, deadlock or Galera conflict
_DONE_BY_ANOTHER = (1050, 1060, 1061, 1062, 1091)  # exists already, or is gone already
_FAULTS = {
    **dict.fromkeys((1045, 1130, 1698), faults.LOGIN),
    **dict.fromkeys((1820, 1862, 3118, 4151), faults.LOGIN),  # password expired, account locked
    1524: faults.LOGIN,  # plug-in not loaded, which MySQL also tells some unknown users
    **dict.fromkeys((1046, 1049), faults.NO_DATABASE),
    **dict.fromkeys((1044, 1142, 1143, 1227), faults.NO_GRANT),
    **dict.fromkeys((1054, 1146), faults.NO_TABLE),
    1153: faults.TOO_LARGE,
}
_ROW_MARGIN = 6000  # the rest of an insert, with a key and two names in hex
_EXAMPLE = "mysql+pymysql://user:password@host/database"
_BY_PRIMARY_KEY = "FORCE INDEX (PRIMARY)"


class MySQL(Dialect):
    names = ("mysql", "mariadb")
    drivers = {"pymysql": "pymysql"}  # noqa: RUF012
    async_drivers = ("aiomysql", "asyncmy")
    returns_rows = False
    on_conflict = "ON DUPLICATE KEY UPDATE"
    lock_line = NamedLocks
    text_from_hex = "CONVERT(UNHEX(%s) USING utf8mb4)"
    _galera = False
    _checks_snapshots = False

    def connect_args(self, driver: str) -> dict[str, Any]:
        # The read timeout bounds the handshake, which the watchdog cannot see yet.
        return {"connect_timeout": self.timeout, "read_timeout": self.timeout}

    def fileno(self, raw: Any) -> int:
        return int(raw._sock.fileno())  # PyMySQL has no public way

    def set_up(self, link: Link) -> None:
        raw = link.raw
        raw._read_timeout = None  # the watchdog takes over
        raw.use_unicode = True
        if raw.charset != "utf8mb4":  # oslo.db asks for the three-byte utf8
            with link.bounded():
                raw.set_character_set("utf8mb4")
        variables = server.read_variables(link)
        server.check_version(variables["version"], self.location)
        if not raw.db and link.execute("SELECT DATABASE()").scalar() is None:
            raise ConfigError(f"{self.location} names no database; add one, as in {_EXAMPLE}")
        link.execute(server.session_settings(variables, self.timeout))
        if variables["completion_type"] != "NO_CHAIN":
            link.execute("COMMIT")  # SQLAlchemy's rollback on connecting has begun a transaction
        self.max_statement = int(variables["max_allowed_packet"])
        self._galera = server.is_galera(variables)
        self._checks_snapshots = "innodb_snapshot_isolation" in variables

    def begin(self, link: Link) -> None:
        link.execute("BEGIN")

    def autocommits(self, pooled: Any) -> bool:
        return bool(pooled.driver_connection.get_autocommit())

    def is_conflict(self, error: BaseException) -> bool:
        return bool(error.args) and error.args[0] in _CONFLICTS

    def permanent_fault(self, error: BaseException) -> faults.Fault | None:
        return _FAULTS.get(error.args[0]) if error.args else None

    def check_size(self, row: Iterable[object]) -> None:
        """Before it is sent: the server would hang up, and so end the caller's transaction."""
        texts = [value for value in row if isinstance(value, str)]
        size = _ROW_MARGIN + sum(len(text) + sum(map(text.count, "\\'\"")) for text in texts)
        if size > self.max_statement:
            raise InvalidJob(
                f"the job takes {size} bytes, and the server's max_allowed_packet is "
                f"{self.max_statement}; raise it, or store the data elsewhere and pass a reference"
            )

    @contextlib.contextmanager
    def migration_lock(self, link: Link) -> Iterator[None]:
        """The lock goes when the upgrade closes its connection. Galera has no such lock."""
        database = self.schema_of(link, schema.jobs).encode()
        name = f"mistral_sched.{hashlib.md5(database, usedforsecurity=False).hexdigest()}"
        while not self._galera and link.execute(f"SELECT GET_LOCK('{name}', 60)").scalar() == 0:
            pass
        yield

    def is_migration_conflict(self, error: BaseException) -> bool:
        raced = self._galera and bool(error.args) and error.args[0] in _DONE_BY_ANOTHER
        return raced or self.is_conflict(error)

    def address(self, connection: sa.Connection) -> Hashable:
        raw: Any = connection.connection.dbapi_connection
        if not hasattr(raw, "unix_socket"):  # not PyMySQL
            return connection.engine.url
        return raw.host, raw.port, raw.unix_socket, raw.db

    def databases(
        self, connection: sa.Connection, schemas: Mapping[str, str]
    ) -> Mapping[Hashable, str | None]:
        """A server's databases are all in reach, for a user who may see their tables."""
        statement = sa.text(
            "SELECT @@hostname, @@port, @@datadir FROM information_schema.tables "
            "WHERE table_schema = :schema AND table_name = :name"
        )
        ours = {"schema": schemas[schema.jobs.name], "name": schema.jobs.name}
        cluster = self._galera and server.status(connection, "wsrep_cluster_state_uuid")
        return {cluster or tuple(row): None for row in connection.execute(statement, ours)}

    def schema_of(self, link: Link, table: sa.Table) -> str:
        return str(link.execute("SELECT DATABASE()").scalar())

    def catch_up(self, connection: sa.Connection, on_own: OnOwnLink) -> None:
        if self._galera:
            server.wait_for_commit(connection, on_own(server.last_commit), self.timeout)

    def on_latest_rows(self, write: Locking) -> sa.Executable:
        return _PastSnapshot(write) if self._checks_snapshots else write

    def server_time(self) -> Expression:
        return self.epoch(sa.literal_column("UTC_TIMESTAMP(6)"))

    def epoch(self, column: Expression) -> Expression:
        # UNIX_TIMESTAMP() would go through the session's time zone.
        micros = sa.func.timestampdiff(sa.text("MICROSECOND"), sa.text("'1970-01-01'"), column)
        return sa.type_coerce(micros.op("/")(sa.literal_column("1e6")), sa.Double)

    def same_text(self, column: Expression, value: Expression) -> Expression:
        # Collations ignore trailing spaces, if not case. The first test is for the index.
        indexed = column == value
        if column.table.name not in schema.metadata.tables:
            # It may be Mistral's, whose charset cannot be compared with what it cannot hold.
            in_ascii = sa.cast(value, mysql.CHAR(charset="ascii"))
            indexed = (column == in_ascii) | (sa.func.length(value) > sa.func.char_length(value))
            column = sa.cast(column, mysql.CHAR(charset="utf8mb4"))
        return indexed & (sa.cast(column, sa.BINARY) == sa.cast(value, sa.BINARY))

    def insert_if_absent(self, table: sa.Table) -> sa.Insert:
        return table.insert().prefix_with("IGNORE")

    def texts(self, name: str) -> Expression:
        column = "value VARCHAR(255) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin PATH '$'"
        columns: Expression = sa.literal_column(f"'$[*]' COLUMNS ({column})")
        return sa.func.json_table(sa.bindparam(name), columns).table_valued("value").c.value

    def text_in(self, name: str, key: Expression) -> Expression:
        path = sa.func.concat('$."', key, '"')
        return sa.func.json_unquote(sa.func.json_extract(sa.bindparam(name), path))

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


class _PastSnapshot(sa.Executable, sa.ClauseElement):
    """A write that MariaDB does not refuse merely because the row's capture was renewed."""

    inherit_cache = False

    def __init__(self, write: Locking) -> None:
        self.write = write


@compiles(_PastSnapshot)
def _compile(element: _PastSnapshot, compiler: Any, **options: Any) -> str:
    write = compiler.process(element.write, **options)
    compiler.isupdate = compiler.isdelete = False  # or SQLAlchemy takes us for the write itself
    return f"SET STATEMENT innodb_snapshot_isolation = OFF FOR {write}"
