"""The notes of limits and pauses, and the lines in which limited jobs wait."""

from __future__ import annotations

import sqlalchemy as sa

from mistral_sched.records import LineHead, Note
from mistral_sched.stores.base import Admission
from mistral_sched.stores.sql import conditions as when
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.pool import Link
from mistral_sched.stores.sql.schema import jobs, notes

_NAME = sa.bindparam("note", type_=sa.String)
_UNCHANGED = sa.and_(notes.c.name == _NAME, notes.c.version == sa.bindparam("old_version"))


class SqlAdmission(Admission):
    def __init__(self, db: Database) -> None:
        self._db = db
        everything = sa.select(*notes.c[Note._fields])
        self._note = everything.where(notes.c.name == _NAME)
        self._notes = (
            everything.where(notes.c.due_at <= when.seconds("due_by"))
            .where(notes.c.name.startswith(_NAME))
            .order_by(notes.c.due_at)
            .limit(sa.bindparam("limit", type_=sa.Integer))
        )
        self._add = db.dialect.insert_if_absent(notes)
        self._replace = notes.update().where(_UNCHANGED)
        self._remove = notes.delete().where(_UNCHANGED)
        first = when.by_queue_index(
            sa.select(*jobs.c["queue", "run_at", "controls"])
            .where(jobs.c.queue > sa.bindparam("after"), jobs.c.queue < sa.bindparam("before"))
            .where(when.LIVE)
            .order_by(jobs.c.queue, jobs.c.run_at)
            .limit(1)
        )
        self._next_unowned = first.where(when.unowned(db.now))
        self._next_owned = first.where(jobs.c.owner.is_not(None))

    def note(self, name: str) -> Note | None:
        rows = self._db.for_caller(lambda link: link.rows(self._note, {"note": name}))
        return Note(*rows[0]) if rows else None

    def notes(self, prefix: str, due_by: float, limit: int) -> list[Note]:
        params = {"note": prefix, "due_by": due_by, "limit": limit}
        return [Note(*row) for row in self._db.for_engine(lambda c: c.rows(self._notes, params))]

    def swap(self, old: Note | None, new: Note | None) -> bool:
        def work(link: Link) -> bool:
            values = new._asdict() if new else {}
            if old is None:
                return link.execute(self._add, values).rowcount == 1
            params = {"note": old.name, "old_version": old.version, **values}
            return link.execute(self._replace if new else self._remove, params).rowcount == 1

        return self._db.for_caller(work)

    def next_line(self, after: str, before: str, *, owned: bool = False) -> LineHead | None:
        params = {"after": after, "before": before}
        query = self._next_owned if owned else self._next_unowned
        rows = self._db.for_engine(lambda link: link.rows(query, params))
        return LineHead(*rows[0]) if rows else None
