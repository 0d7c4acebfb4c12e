"""Cancels and retries many jobs at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mistral_sched.clock import StoreClock
from mistral_sched.controls import queue_of
from mistral_sched.records import Finished
from mistral_sched.stores.base import Session
from mistral_sched.stores.etcd import layout, ops
from mistral_sched.stores.etcd.history import EtcdHistory
from mistral_sched.stores.etcd.layout import FAILED, PENDING, Edit, Record, Shelf
from mistral_sched.stores.etcd.ops import END, Span
from mistral_sched.stores.etcd.queries import is_job_id
from mistral_sched.stores.etcd.snapshot import Snapshot
from mistral_sched.stores.etcd.table import Decision, Table
from mistral_sched.stores.history import Groups, Removed, SelectedJob, Selection

_PAGE = 1000


class EtcdGroups(Groups):
    def __init__(self, table: Table, history: EtcdHistory, clock: StoreClock) -> None:
        self._table = table
        self._history = history
        self._clock = clock

    def select(
        self, selection: Selection, session: Session | None, *, failed: bool
    ) -> list[SelectedJob]:
        def matches(job: Record) -> bool:
            found = (job.key, queue_of(job.queue), job.func_name)
            same = all(wanted in (None, it) for wanted, it in zip(selection, found, strict=True))
            return same and (job.shelf in FAILED) == failed and not job.is_schedule

        def look(snapshot: Snapshot) -> list[Record]:
            keys = self._table.keys
            if selection.key is not None:
                runs = [keys.keyed[shelf] + layout.segment(selection.key) for shelf in Shelf]
                pages = snapshot.scan(map(Span.under, runs), 0)
                return snapshot.records([layout.id_of(key) for page in pages for key in page])
            jobs: list[Record] = []
            start = keys.jobs
            while items := ops.items(
                snapshot.read([ops.scan(Span(start, keys.jobs + END), _PAGE)])[0]
            ):
                jobs += filter(matches, snapshot.parse(items))
                start = f"{items[-1].key}\0"
            return jobs

        jobs = sorted(filter(matches, self._table.view(look)), key=lambda job: job.run_at)
        return [
            SelectedJob(j.id, j.key, j.queue, j.serial or j.shelf is Shelf.UNSETTLED) for j in jobs
        ]

    def cancel(
        self,
        ids: Sequence[str],
        session: Session | None,
        record_of: Callable[[Removed], Finished | None],
    ) -> set[str]:
        def decide(job: Record) -> Decision:
            if job.shelf is Shelf.RUNNING:
                return job._replace(cancelled=True)
            if job.shelf not in PENDING:
                return None
            context = job.call and job.call[-1]
            removed = Removed(
                job.id, job.key, job.func_name, job.attempt, job.controls, context or None
            )
            record = record_of(removed)
            return Edit(job, None, besides=self._history.writes(record) if record else ())

        changed = self._table.change(filter(is_job_id, ids), decide)
        return {job.id for job in changed if job.shelf in PENDING}

    def retry(self, ids: Sequence[str], session: Session | None) -> int:
        def decide(job: Record) -> Decision:
            if job.shelf not in FAILED:
                return None
            clean = job._replace(error=None, failed_at=None, crashes=0, failures=0, cancelled=False)
            clean = clean._replace(postponed=0, progress=None)
            return clean._replace(shelf=job.entering, run_at=self._clock.earliest())

        return len(self._table.change(filter(is_job_id, ids), decide))
