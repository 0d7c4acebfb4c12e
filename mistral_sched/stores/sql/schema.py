"""The tables, as the newest migration leaves them.

Times are seconds since the epoch, except in the legacy table, whose layout is Mistral's.
"""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from mistral_sched.config.options import MISTRAL_LEGACY_TABLE

REVISION = "0002"
VERSION_TABLE = "mistral_sched_version"
DEFAULT_LEGACY_TABLE = "delayed_calls"
MISTRAL_TABLES = (MISTRAL_LEGACY_TABLE, "scheduled_jobs_v2")
"""These stay where Mistral put them, whatever the option `schema` says."""
MISTRAL_SCHEMA = "mistral_sched host"
"""Stands for their schema in a `schema_translate_map`."""
CALL_COLUMNS = ("func_name", "factory_name", "arguments", "serializers", "context")


def _in_byte_order(length: int) -> sa.String:
    """It is the order of timers, keeps names with one prefix together, and is cheap to index."""
    return sa.String(length).with_variant(sa.String(length, collation="C"), "postgresql")


def _partial(name: str, *columns: str, where: str) -> sa.Index:
    """MySQL has no partial indexes, and goes without."""
    index = sa.Index(name, *columns, postgresql_where=sa.text(where), sqlite_where=sa.text(where))
    return index.ddl_if(dialect=("postgresql", "sqlite"))  # type: ignore[arg-type,unused-ignore]


_ID = _in_byte_order(36)
_TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")
_DATETIME = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb")
_ANY_TEXT = {"any_text": True}  # marks what may be other than ASCII
TABLE_OPTIONS: dict[str, Any] = {
    f"{dialect}_{option}": value
    for dialect in ("mysql", "mariadb")
    for option, value in {
        "engine": "InnoDB",
        "charset": "utf8mb4",
        "collate": "utf8mb4_bin",
    }.items()
}

metadata = sa.MetaData()

