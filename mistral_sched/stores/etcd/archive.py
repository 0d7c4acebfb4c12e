"""Whole jobs, on their way to or from another store."""

from __future__ import annotations

from collections.abc import Sequence

from mistral_sched.errors import InvalidJob
from mistral_sched.records import Call, JobRecord, Status
from mistral_sched.stores.base import Archive
from mistral_sched.stores.etcd import layout, ops
from mistral_sched.stores.etcd.layout import LIVE, Edit, Record, Shelf
from mistral_sched.stores.etcd.snapshot import Snapshot
from mistral_sched.stores.etcd.table import Table

_SHARED = [name for name in JobRecord._fields if name not in ("status", "call")]


class EtcdArchive(Archive):
    def __init__(self, table: Table) -> None:
        self._table = table

    def dump(self, after_id: str, limit: int) -> list[JobRecord]:
        def look(snapshot: Snapshot) -> list[JobRecord]:
            root = self._table.keys.jobs
            (reply,) = snapshot.read(
                [ops.scan(ops.Span(f"{root}{after_id}\0", root + ops.END), limit)]
            )
            return [
                _dumped(*pair) for pair in snapshot.with_calls(snapshot.parse(ops.items(reply)))
            ]

        return self._table.view(look)

    def restore(self, records: Sequence[JobRecord]) -> int:
        return len(self._table.apply(map(_restored, records)))


def _dumped(job: Record, call: Call) -> JobRecord:
    status = Status.LIVE if job.shelf in LIVE else Status[job.shelf.name]
    record = JobRecord(status=status, call=call, **{name: getattr(job, name) for name in _SHARED})
    return record._replace(crashes=job.crashes + (job.shelf is Shelf.RUNNING))


def _restored(record: JobRecord) -> Edit:
    if "/" in record.id or not (record.id.isascii() and record.id.isprintable()):
        raise InvalidJob(f"etcd cannot hold the id {record.id!r}: use ASCII, and no slash")
    job = Record(
        revision=0,
        shelf=Shelf.WAITING if record.status is Status.LIVE else Shelf[record.status.name],
        func_name=record.call.func_name,
        call=layout.short_call(record.call),
        owner=None,
        captured_at=None,
        **{name: getattr(record, name) for name in _SHARED},
    )
    return Edit(None, job, record.call)
