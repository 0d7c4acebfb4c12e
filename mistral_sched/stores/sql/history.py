"""The records of finished jobs, and the progress of running ones."""

from __future__ import annotations

import functools
import json
from collections.abc import Collection, Iterator, Sequence

import sqlalchemy as sa

from mistral_sched.batches import batched
from mistral_sched.errors import InvalidJob
from mistral_sched.records import Capture, Finished
from mistral_sched.stores.base import Session
from mistral_sched.stores.history import Completion, History, Lookup, without_result
from mistral_sched.stores.sql.conditions import FAILED, HELD
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects.base import Change, Send, force_index
from mistral_sched.stores.sql.pool import Link
from mistral_sched.stores.sql.schema import history, jobs
from mistral_sched.stores.sql.sessions import Sessions
from mistral_sched.stores.sql.table import SqlTable, tokens

_CHUNK_BYTES = 400_000
_ROW_BYTES = 300
_IDS_PER_STATEMENT = 1000
_PROGRESS_PER_STATEMENT = 100
_INDEXED = ("key", "recurring", "func_name")  # the likeliest to be rare first


class SqlHistory(History):
    def __init__(self, db: Database, table: SqlTable, sessions: Sessions, calls: sa.Table) -> None:
        self._db = db
        self._table = table
        self._sessions = sessions
        dialect = db.dialect
        self._inserter = functools.cache(
            functools.partial(dialect.inserter, history, Finished._fields)
        )
        removal = Change(jobs, HELD, returning=[jobs.c.key])
        self._move = dialect.mover(removal, history, Finished._fields)
        self._save = dialect.changer(
            Change(jobs, HELD, {"progress": dialect.text_in("news", jobs.c.id)})
        )
        due = history.c.expires_at
        self._prune = dialect.changer(
            Change(history, due <= db.now, order_by=[due], index="scheduler_history_expires")
        )
        self._key = sa.select(jobs.c.key).where(jobs.c.id == sa.bindparam("job_id"))
        self._unended = sa.union_all(
            sa.select(jobs.c.id).where(dialect.in_ids(jobs), ~FAILED),
            sa.select(calls.c.id).where(calls.c.id.in_(sa.bindparam("same", expanding=True))),
        )

    def finish(self, completions: Sequence[Completion]) -> set[str]:
        records = {record.id: record for _, record in completions}

        def work(link: Link) -> set[str]:
            for record in records.values():
                if record.result and len(record.result) > _ROW_BYTES:
                    self._db.dialect.check_size(record)
            moved: set[str] = set()
            for params in tokens([capture for capture, _ in completions]):
                for chunk in self._chunks([records[job_id] for job_id in params["ids"]]):
                    moved.update(self._move(link, {**params, "ids": [r.id for r in chunk]}, chunk))
            return moved

        return self._db.for_engine(work)

    def finish_in(self, session: Session, capture: Capture, record: Finished) -> bool:
        # On our own connection: the caller's snapshot may be older than the job.
        key = self._db.for_caller(lambda c: c.execute(self._key, {"job_id": capture.id}).scalar())
        try:
            self._db.dialect.check_size(record)
        except InvalidJob:
            record = without_result(record)
        if not self._table.complete_in(session, capture):
            return False
        joined = self._sessions.join(session)
        self.add(joined.send, [record._replace(key=key)], joined.schemas[history.name])
        return True

    def add(self, send: Send, records: Sequence[Finished], schema: str | None = None) -> None:
        for chunk in self._chunks(records):
            self._inserter(schema)(send, [*chunk])

    def _chunks(self, records: Sequence[Finished]) -> Iterator[Sequence[Finished]]:
        full, start, used = min(_CHUNK_BYTES, self._db.dialect.max_statement // 3), 0, 0
        for index, record in enumerate(records):
            size = _ROW_BYTES + len(record.result or "")
            if used and used + size > full:
                yield records[start:index]
                start, used = index, 0
            used += size
        if records:
            yield records[start:]

    def save_progress(self, reports: Sequence[tuple[Capture, str]]) -> None:
        def work(link: Link) -> None:
            for some in batched(reports, _PROGRESS_PER_STATEMENT):
                texts = json.dumps({capture.id: text for capture, text in some})
                for params in tokens([capture for capture, _ in some]):
                    self._save(link, {**params, "news": texts})

        self._db.for_engine(work)

    def unended(self, ids: Collection[str]) -> set[str]:
        batches = batched(list(ids), _IDS_PER_STATEMENT)

        def work(link: Link) -> set[str]:
            return {i for b in batches for (i,) in link.rows(self._unended, {"ids": b, "same": b})}

        return self._db.for_caller(work)

    def find(self, lookup: Lookup, limit: int) -> list[Finished]:
        at, same_text = history.c.finished_at, self._db.dialect.same_text
        # The `+ 0` keeps the planner on an index that gives the order.
        query = sa.select(*history.c[Finished._fields]).where(
            history.c.expires_at + 0 > self._db.now
        )
        given = [name for name in _INDEXED if getattr(lookup, name) is not None]
        for name in given:
            query = query.where(same_text(history.c[name], sa.literal(getattr(lookup, name))))
        if lookup.id is not None:
            query = query.where(history.c.id == lookup.id)
        else:
            index = given[0] if given else "finished"
            query = force_index(query, history, f"scheduler_history_{index}")
        if place := lookup.before:
            query = query.where(at <= place.run_at, (at < place.run_at) | (history.c.id < place.id))
        query = query.order_by(at.desc(), history.c.id.desc()).limit(limit)
        return [Finished(*row) for row in self._db.for_caller(lambda link: link.rows(query))]

    def prune(self, limit: int) -> int:
        return len(self._db.for_engine(lambda link: self._prune(link, {"limit": limit})))

    def restore(self, records: Sequence[Finished]) -> int:
        ids = [record.id for record in records]
        taken = sa.union(*(sa.select(t.c.id).where(t.c.id.in_(ids)) for t in (history, jobs)))

        def work(link: Link) -> int:
            with link.transaction():
                known = {job_id for (job_id,) in link.rows(taken)}
                new = [record for record in records if record.id not in known]
                for record in new:
                    self._db.dialect.check_size(record)
                self.add(link.send, new)
            return len(new)

        return self._db.for_caller(work)
