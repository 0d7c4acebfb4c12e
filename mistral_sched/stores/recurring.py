"""What every store must decide about a schedule."""

from __future__ import annotations

import contextlib
from datetime import datetime, timezone

from mistral_sched.controls import Controls
from mistral_sched.errors import InvalidJob
from mistral_sched.job import RecurringJob
from mistral_sched.records import NewJob
from mistral_sched.recurrence import Recurrence


def keeps_its_tick(stored_controls: str, schedule: NewJob) -> bool:
    """Whether `schedule` has the times of the one that is stored under its name."""
    wanted = schedule.controls and schedule.controls.recurrence
    return wanted is not None and wanted.same_times(_recurrence(stored_controls))


def describe(
    controls: str, func_name: str, queue: str, next_at: float, error: str | None
) -> RecurringJob:
    name, cron, every, zone, catch_up = _recurrence(controls)
    next_run_at = datetime.fromtimestamp(next_at, timezone.utc)
    return RecurringJob(name, func_name, queue, cron, every, zone, catch_up, next_run_at, error)


def _recurrence(controls: str) -> Recurrence:
    with contextlib.suppress(InvalidJob):
        if recurrence := Controls.from_json(controls).recurrence:
            return recurrence
    return Recurrence("(unreadable)", None, None, "", catch_up=False)
