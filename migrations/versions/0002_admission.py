"""Indexes by queue, notes for limits and pauses, history, and a way to admit older engines later.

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

TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")
HISTORY = "scheduler_history"


def in_byte_order(length: int) -> sa.String:
    return sa.String(length).with_variant(sa.String(length, collation="C"), "postgresql")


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
        sa.Column("name", in_byte_order(100), primary_key=True),
        sa.Column("version", sa.String(36), nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
        sa.Column("value", TEXT, nullable=False),
        indexes=[NewIndex("scheduler_notes", "scheduler_notes_due", "due_at")],
        kept="name LIKE 'pause/%'",
    ),
    NewColumn("scheduled_jobs", sa.Column("postponed", sa.Integer), disposable=True),
    NewColumn("scheduled_jobs", sa.Column("progress", TEXT), disposable=True),
    NewTable(
        HISTORY,
        sa.Column("id", in_byte_order(36), primary_key=True),
        sa.Column("outcome", sa.String(16), nullable=False),
        sa.Column("finished_at", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.Column("func_name", in_byte_order(255), nullable=False),
        sa.Column("queue", sa.String(64), nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("node", sa.String(255), nullable=False),
        sa.Column("started_at", sa.Double),
        sa.Column("recurring", sa.String(200)),
        sa.Column("typed", sa.Boolean, nullable=False),
        sa.Column("result", TEXT),
        sa.Column("error", TEXT),
        sa.Column("node_id", sa.String(36)),
        sa.Column("key", sa.String(250)),
        indexes=[
            NewIndex(HISTORY, f"{HISTORY}_finished", "finished_at"),
            NewIndex(HISTORY, f"{HISTORY}_expires", "expires_at"),
            NewIndex(HISTORY, f"{HISTORY}_func_name", "func_name", "finished_at"),
            *(
                NewIndex(
                    *(HISTORY, f"{HISTORY}_{column}", column, "finished_at"),
                    where=f'"{column}" IS NOT NULL',
                    or_whole=True,
                )
                for column in ("key", "recurring")
            ),
        ],
    ),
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
