"""An index of due jobs by queue, and a place for later schemas to admit older engines.

Upgrades, `db upgrade --sql` and downgrades are all derived from `ADDITIONS`.
"""

import sqlalchemy as sa

from mistral_sched.stores.sql.migration.additions import Addition, NewColumn, NewIndex

revision = "0002"
down_revision = "0001"
compatible_from = None  # engines of 0001 refuse to start on any later schema

ADDITIONS: list[Addition] = [
    # Not in a table of its own, which engines would need a new grant to read.
    NewColumn("mistral_sched_version", sa.Column("compatible_from", sa.String(32))),
    NewIndex("scheduled_jobs", "scheduled_jobs_queue", "status", "queue", "run_at"),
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
