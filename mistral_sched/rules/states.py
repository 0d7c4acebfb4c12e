"""A job passes its holds in order: `if_waiting`, its key's turn, its limit. Then it is ready."""

from __future__ import annotations

from typing import Any

from mistral_sched.controls import readable
from mistral_sched.records import Job, State


def on_arrival(job: Job) -> State:
    """For a job that is new, or revived."""
    if job.has_steps:
        return past_merge(job)
    if job.key is not None and (job.serial or readable(job.options).if_waiting != "add"):
        return State.HELD_NEW
    return past_key(job)


def past_merge(job: Job) -> State:
    """For a job that `if_waiting` has kept, or that a user retries."""
    return State.HELD_KEY if job.serial else past_key(job)


def past_key(job: Job) -> State:
    return State.READY if job.limit_name is None else State.HELD_UNTIL_DUE


def waiting_again(job: Job) -> dict[str, Any]:
    """The changes that end a capture. The job keeps its key's turn, and frees its limit's slot."""
    if job.limit_name is None:
        return {"captured_at": None}
    return {"captured_at": None, "owner": None, "state": State.HELD_UNTIL_DUE}


def has_slot(job: Job) -> bool:
    """Whether a captured job's limit lets it start. A job taken over in a crash must ask again."""
    return job.limit_name is None or job.token == job.slot_token
