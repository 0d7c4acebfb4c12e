"""`expire_after`: when a job expires, and what becomes of it."""

from __future__ import annotations

from mistral_sched.config.settings import Settings
from mistral_sched.controls import readable
from mistral_sched.records import FAILED, Edit, Job
from mistral_sched.rules import workflows
from mistral_sched.rules.outcomes import record_of


def counted_from(job: Job, due: float) -> float | None:
    """The job's `expires_at`. A user who sets its due time starts the count. A retry does not."""
    after = readable(job.options).expire_after
    return None if after is None else due + after


def expire(job: Job, now: float, settings: Settings) -> Edit | None:
    """A running job is left alone, and a failed one stays until somebody sees to it."""
    if job.running or job.state in FAILED or not job.has_expired(now):
        return None
    outcome = "cancelled" if job.cancelled else "expired"
    return workflows.removed(job, outcome, record_of(job, outcome, now, settings), now)
