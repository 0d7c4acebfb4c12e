"""What a user's request does to a job. Each rule gives None for a job that it does not concern."""

from __future__ import annotations

from mistral_sched.config.settings import Settings
from mistral_sched.records import FAILED, Edit, Job, State
from mistral_sched.rules import expiry, states, workflows
from mistral_sched.rules.outcomes import record_of

_CLEAN_SLATE = {
    **dict.fromkeys(("crashes", "failures", "postponed"), 0),
    **dict.fromkeys(("error", "failed_at", "progress", "tried_by")),
    "cancelled": False,
}


def cancel(job: Job, now: float, settings: Settings) -> Edit | None:
    """A waiting job is removed. A running one is marked, so that it stops for good."""
    if workflows.gather_of(job):  # even if a child has made it fail, since it may yet go on
        return None if job.cancelled else workflows.wind_up(job, purged=False)
    if job.tick or job.state in FAILED:
        return None
    if job.running:
        return None if job.cancelled else Edit(job, {"cancelled": True})
    return workflows.removed(job, "cancelled", record_of(job, "cancelled", now, settings), now)


def reschedule(job: Job, run_at: float) -> Edit | None:
    """The job loses its owner, whose timer is now wrong, and any slot of its limit.

    The new token makes every edit that was based on the old time miss.
    """
    if job.tick or job.state in FAILED or job.running or job.cancelled:
        return None
    if (awaited := workflows.awaited_by(job)) and awaited.kind != "sleep":
        return None
    state = states.past_key(job) if job.state in (State.READY, State.HELD_LIMIT) else job.state
    return Edit(
        job, {**_due_at(job, run_at), "state": state, "owner": None, "token": job.token + 1}
    )


def retry(job: Job, now: float) -> Edit | None:
    """A failed job is due now, with a clean slate. Only `attempt`, `errors` and steps go on."""
    if job.tick or job.state not in FAILED:
        return None
    edit = Edit(job, {**_CLEAN_SLATE, "state": states.past_merge(job), **_due_at(job, now)})
    return workflows.tell_parent(edit, now)


def _due_at(job: Job, run_at: float) -> dict[str, float | None]:
    if job.expires_at is None:
        return {"run_at": run_at}
    return {"run_at": run_at, "expires_at": expiry.counted_from(job, run_at)}
