"""Creates, upgrades, downgrades and checks the schema."""

from __future__ import annotations

import contextlib

import sqlalchemy as sa

from mistral_sched.config.options import MISTRAL_LEGACY_TABLE
from mistral_sched.errors import SchemaError
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects import dialect_for
from mistral_sched.stores.sql.dialects.base import Dialect
from mistral_sched.stores.sql.migration import own, revisions, steps
from mistral_sched.stores.sql.migration.ddl import Ddl
from mistral_sched.stores.sql.pool import Link
from mistral_sched.stores.sql.schema import DEFAULT_LEGACY_TABLE, REVISION
from mistral_sched.stores.sql.schema import legacy_table as legacy_table_named


def upgrade(
    connection: str | sa.Engine,
    legacy_table: str = DEFAULT_LEGACY_TABLE,
    timeout: float = 10,
    *,
    to: str = REVISION,
    schema: str | None = None,
) -> str:
    """Bring the schema up to date, and return its revision. Safe to run from many processes."""
    revisions.check_known(to)
    db = Database(connection, timeout, schema=schema)
    return own.run(db, lambda ddl: _upgrade(ddl, db.dialect, legacy_table, to))


def upgrade_sql(
    connection: str | sa.Engine, legacy_table: str, since: str | None, schema: str | None = None
) -> list[str]:
    """The statements of an upgrade from a revision, or from no tables. It does not connect."""
    dialect = dialect_for(connection, 10, schema)
    if since is not None:
        revisions.check_known(since)
    ddl = Ddl(dialect.engine.dialect, None, schema)
    if ddl.on_mysql and since != REVISION:
        ddl.limit_lock_waits()
    steps.upgrade(ddl, since, REVISION)
    if since is None and legacy_table != DEFAULT_LEGACY_TABLE:
        steps.create_legacy_table(ddl, legacy_table_named(legacy_table))
    return ddl.statements


def downgrade(
    connection: str | sa.Engine,
    timeout: float = 10,
    *,
    to: str | None = None,
    schema: str | None = None,
) -> str:
    """Go back to a revision, by default the one before this version's, and return it."""
    target: str = revisions.load_scripts()[-1].down_revision if to is None else to
    revisions.check_known(target)
    db = Database(connection, timeout, schema=schema)

    def work(ddl: Ddl) -> str:
        since, location = revisions.read_stamp(ddl).revision, db.dialect.location
        if since is None:
            raise SchemaError(f"{location} has no scheduler tables; check the connection")
        if since > REVISION:
            raise SchemaError(
                f"{location} has schema {since}, which this version cannot undo; run "
                "`mistral-sched db downgrade` from the version that made it"
            )
        if since < target:
            raise SchemaError(
                f"{location} has schema {since}, older than {target}; "
                "use `mistral-sched db upgrade`"
            )
        steps.downgrade(ddl, since, target)
        return target

    return own.run(db, work)


def current(
    connection: str | sa.Engine, timeout: float = 10, *, schema: str | None = None
) -> str | None:
    """The schema's revision, or None if it has not been created."""
    with contextlib.closing(Database(connection, timeout, schema=schema)) as db:
        return db.for_caller(lambda link: _stamp(link, db.dialect).revision)


def ensure_current(link: Link, dialect: Dialect, calls: sa.Table) -> None:
    stamp = _stamp(link, dialect)
    stamp.refuse_if_too_new(dialect.location)
    if stamp.revision is None:
        problem = "has no scheduler tables"
        problem += f" in the schema {dialect.schema}" if dialect.schema else ""
    elif stamp.revision < REVISION:
        problem = f"has schema {stamp.revision}, and this version needs {REVISION}"
    elif _has_table(link, dialect, calls.name):
        return
    elif calls.name == MISTRAL_LEGACY_TABLE:
        raise SchemaError(
            f"{dialect.location} has no table {calls.name}; run `mistral-db-manage upgrade head`"
        )
    else:
        problem = f"has no table {calls.name} (legacy_table)"
    if not dialect.embedded:
        raise SchemaError(
            f"{dialect.location} {problem}; run `mistral-sched db upgrade` with the same "
            "--config-file or --connection"
        )
    with own.locked(link, dialect) as ddl:
        _upgrade(ddl, dialect, calls.name, REVISION)


def _upgrade(ddl: Ddl, dialect: Dialect, legacy_table: str, to: str) -> str:
    stamp = revisions.read_stamp(ddl)
    stamp.refuse_if_too_new(dialect.location)
    reached = steps.upgrade(ddl, stamp.revision, to)
    steps.create_legacy_table(ddl, legacy_table_named(legacy_table))
    return reached


def _stamp(link: Link, dialect: Dialect) -> revisions.Stamp:
    with link.bounded():
        return revisions.read_stamp(Ddl(dialect.engine.dialect, link.connection, dialect.schema))


def _has_table(link: Link, dialect: Dialect, name: str) -> bool:
    with link.bounded():
        return sa.inspect(link.connection).has_table(name, dialect.schema_for(name))
