"""Applies a rule to jobs that others may be changing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from mistral_sched.records import FAILED, Edit, Job
from mistral_sched.stores.base import Store, Transaction
from mistral_sched.stores.queries import Filter


def change_jobs(
    store: Store,
    jobs: Sequence[Job],
    rule: Callable[[Job], Edit | None],
    tx: Transaction = None,
    *,
    wait: bool = True,
) -> list[Edit]:
    """Return the edits made. A job that has changed since it was read is read and judged again.

    Without `wait`, a job that somebody has locked is left alone.
    """
    made: list[Edit] = []
    while edits := [edit for job in jobs if (edit := rule(job))]:
        changed = store.change(edits, tx, wait=wait)
        made += [edit for edit in edits if edit.job.id in changed]
        if len(changed) == len(edits):
            break
        missed = {edit.job.id: edit for edit in edits if edit.job.id not in changed}
        jobs = [job for job in store.get(missed, tx) if wait or not missed[job.id].applies(job)]
    return made


def purge_failed(store: Store, older_than: float, limit: int) -> int:
    """Remove up to `limit` jobs that failed at least so long ago. Return how many."""
    store.clock.sync(math.inf)  # until it is read, the latest time would cover every job
    jobs = store.find(
        Filter(states=FAILED, failed_by=store.clock.latest() - older_than), limit
    ).jobs
    return len(store.change([Edit(job, None) for job in jobs])) if jobs else 0
