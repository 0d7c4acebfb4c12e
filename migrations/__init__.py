"""The schema's scripts, and what a host that owns its migrations calls.

They ship in the wheel as `mistral_sched.migrations`.
"""

from __future__ import annotations

import sqlalchemy as sa

from mistral_sched.config.settings import load_settings
from mistral_sched.errors import ConfigError
from mistral_sched.stores.sql import schema as tables
from mistral_sched.stores.sql.migration import hosted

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
    to = tables.REVISION if to is None else to
    return hosted.upgrade(connection, to, load_settings(schema=schema).schema)


def include_object(
    object: sa.schema.SchemaItem,
    name: str | None,
    type_: str,
    reflected: bool,
    compare_to: sa.schema.SchemaItem | None,
) -> bool:
    """For Alembic's `context.configure`: keep autogenerate from dropping the scheduler's tables."""
    unknown_to_host = reflected and compare_to is None
    return not (unknown_to_host and isinstance(object, sa.Table) and tables.is_ours(object))
