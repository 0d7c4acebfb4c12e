"""Whole rows, on their way to or from another store."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from mistral_sched.records import JobRecord, Status
from mistral_sched.stores.base import Archive
from mistral_sched.stores.sql.conditions import CAPTURED
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.pool import Link
from mistral_sched.stores.sql.schema import CALL_COLUMNS, jobs
from mistral_sched.stores.sql.table import read_call


class SqlArchive(Archive):
    def __init__(self, db: Database) -> None:
        self._db = db

    def dump(self, after_id: str, limit: int) -> list[JobRecord]:
        statement = (
            sa.select(jobs, CAPTURED.label("captured"))
            .where(jobs.c.id > after_id)
            .order_by(jobs.c.id)
            .limit(limit)
        )
        rows = self._db.for_caller(lambda link: link.execute(statement).mappings().all())
        return [_record(dict(row)) for row in rows]

    def restore(self, records: Sequence[JobRecord]) -> int:
        present = sa.select(jobs.c.id).where(jobs.c.id.in_([record.id for record in records]))

        def work(link: Link) -> int:
            with link.transaction():
                ids = {job_id for (job_id,) in link.rows(present)}
                new = [_row(record) for record in records if record.id not in ids]
                for row in new:
                    self._db.dialect.check_size(row.values())
                if new:
                    link.execute(jobs.insert(), new)
            return len(new)

        return self._db.for_caller(work)


def _record(row: dict[str, Any]) -> JobRecord:
    row["status"] = Status(row["status"])
    row["call"] = read_call([row[name] for name in CALL_COLUMNS])
    row["postponed"] = row["postponed"] or 0
    row["crashes"] += bool(row["captured"])
    return JobRecord(*(row[name] for name in JobRecord._fields))


def _row(record: JobRecord) -> dict[str, Any]:
    row: dict[str, Any] = record._asdict() | {"status": record.status.value}
    return dict(zip(CALL_COLUMNS, row.pop("call"), strict=True)) | row
