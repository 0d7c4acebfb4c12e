"""Says which job a line of the log is from."""

from __future__ import annotations

import logging

from mistral_sched.engine import current
from mistral_sched.records import Job

_NO_JOB = "-"


class JobLogFilter(logging.Filter):
    """Add it to a handler. It gives each record `job_id`, `job_function` and `job_attempt`.

    Outside a job they are "-", so that one format serves every line.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        state = current.active.get()
        mark(record, state.job if state else None)
        return super().filter(record)


def mark(record: logging.LogRecord, job: Job | None) -> None:
    """A record keeps what it has: it may come from another thread or process."""
    fields = vars(record)
    fields.setdefault("job_id", job.id if job else _NO_JOB)
    fields.setdefault("job_function", job.function if job else _NO_JOB)
    fields.setdefault("job_attempt", job.attempt if job else _NO_JOB)
