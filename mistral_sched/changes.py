"""Cancels, moves and retries stored jobs, and then wakes whoever that concerns."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from mistral_sched.batches import batched
from mistral_sched.controls import LIMITED, line_of
from mistral_sched.engine.engine import Engine
from mistral_sched.engine.keeping import Keeping
from mistral_sched.errors import SchedulerError
from mistral_sched.job import StoredJob
from mistral_sched.records import Finished
from mistral_sched.stores.base import Session
from mistral_sched.stores.history import Groups, Removed, SelectedJob, Selection

if TYPE_CHECKING:
    from mistral_sched.scheduler import Scheduler

_BATCH = 1000
"""Each is a short transaction, so that no engine waits long for its locks."""
_CLOCK_AGE = 5.0


class Changes:
    def __init__(
        self,
        scheduler: Scheduler,
        left_unowned: Callable[[Collection[str]], None],
        tell_to_stop: Callable[[], None],
    ) -> None:
        self._store = scheduler.store
        self._results = scheduler.results
        self._keeping = Keeping(scheduler.store, scheduler.settings)
        self._left_unowned = left_unowned
        self._tell_to_stop = tell_to_stop

    def cancel(self, job_id: str, session: Session | None, engine: Engine | None) -> bool:
        store = self._store
        job = store.get(job_id, session)
        if job is None or job.state == "failed":
            return False
        engine = engine if session is None else None
        with engine.holding_back(job.id) if engine else contextlib.nullcontext():
            if store.groups:
                cancelled = bool(self._cancel(store.groups, [job.id], session))
            else:
                cancelled = store.cancel(job.id, session)
        if cancelled:
            self._wake(session, [_selected(job)], moved=False)
        else:
            self._then(session, self._tell_to_stop)
        return cancelled

    def reschedule(self, job_id: str, due: float, session: Session | None) -> bool:
        job = self._store.get(job_id, session)
        if not (job and job.state == "waiting" and self._store.reschedule(job.id, due, session)):
            return False
        self._wake(session, [_selected(job)], moved=True)
        return True

    def retry(self, job_id: str) -> bool:
        job = self._store.get(job_id)
        if job is None or not self._store.retry(job.id):
            return False
        self._wake(None, [_selected(job)], moved=True)
        return True

    def cancel_all(self, groups: Groups, selection: Selection, session: Session | None) -> int:
        members = groups.select(selection, session, failed=False)
        try:
            batches = _paced(members, groups, session)
            count = sum(len(self._cancel(groups, ids, session)) for ids in batches)
        finally:
            self._wake(session, members, moved=False)
        if count < len(members):
            self._then(session, self._tell_to_stop)
        return count

    def retry_all(self, groups: Groups, selection: Selection, session: Session | None) -> int:
        members = groups.select(selection, session, failed=True)
        try:
            batches = _paced(members, groups, session)
            return sum(groups.retry(ids, session) for ids in batches)
        finally:
            self._wake(session, members, moved=True)

    def settle(self, keys: Collection[str | None]) -> None:
        """Best effort: the next heartbeat tries again."""
        for some in batched([key for key in keys if key is not None], _BATCH):
            with contextlib.suppress(SchedulerError):
                self._left_unowned(self._store.keys.settle(some).queues)

    def _cancel(self, groups: Groups, ids: Sequence[str], session: Session | None) -> set[str]:
        self._store.clock.sync(_CLOCK_AGE)
        records = []

        def record_of(job: Removed) -> Finished | None:
            records.append(record := self._keeping.record_of_removed(job))
            return record

        removed = groups.cancel(ids, session, record_of)
        if any(records):
            self._then(session, self._results.note_ended)
        return removed

    def _wake(self, session: Session | None, jobs: Sequence[SelectedJob], *, moved: bool) -> None:
        def wake() -> None:
            self.settle({job.key for job in jobs if job.takes_turns})
            # A cancelled job may have been the one that its limit had room for.
            self._left_unowned({job.line for job in jobs if moved or job.line.startswith(LIMITED)})

        self._then(session, wake)

    def _then(self, session: Session | None, step: Callable[[], None]) -> None:
        if session is None:
            step()
        else:
            self._store.after_commit(session, step)


def _selected(job: StoredJob) -> SelectedJob:
    line = line_of(job.limit, job.queue) if job.limit else job.queue
    return SelectedJob(job.id, job.key, line, job.serial or job.blocked)


def _paced(
    jobs: Sequence[SelectedJob], groups: Groups, session: Session | None
) -> Iterator[Sequence[str]]:
    for index, ids in enumerate(batched([job.id for job in jobs], _BATCH)):
        if index and session is None:  # a caller's transaction keeps its locks anyway
            time.sleep(groups.pause)
        yield ids
