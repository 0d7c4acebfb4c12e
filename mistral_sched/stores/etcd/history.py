"""The records of finished jobs, and the progress of running ones."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence

from mistral_sched.batches import batched
from mistral_sched.clock import StoreClock
from mistral_sched.records import Capture, Finished
from mistral_sched.stores.etcd import layout, ops
from mistral_sched.stores.etcd.layout import FAILED, Edit, Record
from mistral_sched.stores.etcd.ops import END, Op, Span
from mistral_sched.stores.etcd.queries import is_job_id
from mistral_sched.stores.etcd.snapshot import Snapshot
from mistral_sched.stores.etcd.table import Decision, Table
from mistral_sched.stores.history import Completion, History, Lookup

_INDEXED = ("key", "recurring", "func_name")  # the likeliest to be rare first
_PAGE = 100
_PER_REQUEST = 16


class EtcdHistory(History):
    def __init__(self, table: Table, clock: StoreClock) -> None:
        self._table = table
        self._keys = table.keys
        self._clock = clock
        self._by_time = f"{table.keys.ended_by}time/"
        self._by_expiry = f"{table.keys.ended_by}expiry/"

    def writes(self, record: Finished) -> list[Op]:
        value = ops.put(self._keys.ended + record.id, json.dumps(record))
        return [value, *map(ops.put, self._entries(record))]

    def _entries(self, record: Finished) -> list[str]:
        runs = [self._by_time, *self._runs(record)]
        entries = [run + layout.entry(record.finished_at, record.id) for run in runs]
        return [*entries, self._by_expiry + layout.entry(record.expires_at, record.id)]

    def _runs(self, values: Finished | Lookup) -> list[str]:
        given = ((name, getattr(values, name)) for name in _INDEXED)
        root = self._keys.ended_by
        return [f"{root}{name}/{layout.segment(text)}" for name, text in given if text is not None]

    def finish(self, completions: Sequence[Completion]) -> set[str]:
        by_id = {capture.id: (capture, record) for capture, record in completions}

        def decide(job: Record) -> Decision:
            capture, record = by_id[job.id]
            if not job.held_by(capture):
                return None
            return Edit(job, None, besides=self.writes(record._replace(key=job.key)))

        return {job.id for job in self._table.change(by_id, decide)}

    def save_progress(self, reports: Sequence[tuple[Capture, str]]) -> None:
        by_id = {capture.id: (capture, text) for capture, text in reports}

        def decide(job: Record) -> Decision:
            capture, text = by_id[job.id]
            return job._replace(progress=text) if job.held_by(capture) else None

        self._table.change(by_id, decide)

    def unended(self, ids: Collection[str]) -> set[str]:
        jobs = self._table.records(list(filter(is_job_id, ids)))
        return {job.id for job in jobs if job.shelf not in FAILED}

    def find(self, lookup: Lookup, limit: int) -> list[Finished]:
        now = self._clock.earliest()
        wanted = {n: getattr(lookup, n) for n in _INDEXED if getattr(lookup, n) is not None}

        def matching(snapshot: Snapshot, ids: Sequence[str]) -> list[Finished]:
            live = (record for record in self._read(snapshot, ids) if record.expires_at > now)
            return [r for r in live if all(getattr(r, n) == text for n, text in wanted.items())]

        def look(snapshot: Snapshot) -> list[Finished]:
            if lookup.id is not None:
                return matching(snapshot, [lookup.id] if is_job_id(lookup.id) else [])
            runs = self._runs(lookup)
            run = runs[0] if runs else self._by_time
            end = run + (layout.entry(*lookup.before) if lookup.before else END)
            found: list[Finished] = []
            while len(found) < limit:
                [keys] = snapshot.scan([Span(run, end)], min(limit, _PAGE), sort_order="DESCEND")
                if not keys:
                    break
                found += matching(snapshot, list(map(layout.id_of, keys)))
                end = keys[-1]
            return found[:limit]

        return self._table.view(look)

    def _read(self, snapshot: Snapshot, ids: Sequence[str]) -> list[Finished]:
        replies = snapshot.read([ops.get(self._keys.ended + i) for i in ids], _PER_REQUEST)
        return [Finished(*json.loads(item.value)) for reply in replies for item in ops.items(reply)]

    def prune(self, limit: int) -> int:
        expired = layout.between(self._by_expiry, 0, self._clock.earliest())
        records = self._table.view(lambda view: self._read(view, view.first([expired], limit)))
        for some in batched(records, _PER_REQUEST):
            keys = [key for r in some for key in (self._keys.ended + r.id, *self._entries(r))]
            self._table.client.write(list(map(ops.delete, keys)))
        return len(records)

    def restore(self, records: Sequence[Finished]) -> int:
        added = 0
        for record in records:
            absent = [
                ops.unchanged(root + record.id, 0) for root in (self._keys.ended, self._keys.jobs)
            ]
            added += self._table.client.write(self.writes(record), absent).succeeded
        return added
