"""The jobs of both schedulers, and the engines."""

import sqlalchemy as sa
from alembic.operations import Operations

from mistral_sched.migrations import steps
from mistral_sched.migrations.steps import ID, TEXT, counter, flag

revision = "0001"
down_revision = None

JOBS = "scheduled_jobs"


def upgrade(op: Operations) -> None:
    steps.create_table(
        op,
        JOBS,
        sa.Column("id", ID, primary_key=True),
        sa.Column("status", sa.SmallInteger, nullable=False, server_default="0"),
        sa.Column("run_at", sa.Double, nullable=False),
        sa.Column("owner", ID),
        sa.Column("captured_at", sa.Double),
        counter("attempt"),
        counter("crashes"),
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
        flag("serial"),
        counter("failures"),
        flag("cancelled"),
    )
    steps.create_index(op, JOBS, "due", "status", "run_at")
    steps.create_index(op, JOBS, "key", "key", "status", "run_at")
    steps.create_index(op, JOBS, "urgent", "priority", "run_at", where="priority > 0")
    if steps.database(op) == "postgresql":
        # Room on the page lets a capture update its row without touching an index.
        op.execute(f"ALTER TABLE {JOBS} SET (fillfactor = 45)")

    steps.create_table(
        op,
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
    steps.create_table(
        op,
        "scheduler_locks",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        flag("turn"),
    )
    steps.create_legacy_table(op, "delayed_calls")