# No index holds a column that a capture or a renewal changes, which keeps both cheap. A captured
# job is due, so the index on due times finds captures too.
jobs = sa.Table(
    "scheduled_jobs",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    sa.Column("status", sa.SmallInteger, nullable=False, server_default="0"),
    sa.Column("run_at", sa.Double, nullable=False),
    sa.Column("owner", _ID),
    sa.Column("captured_at", sa.Double),
    sa.Column("attempt", sa.Integer, nullable=False, server_default="0"),
    sa.Column("crashes", sa.Integer, nullable=False, server_default="0"),
    sa.Column("key", sa.String(250), info=_ANY_TEXT),
    sa.Column("func_name", sa.String(255), nullable=False, info=_ANY_TEXT),
    sa.Column("factory_name", sa.String(255), info=_ANY_TEXT),
    sa.Column("arguments", _TEXT),
    sa.Column("serializers", _TEXT),
    sa.Column("context", _TEXT),
    sa.Column("failed_at", sa.Double),
    sa.Column("error", _TEXT),
    sa.Column("controls", _TEXT),
    sa.Column("queue", _in_byte_order(64), nullable=False, server_default="default"),
    sa.Column("priority", sa.SmallInteger, nullable=False, server_default="0"),
    sa.Column("serial", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("failures", sa.Integer, nullable=False, server_default="0"),
    sa.Column("cancelled", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("postponed", sa.Integer),
    sa.Column("progress", _TEXT),
    sa.Index("scheduled_jobs_due", "status", "run_at"),
    sa.Index("scheduled_jobs_queue", "status", "queue", "run_at"),
    sa.Index("scheduled_jobs_key", "key", "status", "run_at"),
    _partial("scheduled_jobs_blocked", "key", "run_at", "id", where="status = 4"),
    _partial("scheduled_jobs_queue_urgent", "queue", "priority", "run_at", where="priority > 0"),
    sa.Index(
        "scheduled_jobs_urgent",
        "priority",
        "run_at",
        postgresql_where=sa.text("priority > 0"),
        sqlite_where=sa.text("priority > 0"),
    ),
    **TABLE_OPTIONS,
)

nodes = sa.Table(
    "scheduler_nodes",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    sa.Column("name", sa.String(255), nullable=False),
    sa.Column("started_at", sa.Double, nullable=False),
    sa.Column("heartbeat_at", sa.Double, nullable=False),
    sa.Column("stopping", sa.Boolean, nullable=False),
    sa.Column("coordinator", sa.String(64)),
    sa.Column("queues", _TEXT, nullable=False),
    sa.Column("role", sa.String(16), nullable=False),
    sa.Column("report", _TEXT),
    **TABLE_OPTIONS,
)

# Rows that exist to be locked. Each stands for the keys that hash to it.
locks = sa.Table(
    "scheduler_locks",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("turn", sa.Boolean, nullable=False, server_default=sa.false()),
    **TABLE_OPTIONS,
)


notes = sa.Table(
    "scheduler_notes",
    metadata,
    sa.Column("name", _in_byte_order(100), primary_key=True),
    sa.Column("version", sa.String(36), nullable=False),
    sa.Column("due_at", sa.Double, nullable=False),
    sa.Column("value", _TEXT, nullable=False),
    sa.Index("scheduler_notes_due", "due_at"),
    **TABLE_OPTIONS,
)


def _sparse(column: str) -> sa.Index:
    """Most records have no value in it, and need no entry."""
    where = sa.text(f'"{column}" IS NOT NULL')
    name = f"scheduler_history_{column}"
    return sa.Index(name, column, "finished_at", postgresql_where=where, sqlite_where=where)


history = sa.Table(
    "scheduler_history",
    metadata,
    sa.Column("id", _ID, primary_key=True),
    sa.Column("outcome", sa.String(16), nullable=False),
    sa.Column("finished_at", sa.Double, nullable=False),
    sa.Column("expires_at", sa.Double, nullable=False),
    sa.Column("func_name", _in_byte_order(255), nullable=False, info=_ANY_TEXT),
    sa.Column("queue", sa.String(64), nullable=False),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("node", sa.String(255), nullable=False, info=_ANY_TEXT),
    sa.Column("started_at", sa.Double),
    sa.Column("recurring", sa.String(200), info=_ANY_TEXT),
    sa.Column("typed", sa.Boolean, nullable=False),
    sa.Column("result", _TEXT),
    sa.Column("error", _TEXT, info=_ANY_TEXT),
    sa.Column("node_id", sa.String(36)),
    sa.Column("key", sa.String(250), info=_ANY_TEXT),
    sa.Index("scheduler_history_finished", "finished_at"),
    sa.Index("scheduler_history_expires", "expires_at"),
    sa.Index("scheduler_history_func_name", "func_name", "finished_at"),
    _sparse("key"),
    _sparse("recurring"),
    **TABLE_OPTIONS,
)


def legacy_table(name: str, owner: sa.MetaData | None = None) -> sa.Table:
    return sa.Table(
        name,
        owner or sa.MetaData(),
        sa.Column("id", _ID, primary_key=True),
        sa.Column("factory_method_path", sa.String(255), info=_ANY_TEXT),
        sa.Column("target_method_name", sa.String(255), nullable=False, info=_ANY_TEXT),
        sa.Column("method_arguments", _TEXT),
        sa.Column("serializers", _TEXT),
        sa.Column("key", sa.String(250), info=_ANY_TEXT),
        sa.Column("auth_context", _TEXT),
        sa.Column("execution_time", _DATETIME, nullable=False),
        sa.Column("processing", sa.Boolean, nullable=False),
        sa.Column("created_at", _DATETIME),
        sa.Column("updated_at", _DATETIME),
        sa.Index(sa.schema.conv(f"{name}_due"), "execution_time"),
        sa.Index(sa.schema.conv(f"{name}_key"), "key"),
        **TABLE_OPTIONS,
    )


_calls = legacy_table(DEFAULT_LEGACY_TABLE, metadata)


def is_ours(table: sa.Table) -> bool:
    """Of a reflected table. A legacy table may have any name, so its columns tell."""
    if table.name == VERSION_TABLE or table.name in metadata.tables:
        return True
    return table.name not in MISTRAL_TABLES and set(table.c.keys()) == set(_calls.c.keys())
