"""Upgrades in a host's transaction, and leaves the connection's settings as they were.

The host may use any driver, so nothing here needs a `Dialect` of ours, except on MySQL.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from mistral_sched.config.settings import load_settings
from mistral_sched.errors import ConfigError
from mistral_sched.stores.base import NO_SCHEMAS
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects import postgresql
from mistral_sched.stores.sql.dialects.mysql import MySQL
from mistral_sched.stores.sql.migration import own, retries, revisions, steps
from mistral_sched.stores.sql.migration.ddl import Ddl


def upgrade(connection: sa.Connection, to: str, schema: str | None) -> str:
    kind = connection.dialect.name
    if kind not in ("sqlite", "postgresql", *MySQL.names):
        raise ConfigError(f"{kind} is not supported; use SQLite, PostgreSQL, MySQL or MariaDB")
    if schema is not None and kind != "postgresql":
        raise ConfigError(NO_SCHEMAS)
    revisions.check_known(to)
    location = connection.engine.url.set(query={}).render_as_string()

    def work(ddl: Ddl) -> str:
        stamp = revisions.read_stamp(ddl)
        stamp.refuse_if_too_new(location)
        return steps.upgrade(ddl, stamp.revision, to)

    def attempt() -> str:
        ddl = Ddl(connection.dialect, connection, schema, in_transaction=True)
        with retries.busy_if(postgresql.is_conflict), connection.begin_nested():
            if not ddl.on_postgresql:
                return work(ddl)
            with _locked(connection, ddl):
                return work(ddl)

    if kind in MySQL.names:  # any DDL would commit the host's transaction
        database = connection.exec_driver_sql("SELECT DATABASE()").scalar()
        return own.run(_second_connection(connection.engine), work, database)
    with _in_transaction(connection), _untranslated(connection):
        return retries.patiently(attempt, location)


def _second_connection(engine: sa.Engine) -> Database:
    url = engine.url.set(drivername="mysql").render_as_string(hide_password=False)
    usable = engine.dialect.driver in MySQL.drivers
    return Database(engine if usable else url, load_settings().store_timeout)


@contextlib.contextmanager
def _locked(connection: sa.Connection, ddl: Ddl) -> Iterator[None]:
    """After an error, the savepoint puts the settings back."""
    # No waiting for the lock: its holder may be building an index, and so be waiting for us.
    if not connection.exec_driver_sql(postgresql.TRY_MIGRATION_LOCK).scalar():
        raise retries.Busy
    names = ("search_path", "lock_timeout")
    before = connection.execute(sa.select(*map(sa.func.current_setting, names))).one()
    ddl.limit_lock_waits()
    yield
    restored = (sa.func.set_config(*pair, True) for pair in zip(names, before, strict=True))
    connection.execute(sa.select(*restored))


@contextlib.contextmanager
def _in_transaction(connection: sa.Connection) -> Iterator[None]:
    """In autocommit mode the host has no transaction, so we begin and end one of our own."""
    connection.exec_driver_sql("SELECT 1").close()  # lets the host's hooks begin theirs
    raw: Any = connection.connection.dbapi_connection
    autocommits = getattr(raw, "autocommit", False) is True
    if connection.dialect.name == "sqlite":
        driver: Any = connection.connection.driver_connection
        if driver.in_transaction:
            autocommits = False
        else:  # the driver begins one only for a change of rows
            autocommits = autocommits or raw.isolation_level is None
            connection.exec_driver_sql("BEGIN IMMEDIATE")
    elif autocommits:
        connection.exec_driver_sql("BEGIN")
    try:
        yield
    finally:
        if autocommits and not connection.invalidated:
            connection.exec_driver_sql("COMMIT")  # of nothing, if the savepoint was rolled back


@contextlib.contextmanager
def _untranslated(connection: sa.Connection) -> Iterator[None]:
    """Engines know nothing of the host's `schema_translate_map`, so the tables must not either."""
    theirs = connection.get_execution_options().get("schema_translate_map")
    if not theirs:
        yield
        return
    connection.execution_options(schema_translate_map=None)
    try:
        yield
    finally:
        connection.execution_options(schema_translate_map=theirs)
