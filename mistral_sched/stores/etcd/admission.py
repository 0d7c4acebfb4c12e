"""The notes of limits and pauses, and the lines in which limited jobs wait."""

from __future__ import annotations

import json

from mistral_sched.records import LineHead, Note
from mistral_sched.stores.base import Admission
from mistral_sched.stores.etcd import layout, ops
from mistral_sched.stores.etcd.layout import LIVE, NOBODY
from mistral_sched.stores.etcd.ops import END, Span
from mistral_sched.stores.etcd.registry import EtcdRegistry
from mistral_sched.stores.etcd.snapshot import Snapshot
from mistral_sched.stores.etcd.table import Table


class EtcdAdmission(Admission):
    def __init__(self, table: Table, registry: EtcdRegistry) -> None:
        self._table = table
        self._keys = table.keys
        self._registry = registry

    def note(self, name: str) -> Note | None:
        item = self._table.snapshot().item(self._keys.notes + name)
        return Note(*json.loads(item.value)) if item else None

    def notes(self, prefix: str, due_by: float, limit: int) -> list[Note]:
        def look(snapshot: Snapshot) -> list[Note]:
            index = self._keys.notes_due
            span = Span(index, index + layout.entry(due_by, END))
            [keys] = snapshot.scan([span], 0 if prefix else limit)
            names = [key[len(index + layout.entry(0)) :] for key in keys]
            reads = [ops.get(self._keys.notes + name) for name in names if name.startswith(prefix)]
            found = (item for reply in snapshot.read(reads[:limit]) for item in ops.items(reply))
            return [Note(*json.loads(item.value)) for item in found]

        return self._table.view(look)

    def swap(self, old: Note | None, new: Note | None) -> bool:
        note = old or new
        assert note is not None
        key = self._keys.notes + note.name
        before, after = (
            n and self._keys.notes_due + layout.entry(n.due_at, n.name) for n in (old, new)
        )
        writes = [ops.put(key, json.dumps(new)) if new else ops.delete(key)]
        if before and before != after:
            writes.append(ops.delete(before))
        if after:
            writes.append(ops.put(after))
        condition = ops.holds(key, json.dumps(old)) if old else ops.unchanged(key, 0)
        return self._table.client.write(writes, [condition]).succeeded

    def next_line(self, after: str, before: str, *, owned: bool = False) -> LineHead | None:
        return self._table.view(lambda snapshot: self._next_line(snapshot, after, before, owned))

    def _next_line(
        self, snapshot: Snapshot, after: str, before: str, owned: bool
    ) -> LineHead | None:
        """Lines come in the order of their keys, which is nearly that of their names."""
        roots = [self._keys.due[shelf] for shelf in LIVE]
        while True:
            spans = [Span(f"{root}{after}/{END}", root + before) for root in roots]
            folders = [page[0].split("/")[-3] + "/" for page in snapshot.scan(spans, 1) if page]
            if not folders:
                return None
            after = min(folders).rstrip("/")
            if owned:
                lines = [f"{root}{after}/" for root in roots]
                runs = snapshot.runs(lines, [f"{line}{NOBODY}/" for line in lines])
            else:
                runs = self._registry.vacancies(snapshot, [after]).prefixes(self._keys.due, [after])
            for job in snapshot.records(snapshot.first(map(Span.under, runs), 1)):
                return LineHead(after, job.run_at, job.controls or "")
