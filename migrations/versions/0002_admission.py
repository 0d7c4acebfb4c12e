"""Indexes by queue, notes for limits and pauses, history, and a way to admit older engines."""

import sqlalchemy as sa
from alembic.operations import Operations

from mistral_sched.migrations import steps
from mistral_sched.migrations.steps import ID, TEXT, in_byte_order

revision = "0002"
down_revision = "0001"

JOBS, NOTES, HISTORY = "scheduled_jobs", "scheduler_notes", "scheduler_history"
COLUMNS = (
    # Not in a table of its own, which engines would need a new grant to read.
    ("mistral_sched_version", "compatible_from", sa.String(32)),
    (JOBS, "postponed", sa.Integer()),
    (JOBS, "progress", TEXT),
)
JOB_INDEXES = ("queue", "blocked", "queue_urgent")


def upgrade(op: Operations) -> None:
    for table, name, kind in COLUMNS:
        if steps.lacks(op, table, name):
            op.add_column(table, sa.Column(name, kind))
    if steps.database(op) == "postgresql":
        for suffix in JOB_INDEXES:  # an interrupted upgrade by 0.2.0 leaves an invalid one
            op.execute(f"DROP INDEX IF EXISTS {JOBS}_{suffix}")
        op.alter_column(JOBS, "queue", type_=in_byte_order(64))
    steps.create_index(op, JOBS, "queue", "status", "queue", "run_at")
    if steps.database(op) != "mysql":
        steps.create_index(op, JOBS, "blocked", "key", "run_at", "id", where="status = 4")
        urgent = ("queue", "priority", "run_at")
        steps.create_index(op, JOBS, "queue_urgent", *urgent, where="priority > 0")

    steps.create_notes(op)
    steps.create_table(
        op,
        HISTORY,
        sa.Column("id", ID, primary_key=True),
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
    )
    steps.create_index(op, HISTORY, "finished", "finished_at")
    steps.create_index(op, HISTORY, "expires", "expires_at")
    steps.create_index(op, HISTORY, "func_name", "func_name", "finished_at")
    for name in ("key", "recurring"):
        steps.create_index(op, HISTORY, name, name, "finished_at", where=f'"{name}" IS NOT NULL')


def downgrade(op: Operations) -> None:
    steps.drop_table(op, HISTORY)
    steps.drop_table(op, NOTES)
    for suffix in JOB_INDEXES:
        steps.drop_index(op, JOBS, suffix)
    if steps.database(op) == "postgresql":
        op.alter_column(JOBS, "queue", type_=sa.String(64))
    for table, name, _ in COLUMNS:
        if steps.has(op, table, name):
            op.drop_column(table, name)
