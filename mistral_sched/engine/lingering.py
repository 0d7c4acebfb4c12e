"""Keeps a job from starting again while a call of it that has timed out still runs.

A thread cannot be killed, so its attempt is recorded as failed without it. Until the call returns,
a note in the store names its node, and no retry starts anywhere. The note dies with the node.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mistral_sched.records import Note, new_ids
from mistral_sched.stores.base import Store
from mistral_sched.stores.pauses import NEVER

_PREFIX = "lingering/"
_MAX_SWEPT = 1000

_pid_by_job: dict[str, int] = {}
"""The calls in this process. They outlast their engine, and are not in a fork."""


def is_here(job_id: str) -> bool:
    return job_id in _pid_by_job and _pid_by_job.get(job_id) == os.getpid()


def note_of(store: Store, job_id: str) -> Note | None:
    """Its value is the node where a call of the job lingers, if that node is alive."""
    return store.admission.note(_PREFIX + job_id) if store.admission else None


if TYPE_CHECKING:
    from mistral_sched.engine.attempt import Attempt


class Lingering:
    """Only the recorder's thread writes to the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._notes: dict[str, Note] = {}
        self._returned: deque[str] = deque()
        self._unshown: deque[Attempt] = deque()

    def add(self, run: Attempt) -> None:
        if run.awaits_call:  # it stays captured, which is what holds a retry back
            self._unshown.append(run)
        else:
            _pid_by_job[run.capture.id] = os.getpid()

    def remove(self, run: Attempt) -> None:
        _pid_by_job.pop(run.capture.id, None)
        self._returned.append(run.capture.id)

    def holds_back(self, job_id: str) -> bool:
        if is_here(job_id):
            return True
        note = note_of(self._store, job_id)
        return bool(note and note != self._notes.get(job_id) and note.value in self._live_nodes())

    def announce(self, runs: Sequence[Attempt]) -> None:
        """Call this before their failures are stored."""
        admission = self._store.admission
        captures = [run.capture for run in runs if run.timed_out and is_here(run.capture.id)]
        if not (admission and captures):
            return
        notes, live = admission.notes(_PREFIX, NEVER, _MAX_SWEPT), self._live_nodes()
        for old in notes:
            if old.value not in live:
                admission.swap(old, None)
        for capture in captures:
            note = Note(_PREFIX + capture.id, new_ids(1)[0], NEVER, capture.owner)
            self._notes[capture.id] = note  # first, because a write that raises may have landed
            admission.swap(admission.note(note.name), note)

    def update_store(self) -> None:
        """Remove the notes of calls that have returned, and show the others as timed out."""
        while self._returned:
            job_id = self._returned[0]
            if job_id in self._notes and not is_here(job_id):
                self._store._require_admission().swap(self._notes[job_id], None)
                del self._notes[job_id]
            self._returned.popleft()
        while self._unshown:
            run = self._unshown[0]
            if run.outcome.failure and not run.finished_at:
                self._store._show_error(run.capture, run.outcome.failure.error)
            self._unshown.popleft()

    def _live_nodes(self) -> set[str]:
        return {node.id for node in self._store.registry.nodes()}
