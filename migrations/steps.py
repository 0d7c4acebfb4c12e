"""What the revisions share.

MySQL cannot undo DDL, so a revision that was cut short starts over on what it left. Each step
therefore looks first. For `db upgrade --sql` there is nothing to look at, and every step is taken.
"""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations
from sqlalchemy.dialects import mysql

TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")
_DATETIME = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb")
_MYSQL_OPTIONS = {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}
_TABLE_OPTIONS: dict[str, Any] = {
    f"{dialect}_{option}": value
    for dialect in ("mysql", "mariadb")
    for option, value in _MYSQL_OPTIONS.items()
}


def in_byte_order(length: int) -> sa.String:
    return sa.String(length).with_variant(sa.String(length, collation="C"), "postgresql")


ID = in_byte_order(36)


def counter(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.Integer, nullable=False, server_default="0")


def flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def database(op: Operations) -> str:
    """`sqlite`, `postgresql` or `mysql`."""
    return op.get_context().dialect.name.replace("mariadb", "mysql")


def run(op: Operations, sql: str) -> None:
    """Unlike `op.execute(sql)`, this takes no colon for a parameter."""
    op.execute(sa.DDL(sql.replace("%", "%%")))  # type: ignore[no-untyped-call,unused-ignore]


def has(op: Operations, table: str, part: str | None = None) -> bool:
    """Whether the table, or its column or index `part`, may exist."""
    return op.get_context().as_sql or not lacks(op, table, part)


def lacks(op: Operations, table: str, part: str | None = None) -> bool:
    """Whether the table, or its column or index `part`, may be missing."""
    if op.get_context().as_sql:
        return True
    found = sa.inspect(op.get_bind())
    if not found.has_table(table):
        return True
    if part is None:
        return False
    is_index = part.startswith(f"{table}_")
    parts = found.get_indexes(table) if is_index else found.get_columns(table)
    return all(each["name"] != part for each in parts)


def create_table(op: Operations, name: str, *columns: sa.Column[Any]) -> None:
    if lacks(op, name):
        op.create_table(name, *columns, **_TABLE_OPTIONS)


def drop_table(op: Operations, name: str) -> None:
    if has(op, name):
        op.drop_table(name)


def create_index(
    op: Operations, table: str, suffix: str, *columns: Any, where: str | None = None
) -> None:
    """MySQL has no partial indexes, so there it covers every row."""
    name, only = sa.schema.conv(f"{table}_{suffix}"), sa.text(where) if where else None
    if lacks(op, table, name):
        op.create_index(name, table, columns, postgresql_where=only, sqlite_where=only)


def drop_index(op: Operations, table: str, suffix: str) -> None:
    if has(op, table, f"{table}_{suffix}"):
        op.drop_index(f"{table}_{suffix}", table)


def add(op: Operations, column: sa.Column[Any]) -> str:
    """A change for `alter_table`."""
    sa.Table("any", sa.MetaData(), column)  # only a table's column can be compiled
    return f"ADD COLUMN {sa.schema.CreateColumn(column).compile(dialect=op.get_context().dialect)}"


def alter_table(op: Operations, table: str, *changes: str) -> None:
    """Make all the changes or none. On MySQL, that takes a single statement."""
    for change in [",\n  ".join(changes)] if database(op) == "mysql" else changes:
        run(op, f"ALTER TABLE {table} {change}")


def create_notes(op: Operations) -> None:
    """Only format 0002 has this table."""
    create_table(
        op,
        "scheduler_notes",
        sa.Column("name", in_byte_order(100), primary_key=True),
        sa.Column("version", sa.String(36), nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
        sa.Column("value", TEXT, nullable=False),
    )
    create_index(op, "scheduler_notes", "due", "due_at")


def create_legacy_table(op: Operations, name: str) -> None:
    create_table(
        op,
        name,
        sa.Column("id", ID, primary_key=True),
        sa.Column("factory_method_path", sa.String(255)),
        sa.Column("target_method_name", sa.String(255), nullable=False),
        sa.Column("method_arguments", TEXT),
        sa.Column("serializers", TEXT),
        sa.Column("key", sa.String(250)),
        sa.Column("auth_context", TEXT),
        sa.Column("execution_time", _DATETIME, nullable=False),
        sa.Column("processing", sa.Boolean, nullable=False),
        sa.Column("created_at", _DATETIME),
        sa.Column("updated_at", _DATETIME),
    )
    create_index(op, name, "due", "execution_time")
    create_index(op, name, "key", "key")
