"""The schema's revisions, and what a host that owns its migrations calls.

They ship in the wheel as `mistral_sched.migrations`.
"""

from __future__ import annotations

import sqlalchemy as sa

from mistral_sched.config.settings import load_settings
from mistral_sched.errors import ConfigError
from mistral_sched.legacy.table import is_our_legacy_table
from mistral_sched.stores.base import NO_SCHEMAS
from mistral_sched.stores.migrations import REVISION
from mistral_sched.stores.sql import schema as tables
from mistral_sched.stores.sql.migrate import SqlMigrations

__all__ = ["include_object", "upgrade"]


def upgrade(connection: sa.Connection, *, to: str | None = None, schema: str | None = None) -> str:
    """Create or upgrade the tables in the caller's transaction, and return the revision.

    The transaction is never committed. MySQL and MariaDB would commit it at the first DDL, so
    there the work is done on a second connection, and a rollback does not undo it.

    Args:
        connection: In an Alembic script, `op.get_bind()`.
        to: The revision to stop at; by default the newest. A later schema is left as it is.
        schema: The PostgreSQL schema for the tables, as in the option `schema`.
    """
    if not isinstance(connection, sa.Connection):
        raise ConfigError(
            f"connection must be a SQLAlchemy Connection, not {type(connection).__name__}; pass "
            "op.get_bind(), or in Alembic's offline mode use `mistral-sched db upgrade --sql`"
        )
    kind, settings = connection.dialect.name, load_settings(schema=schema)
    to = REVISION if to is None else to
    if kind not in ("sqlite", "postgresql", "mysql", "mariadb"):
        raise ConfigError(f"{kind} is not supported; use SQLite, PostgreSQL, MySQL or MariaDB")
    if schema is not None and kind != "postgresql":
        raise ConfigError(NO_SCHEMAS)
    if kind in ("mysql", "mariadb"):
        database = connection.exec_driver_sql("SELECT DATABASE()").scalar()
        return SqlMigrations(_second(connection.engine), settings, database).upgrade(to)

    from . import env

    location = connection.engine.url.set(query={}).render_as_string()
    return env.upgrade(connection, location, settings, to)


def _second(engine: sa.Engine) -> str | sa.Engine:
    """How to connect to MySQL again. The host may have a driver that we cannot use."""
    url = engine.url.set(drivername="mysql").render_as_string(hide_password=False)
    return engine if engine.dialect.driver == "pymysql" else url


def include_object(
    object: sa.schema.SchemaItem,
    name: str | None,
    type_: str,
    reflected: bool,
    compare_to: sa.schema.SchemaItem | None,
) -> bool:
    """For Alembic's `context.configure`: keep autogenerate from dropping the scheduler's tables."""
    unknown_to_host = reflected and compare_to is None
    if not (unknown_to_host and isinstance(object, sa.Table)):
        return True
    ours = (tables.VERSION_TABLE, tables.VIEW, *tables.metadata.tables)
    return not (object.name in ours or is_our_legacy_table(object))
