"""Engines and workers that were evicted, each kept for an hour as a note.

The note falls due when the hour is over. So it costs the heartbeats nothing until one of them
finds it, and removes it.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from typing import NamedTuple

from mistral_sched.records import Node, Note, new_ids
from mistral_sched.stores.base import Store
from mistral_sched.stores.survey import Search

KEPT_FOR = 3600.0
MAX_JOBS = 20
_PREFIX = "lost/"
_EFFORT = 2000  # its jobs wait while they are looked for
_MAX_READ = 1000


class LostNode(NamedTuple):
    node: Node
    lost_at: float
    jobs: dict[str, str]
    """The function of each job that it was running, by id."""


def note(store: Store, node: Node, now: float) -> None:
    """Call this before the node's jobs are adopted."""
    if store.admission is None:
        return
    running = store.find(Search("running", owner=node.id), MAX_JOBS, _EFFORT).jobs
    jobs = {job.id: job.func_name for job in running if job.owner == node.id}
    value = json.dumps(LostNode(node._replace(report=None), now, jobs))
    store.admission.swap(None, Note(_PREFIX + node.id, new_ids(1)[0], now + KEPT_FOR, value))


def forget_expired(store: Store, notes: Iterable[Note], now: float) -> None:
    for each in notes:
        if each.name.startswith(_PREFIX) and each.due_at <= now:
            store._require_admission().swap(each, None)


def recent(store: Store, now: float) -> list[LostNode]:
    """The latest first."""
    notes = store.admission.notes(_PREFIX, now + 2 * KEPT_FOR, _MAX_READ) if store.admission else []
    lost = []
    for each in reversed(notes):
        with contextlib.suppress(ValueError, TypeError):  # another version may have written it
            fields, lost_at, jobs = json.loads(each.value)
            if each.due_at > now:
                lost.append(LostNode(Node(*fields), lost_at, jobs))
    return lost
