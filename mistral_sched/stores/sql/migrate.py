"""Creates, upgrades and checks the schema."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from importlib import resources
from typing import TypeVar

import sqlalchemy as sa

from mistral_sched.config.options import MISTRAL_LEGACY_TABLE
from mistral_sched.errors import SchemaError
from mistral_sched.stores.sql import schema
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects.base import Dialect
from mistral_sched.stores.sql.pool import Link

T = TypeVar("T")

_alembic_lock = threading.Lock()  # Alembic keeps the running migration in module globals


def upgrade(
    connection: str | sa.Engine,
    legacy_table: str = schema.DEFAULT_LEGACY_TABLE,
    timeout: float = 10,
    *,
    to: str = schema.REVISION,
) -> str:
    """Bring the schema up to date, and return its revision. Safe to run from many processes."""
    calls = schema.legacy_table(legacy_table)
    _once(connection, timeout, lambda link, dialect: _upgrade(link, dialect, calls, to))
    return to


def current(connection: str | sa.Engine, timeout: float = 10) -> str | None:
    """The schema's revision, or None if it has not been created."""
    return _once(connection, timeout, lambda link, _: _revision(link))


def ensure_current(link: Link, dialect: Dialect, calls: sa.Table) -> None:
    revision = _revision(link)
    _refuse_newer(revision, dialect)
    if revision is None:
        problem = "has no scheduler tables"
    elif revision != schema.REVISION:
        problem = f"has schema {revision}, and this version needs {schema.REVISION}"
    elif _has_table(link, calls.name):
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
    _upgrade(link, dialect, calls)


def _once(connection: str | sa.Engine, timeout: float, work: Callable[[Link, Dialect], T]) -> T:
    db = Database(connection, timeout)
    try:
        return db.for_caller(lambda link: work(link, db.dialect))
    finally:
        db.close()


def _upgrade(link: Link, dialect: Dialect, calls: sa.Table, to: str = schema.REVISION) -> None:
    from alembic import command, config  # slow to import, and seldom needed

    options = config.Config(attributes={"connection": link.connection})
    scripts = str(resources.files("mistral_sched.migrations"))
    options.set_main_option("script_location", scripts.replace("%", "%%"))
    # Another process's upgrade, or ours, may take any time.
    timeout, link.timeout = link.timeout, math.inf
    with _alembic_lock, dialect.migration_lock(link):
        _refuse_newer(_revision(link), dialect)
        command.upgrade(options, to)
        if calls.name != MISTRAL_LEGACY_TABLE:  # Mistral's migrations would trip over ours
            calls.create(link.connection, checkfirst=True)
    link.timeout = timeout


def _refuse_newer(revision: str | None, dialect: Dialect) -> None:
    if revision is not None and revision > schema.REVISION:
        raise SchemaError(
            f"{dialect.location} has schema {revision}, newer than this version's "
            f"{schema.REVISION}; upgrade the mistral-sched package"
        )


def _revision(link: Link) -> str | None:
    if not _has_table(link, schema.VERSION_TABLE):
        return None
    versions = sa.table(schema.VERSION_TABLE, sa.column("version_num"))
    return link.execute(sa.select(versions)).scalar()


def _has_table(link: Link, name: str) -> bool:
    with link.bounded():
        return sa.inspect(link.connection).has_table(name)
