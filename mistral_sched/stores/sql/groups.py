"""Cancels and retries jobs, one or many, on our own connection or in a caller's transaction."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa

from mistral_sched.calls.envelope import SCHEDULE_HEADER
from mistral_sched.job import DEFAULT_QUEUE
from mistral_sched.records import Finished
from mistral_sched.stores.base import Session
from mistral_sched.stores.history import Groups, Removed, SelectedJob, Selection
from mistral_sched.stores.sql.conditions import (
    FAILED,
    LIVE_OR_BLOCKED,
    SCHEDULE,
    UNSETTLED,
    WAITING,
    in_queue,
)
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects.base import Locking, Query, Send, force_index
from mistral_sched.stores.sql.history import SqlHistory
from mistral_sched.stores.sql.pool import Link, Params
from mistral_sched.stores.sql.schema import history, jobs
from mistral_sched.stores.sql.sessions import Sessions

T = TypeVar("T")

_CONTEXT = sa.case((jobs.c.context.contains(SCHEDULE_HEADER), jobs.c.context))
_REMOVED = (*jobs.c["id", "key", "func_name", "attempt", "controls"], _CONTEXT)


class _Transaction(NamedTuple):
    execute: Callable[[sa.Table, Locking, Params], sa.CursorResult[Any]]
    send: Send
    history_schema: str | None = None


class SqlGroups(Groups):
    """Unlike an engine, it waits for a row's lock, so that its count is true."""

    def __init__(
        self, db: Database, sessions: Sessions, records: SqlHistory, calls: sa.Table
    ) -> None:
        self._db = db
        self._sessions = sessions
        self._records = records
        self._calls = calls
        self.pause = db.dialect.writers_retry_within
        self._named = sa.and_(db.dialect.in_ids(jobs), ~SCHEDULE)

    def select(
        self, selection: Selection, session: Session | None, *, failed: bool
    ) -> list[SelectedJob]:
        rows: list[Any] = []
        for table, query in self._matching(selection, failed=failed).items():
            rows += self._rows(query)
            if session is not None:  # it sees its own new jobs, and may not see others'
                rows += self._sessions.join(session).execute(table, query).all()
        in_order = sorted(rows, key=lambda row: row[-1])
        members = {i: SelectedJob(i, key, line, bool(turns)) for i, key, line, turns, _ in in_order}
        return list(members.values())

    def count(self, selection: Selection, *, failed: bool) -> int:
        queries = self._matching(selection, failed=failed).items()
        counts = (q.with_only_columns(sa.func.count()).select_from(table) for table, q in queries)
        return sum(self._rows(query)[0][0] for query in counts)

    def _rows(self, query: Query) -> list[Any]:
        return [*self._db.for_caller(lambda link: link.rows(query))]

    def _matching(self, selection: Selection, *, failed: bool) -> dict[sa.Table, Query]:
        ours = sa.select(*jobs.c["id", "key", "queue"], jobs.c.serial | UNSETTLED, jobs.c.run_at)
        ours = ours.where(FAILED if failed else ~FAILED, ~SCHEDULE)
        if selection.queue is not None:
            ours = ours.where(in_queue(jobs.c.queue, sa.literal(selection.queue)))
        queries = {jobs: self._narrow(ours, selection, jobs.c.func_name)}
        if not failed and selection.queue in (None, DEFAULT_QUEUE):
            calls = self._calls
            due = self._db.dialect.epoch(calls.c.execution_time)
            legacy = sa.select(*calls.c["id", "key"], sa.literal(DEFAULT_QUEUE), sa.false(), due)
            queries[calls] = self._narrow(legacy, selection, calls.c.target_method_name)
        return queries

    def _narrow(self, query: Query, selection: Selection, function: sa.Column[str]) -> Query:
        key = function.table.c.key
        for column, text in ((key, selection.key), (function, selection.func_name)):
            if text is not None:
                query = query.where(self._db.dialect.same_text(column, sa.literal(text)))
        return query

    def cancel(
        self,
        ids: Sequence[str],
        session: Session | None,
        record_of: Callable[[Removed], Finished | None],
    ) -> set[str]:
        calls = self._calls
        ours = sa.select(*_REMOVED).where(self._named, ~FAILED, WAITING)
        legacy = sa.select(*calls.c["id", "key", "target_method_name"], sa.literal_column("0"))
        legacy = legacy.add_columns(sa.null().label("controls"), sa.null().label("context"))
        legacy = legacy.where(self._db.dialect.in_ids(calls), ~calls.c.processing)
        mark = self._by_key(jobs.update().where(self._named, ~FAILED).values(cancelled=True))

        def work(transaction: _Transaction) -> set[str]:
            removed = self._remove(transaction, jobs, ours, ids)
            if rest := sorted({*ids} - {job.id for job in removed}):
                removed += self._remove(transaction, calls, legacy, rest)
                transaction.execute(jobs, mark, {"ids": rest})
                removed += self._remove(transaction, jobs, ours, rest)  # one may wait again by now
            records = [record for job in removed if (record := record_of(job))]
            self._records.add(transaction.send, records, transaction.history_schema)
            return {job.id for job in removed}

        return self._within(session, work)

    def _remove(
        self, transaction: _Transaction, table: sa.Table, query: Query, ids: Sequence[str]
    ) -> list[Removed]:
        """Delete the rows that the query finds, and return them."""
        dialect, execute = self._db.dialect, functools.partial(transaction.execute, table)
        if dialect.returns_rows:
            assert query.whereclause is not None
            remove = table.delete().where(query.whereclause).returning(*query.selected_columns)
            return list(map(Removed._make, execute(remove, {"ids": ids})))
        lock = force_index(query, table, "PRIMARY").with_for_update()
        if removed := list(map(Removed._make, execute(lock, {"ids": ids}))):
            execute(table.delete().where(dialect.in_ids(table)), {"ids": [j.id for j in removed]})
        return removed

    def retry(self, ids: Sequence[str], session: Session | None) -> int:
        retry = self._by_key(
            jobs.update()
            .where(self._named, FAILED)
            .values(status=LIVE_OR_BLOCKED, run_at=self._db.now, error=None, failed_at=None)
            .values(crashes=0, failures=0, cancelled=False, postponed=None, progress=None)
        )
        return self._within(session, lambda t: t.execute(jobs, retry, {"ids": ids}).rowcount)

    def _by_key(self, update: sa.Update) -> sa.Update:
        """Or MySQL scans a small table, and waits for the locks of other rows."""
        for dialect in ("mysql", "mariadb"):
            update = update.with_hint("FORCE INDEX (PRIMARY)", dialect_name=dialect)
        return update

    def _within(self, session: Session | None, work: Callable[[_Transaction], T]) -> T:
        def on_our_own(link: Link) -> T:
            with link.transaction():
                return work(
                    _Transaction(lambda _, sql, params: link.execute(sql, params), link.send)
                )

        if session is None:
            return self._db.for_caller(on_our_own)
        joined, dialect = self._sessions.join(session), self._db.dialect
        dialect.catch_up(joined.connection, self._db.for_caller)

        def execute(table: sa.Table, sql: Locking, params: Params) -> sa.CursorResult[Any]:
            return joined.execute(table, dialect.on_latest_rows(sql), params)

        result = work(_Transaction(execute, joined.send, joined.schemas[history.name]))
        if not dialect.autocommits(joined.connection.connection):
            joined.note_write()
        return result
