"""Durable databases for the trials, and what their servers count."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from benchmarks.checks import BenchmarkError
from benchmarks.etcd import EtcdDatabase
from tests.support.etcd import Etcd
from tests.support.servers import MariaDB, PostgreSQL, connect, fresh_database

_SERVERS = {
    "postgresql": lambda: PostgreSQL(
        durable=True,
        settings={"shared_preload_libraries": "pg_stat_statements", "max_connections": 400},
    ),
    "mysql": lambda: MariaDB(durable=True),
}
_NOT_DURABLE = {
    "postgresql": """
        SELECT name FROM pg_settings WHERE name IN ('fsync', 'synchronous_commit')
            AND setting = 'off'
        UNION SELECT relname FROM pg_class WHERE relpersistence = 'u'""",
    "mysql": "SELECT 'innodb_flush_log_at_trx_commit' WHERE @@innodb_flush_log_at_trx_commit != 1",
}
_STATEMENTS = """
    SELECT coalesce(sum(calls), 0) FROM pg_stat_statements
    WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
_PAGES_READ = """
    SELECT coalesce(sum(shared_blks_hit + shared_blks_read), 0) FROM pg_stat_statements
    WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
_DEADLOCKS = "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()"


class Databases(contextlib.ExitStack):
    """Throwaway databases on the servers at `urls`, or else on servers started here."""

    def __init__(self, urls: Sequence[str]) -> None:
        super().__init__()
        self._urls = {
            sa.make_url(u).get_backend_name().replace("mariadb", "mysql"): u for u in urls
        }
        self._lock = threading.Lock()
        self.versions: dict[str, str] = {}

    @contextlib.contextmanager
    def fresh(self, store: str, *, released: bool = False) -> Iterator[Database | EtcdDatabase]:
        with contextlib.ExitStack() as stack:
            if store == "etcd":  # one for each trial, lest it pay for the history of the others
                etcd = EtcdDatabase(stack.enter_context(Etcd()), released)
                self.versions[store] = etcd.version
                yield etcd
                return
            if store == "sqlite":
                url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/jobs.db"
            else:
                url = stack.enter_context(fresh_database(self._server(store)))
            connection = stack.enter_context(connect(url))
            self.versions[store] = ".".join(map(str, connection.dialect.server_version_info[:3]))
            yield Database(store, url, connection)

    def _server(self, store: str) -> str:
        with self._lock:
            if store not in self._urls:
                self._urls[store] = self.enter_context(_SERVERS[store]()).url
            return self._urls[store]


class Database:
    def __init__(self, store: str, url: str, connection: sa.Connection) -> None:
        self.url = url
        self._store = store
        self._connection = connection
        self._own_statements = 0
        if store == "postgresql":
            with contextlib.suppress(sa.exc.DBAPIError):
                self._ask("CREATE EXTENSION pg_stat_statements")

    def check_durable(self) -> None:
        if self._store in _NOT_DURABLE and (found := self._ask(_NOT_DURABLE[self._store])):
            raise BenchmarkError(f"commits are not durable here, because of {found[0]}")

    def is_empty(self, table: str) -> bool:
        return not self._ask(f"SELECT 1 FROM {table} LIMIT 1")

    def count(self, table: str) -> object:
        return self._ask(f"SELECT count(*) FROM {table}")[0]

    def settle(self) -> None:
        """Write out what earlier trials left behind, so that this one does not pay for it."""
        if self._store == "postgresql":
            with contextlib.suppress(sa.exc.DBAPIError):
                self._ask("CHECKPOINT")

    def analyze(self) -> None:
        """Do what PostgreSQL's autovacuum would do within a minute."""
        if self._store == "postgresql":
            self._ask("VACUUM ANALYZE")
        self.settle()

    def statements(self) -> int | None:
        """A running count of the contender's statements, BEGIN and COMMIT included."""
        total = self._counter(_STATEMENTS, "Questions")
        return None if total is None else total - self._own_statements

    def pages_read(self) -> int | None:
        """A running count, cached pages included. MariaDB's is of the whole server."""
        return self._counter(_PAGES_READ, "Innodb_buffer_pool_read_requests")

    def deadlocks(self) -> int | None:
        return self._counter(_DEADLOCKS, "Innodb_deadlocks")

    def _counter(self, postgresql: str, mysql: str) -> int | None:
        try:
            row = self._ask(
                f"SHOW GLOBAL STATUS LIKE '{mysql}'" if self._store == "mysql" else postgresql
            )
        except sa.exc.DBAPIError:  # this server does not count
            return None
        return int(row[-1]) if row else None

    def _ask(self, sql: str) -> Sequence[object] | None:
        result = self._connection.exec_driver_sql(sql)
        self._own_statements += 1
        return result.first() if result.returns_rows else None
