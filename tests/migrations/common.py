"""What the tests of migrations share."""

import contextlib
import json
import re
import signal
import tempfile
from pathlib import Path

import sqlalchemy as sa

from mistral_sched.cli import main
from mistral_sched.config.settings import load_settings
from mistral_sched.stores import store_class
from mistral_sched.stores.sql import migrate
from mistral_sched.stores.sql.schema import VERSION_TABLE
from mistral_sched.testing.conformance.harness import finish, note
from tests.released import stored
from tests.support.servers import Server, _find, connect

WRITES = ("ALTER", "CREATE", "DELETE", "DROP", "INSERT", "UPDATE")


def migrations_of(url, **options):
    return store_class(url).migrations(url, load_settings(**options))


def current(url):
    return migrations_of(url).current()


def downgrade(url, to=None):
    return migrations_of(url).downgrade(to)


def restore(url, revision):
    """Fill an empty database with what a release recorded."""
    migrate.upgrade(url, to=revision)
    record = Path(stored.__file__).with_name(f"format-{revision}.json")
    stored.restore(url, json.loads(record.read_text()))


@contextlib.contextmanager
def before_each_write(action):
    """Of any engine in this process."""

    def listener(connection, cursor, statement, *_):
        if statement.lstrip().startswith(WRITES):
            action(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", listener)
    try:
        yield
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", listener)


def empty(url):
    drops = [f"DROP TABLE {table}" for table in tables(url)]
    execute(url, "DROP VIEW IF EXISTS scheduled_jobs_view", *drops)


def contents(url):
    """The rows of each table, in an order of their own."""
    with connect(url) as connection:
        return {
            table: sorted(
                (row._asdict() for row in connection.exec_driver_sql(f"SELECT * FROM {table}")),
                key=lambda row: str(row.get("id", row.get("name"))),
            )
            for table in tables(url)
        }


def insert(url, table, *rows):
    with connect(url) as connection:
        for row in rows:
            connection.execute(sa.table(table, *map(sa.column, row)).insert().values(row))


def execute(url, *statements):
    with connect(url) as connection:
        for statement in statements:
            result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def apply(url, script):
    """As a client of the database would, which gives % no meaning."""
    with connect(url) as connection:
        cursor = connection.connection.cursor()
        for statement in re.split(r";\n(?:\n|$)", script.partition("\n")[2])[:-1]:
            cursor.execute(statement)


def engine_of(url, **options):
    """A host's engine, with transactions."""
    with connect(url) as connection:
        return sa.create_engine(connection.engine.url, poolclass=sa.NullPool, **options)


def tables(url, schema=None):
    with connect(url) as connection:
        return set(sa.inspect(connection).get_table_names(schema))


def layout(url, schema=None):
    """The columns and the indexes of each table and view."""
    with connect(url) as connection:
        found = sa.inspect(connection)
        return {
            table: (
                sorted((c["name"], str(c["type"])) for c in found.get_columns(table, schema)),
                sorted(index["name"] for index in found.get_indexes(table, schema)),
            )
            for table in found.get_table_names(schema) + found.get_view_names(schema)
        }


def describe_index(index):
    options = {name: str(value) for name, value in index.get("dialect_options", {}).items()}
    return (
        index["name"],
        index["column_names"],
        index.get("column_sorting"),
        index["unique"],
        options,
    )


def describe(connection):
    """The tables as the database reports them, with the collations that Alembic overlooks."""
    inspector = sa.inspect(connection)
    return {
        table: (
            {
                column["name"]: {**column, "type": column["type"].compile(connection.dialect)}
                for column in inspector.get_columns(table)
            },
            inspector.get_pk_constraint(table),
            sorted(map(describe_index, inspector.get_indexes(table))),
            inspector.get_table_options(table) if connection.dialect.name == "mysql" else None,
        )
        for table in inspector.get_table_names()
        if table != VERSION_TABLE
    }


def command(capsys, *words):
    """The exit status, standard output and standard error of `mistral-sched`."""
    capsys.readouterr()
    return main([str(word) for word in words]), *capsys.readouterr()


def assert_runs_a_job(scheduler):
    with scheduler:
        finish(scheduler, scheduler.schedule(note()))


class Pooler(Server):
    """PgBouncer in transaction mode, handing out its connections in turn."""

    package = "pgbouncer"
    url_template = ""
    ready_message = "process up"
    stop_signal = kill_signal = signal.SIGKILL

    def __init__(self, url):
        super().__init__()
        self._target = sa.make_url(url)
        self.url = self._target.set(host="127.0.0.1", port=self.port).render_as_string(False)

    def _initialize(self):
        self.directory = Path(tempfile.mkdtemp(prefix="mistral-sched-"))
        to = self._target
        login = f"user={to.username}" + (f" password={to.password}" if to.password else "")
        (self.directory / "pooler.ini").write_text(
            f"[databases]\n* = host={to.host} port={to.port or 5432} {login}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
        )

    def _serve_command(self):
        return [_find("pgbouncer", ["/usr/sbin"]), "pooler.ini"]
