"""The jobs of both schedulers, and the engines."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0001"
down_revision = None

ID = sa.String(36).with_variant(sa.String(36, collation="C"), "postgresql")
TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")
DATETIME = sa.DateTime().with_variant(mysql.DATETIME(fsp=6), "mysql", "mariadb")
OPTIONS: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mysql_charset": "utf8mb4",
    "mysql_collate": "utf8mb4_bin",
    "mariadb_engine": "InnoDB",
    "mariadb_charset": "utf8mb4",
    "mariadb_collate": "utf8mb4_bin",
}


def _create(name: str, *parts: sa.schema.SchemaItem) -> None:
    """MySQL cannot undo DDL, so an upgrade that was cut short must be able to start over."""
    table = sa.Table(name, sa.MetaData(), *parts, **OPTIONS)
    table.create(op.get_bind(), checkfirst=True)
    for index in table.indexes:
        index.create(op.get_bind(), checkfirst=True)


def upgrade() -> None:
    _create(
        "scheduled_jobs",
        sa.Column("id", ID, primary_key=True),
        sa.Column("status", sa.SmallInteger, nullable=False, server_default="0"),
        sa.Column("run_at", sa.Double, nullable=False),
        sa.Column("owner", ID),
        sa.Column("captured_at", sa.Double),
        sa.Column("attempt", sa.Integer, nullable=False, server_default="0"),
        sa.Column("crashes", sa.Integer, nullable=False, server_default="0"),
        sa.Column("key", sa.String(250)),
        sa.Column("func_name", sa.String(255), nullable=False),
        sa.Column("factory_name", sa.String(255)),
        sa.Column("arguments", TEXT),
        sa.Column("serializers", TEXT),
        sa.Column("context", TEXT),
        sa.Column("failed_at", sa.Double),
        sa.Column("error", TEXT),
        sa.Column("controls", TEXT),
        sa.Column("queue", sa.String(64), nullable=False, server_default="default"),
        sa.Column("priority", sa.SmallInteger, nullable=False, server_default="0"),
        sa.Column("serial", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("failures", sa.Integer, nullable=False, server_default="0"),
        sa.Column("cancelled", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Index("scheduled_jobs_due", "status", "run_at"),
        sa.Index("scheduled_jobs_key", "key", "status", "run_at"),
        sa.Index(
            "scheduled_jobs_urgent",
            "priority",
            "run_at",
            postgresql_where=sa.text("priority > 0"),
            sqlite_where=sa.text("priority > 0"),
        ),
    )
    if op.get_bind().dialect.name == "postgresql":
        # Room on the page lets a capture update its row without touching an index.
        op.execute("ALTER TABLE scheduled_jobs SET (fillfactor = 45)")

    _create(
        "scheduler_nodes",
        sa.Column("id", ID, primary_key=True),
        sa.Column("name", sa.String(255), nullable=False),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("heartbeat_at", sa.Double, nullable=False),
        sa.Column("stopping", sa.Boolean, nullable=False),
        sa.Column("coordinator", sa.String(64)),
        sa.Column("queues", TEXT, nullable=False),
        sa.Column("role", sa.String(16), nullable=False),
        sa.Column("report", TEXT),
    )

    _create(
        "scheduler_locks",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("turn", sa.Boolean, nullable=False, server_default=sa.false()),
    )

    _create(
        "delayed_calls",
        sa.Column("id", ID, primary_key=True),
        sa.Column("factory_method_path", sa.String(255)),
        sa.Column("target_method_name", sa.String(255), nullable=False),
        sa.Column("method_arguments", TEXT),
        sa.Column("serializers", TEXT),
        sa.Column("key", sa.String(250)),
        sa.Column("auth_context", TEXT),
        sa.Column("execution_time", DATETIME, nullable=False),
        sa.Column("processing", sa.Boolean, nullable=False),
        sa.Column("created_at", DATETIME),
        sa.Column("updated_at", DATETIME),
        sa.Index("delayed_calls_due", "execution_time"),
        sa.Index("delayed_calls_key", "key"),
    )
