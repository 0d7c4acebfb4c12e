"""`if_waiting` and `serial`: what becomes of the jobs that share a key.

At most one serial job of a key has the turn, which means that it is past `HELD_KEY`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mistral_sched.controls import readable
from mistral_sched.records import Job, State
from mistral_sched.rules.states import past_merge
from mistral_sched.rules.workflows import after_key

_TO_START = (State.READY, State.HELD_UNTIL_DUE, State.HELD_LIMIT)
PAST_KEY = (*_TO_START, State.HELD_CHILDREN, State.HELD_SIGNAL)
PAST_MERGE = (*_TO_START, State.HELD_KEY)
"""The states in which `if_waiting` may find a job waiting."""


class Verdict(NamedTuple):
    states: dict[str, State | None]
    """The new state of each job that changes, by id. None removes it."""
    skipped: dict[str, str]
    """For each arrival that was skipped, the id of the job that waits in its place."""


def settle(arrivals: Sequence[Job], settled: Sequence[Job], now: float) -> Verdict:
    """Judge one key's arrivals in order, then give the turn to its first serial job.

    `settled` must have the job with the turn and the first that is held for it. If an arrival
    skips, it must also have one job that waits, and if one replaces, all of those.
    """
    verdict = Verdict({}, {})
    left = _merge(arrivals, settled, verdict, now) if arrivals else settled
    if held := [job for job in left if verdict.states.get(job.id, job.state) is State.HELD_KEY]:
        first = min(held, key=_due_order)
        turn = [job for job in left if job.serial and job.state in PAST_KEY]
        if all(_yields(job, first) for job in turn):
            verdict.states.update({job.id: State.HELD_KEY for job in turn})
            verdict.states[first.id] = after_key(first)
    return verdict


def _merge(
    arrivals: Sequence[Job], settled: Sequence[Job], verdict: Verdict, now: float
) -> list[Job]:
    """Return the jobs that are left."""
    left = list(settled)
    # A job that has expired, or was cancelled and then lost its engine, waits only to be dropped.
    waiting = [j for j in settled if not (_stays(j) or j.cancelled or j.has_expired(now))]
    waiting_id = min(waiting, key=lambda job: (job.state, _due_order(job))).id if waiting else None
    for job in arrivals:
        if_waiting = readable(job.options).if_waiting
        if if_waiting == "skip" and waiting_id:
            verdict.states[job.id], verdict.skipped[job.id] = None, waiting_id
            continue
        # A revived job must not replace one that came after it. Ids rise.
        is_outdated = job.failed_at is not None and (waiting_id or "") > job.id
        if if_waiting == "replace" and not (is_outdated or job.has_expired(now)):
            verdict.states.update({other.id: None for other in left if not _stays(other)})
            left, waiting_id = [other for other in left if _stays(other)], None
        left.append(job)
        verdict.states[job.id] = past_merge(job)
        waiting_id = waiting_id or (None if _stays(job) or job.has_expired(now) else job.id)
    return left


def _stays(job: Job) -> bool:
    return job.running or not job.replaceable


def _yields(job: Job, to: Job) -> bool:
    return not (job.running or job.postponed or job.has_steps) and _due_order(to) < _due_order(job)


def _due_order(job: Job) -> tuple[float, str]:
    return job.run_at, job.id
