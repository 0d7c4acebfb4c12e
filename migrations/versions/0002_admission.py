"""Indexes by queue, notes for limits and pauses, and a way to admit older engines later.

Upgrades, `db upgrade --sql` and downgrades are all derived from `ADDITIONS`.
"""

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from mistral_sched.stores.sql.migration.additions import (
    Addition,
    ByteOrder,
    NewColumn,
    NewIndex,
    NewTable,
)

revision = "0002"
down_revision = "0001"
compatible_from = None  # engines of 0001 refuse to start on any later schema

NAME = sa.String(100).with_variant(sa.String(100, collation="C"), "postgresql")

ADDITIONS: list[Addition] = [
    # Not in a table of its own, which engines would need a new grant to read.
    NewColumn("mistral_sched_version", sa.Column("compatible_from", sa.String(32))),
    ByteOrder("scheduled_jobs", "queue", length=64),
    NewIndex("scheduled_jobs", "scheduled_jobs_queue", "status", "queue", "run_at"),
    NewIndex("scheduled_jobs", "scheduled_jobs_blocked", "key", "run_at", "id", where="status = 4"),
    NewIndex(
        "scheduled_jobs",
        "scheduled_jobs_queue_urgent",
        "queue",
        "priority",
        "run_at",
        where="priority > 0",
    ),
    NewTable(
        "scheduler_notes",
        sa.Column("name", NAME, primary_key=True),
        sa.Column("version", sa.String(36), nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
        sa.Column(
            "value", sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb"), nullable=False
        ),
        kept="name LIKE 'pause/%'",
    ),
    NewIndex("scheduler_notes", "scheduler_notes_due", "due_at"),
]

_STATUSES = range(5)
_CONTROLS = ("retry", "if_waiting", "serial", "priority", "timeout", "queue", "key", "recurrence")
_FIELDS = {"retry": 4, "recurrence": 5}


def unknown_before(status: int, controls: dict[str, object]) -> list[str]:
    """What 0001 would not understand of a job."""
    unknown = [] if status in _STATUSES else [f"status {status}"]
    for name, value in controls.items():
        longer = isinstance(value, list) and len(value) > _FIELDS.get(name, 0)
        if name not in _CONTROLS or longer:
            unknown.append(f"control {name}")
    return unknown
