"""What the two job tables do alike: inserts, and writes to captured jobs."""

from __future__ import annotations

import abc
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from mistral_sched.errors import InvalidJob
from mistral_sched.records import Call, Capture, Failure, NewJob, Secret
from mistral_sched.stores.base import JobTable, Session
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects.base import Change, Changer, Expression, Inserter
from mistral_sched.stores.sql.pool import Link, Params, Rows
from mistral_sched.stores.sql.transactions import CallerTransactions

# Small enough, even once escaped, for PyMySQL to send a chunk as one statement.
_CHUNK_BYTES = 400_000
_ROW_BYTES = 200
_CONTROLS_BYTES = 4000

RowMaker = Callable[[NewJob], tuple[Any, ...]]


class SqlTable(JobTable):
    def __init__(
        self,
        db: Database,
        transactions: CallerTransactions,
        table: sa.Table,
        *,
        columns: Sequence[str],
        held: Expression,
        renewed: Mapping[str, Any],
        released: Mapping[str, Any],
        cancelled: Expression,
    ) -> None:
        """Describe a table.

        Args:
            columns: The columns that `_row` fills.
            held: Matches a valid capture, given the parameters `me` and `token`.
            renewed: What a renewal writes.
            released: What a release writes, given `uncounted`, the attempts to take back.
            cancelled: Whether a running job was cancelled.
        """
        self._db = db
        self._transactions = transactions
        self._table = table
        dialect = db.dialect
        self._insert = dialect.inserter(table, columns)
        self._renew = dialect.changer(Change(table, held, renewed, [cancelled]))
        self._release = dialect.changer(Change(table, held, released))
        self._complete = dialect.changer(Change(table, held))
        self._complete_one = table.delete().where(table.c.id == sa.bindparam("job_id"), held)
        self._held = sa.select(table.c.id).where(dialect.in_ids(table), held)

    @abc.abstractmethod
    def _row(self, job: NewJob) -> tuple[Any, ...]: ...

    @abc.abstractmethod
    def _fail(self, link: Link, capture: Capture, failure: Failure) -> bool: ...

    def _layout(self, jobs: Sequence[NewJob]) -> tuple[Inserter, RowMaker]:
        return self._insert, self._row

    def insert(self, jobs: Sequence[NewJob]) -> None:
        self._db.for_caller(lambda link: self.insert_on(link, jobs))

    def insert_on(self, link: Link, jobs: Sequence[NewJob]) -> None:
        insert, row = self._layout(jobs)
        chunks = _chunks(jobs, row)
        if len(jobs) == 1 or (len(chunks) == 1 and self._db.dialect.atomic_insert):
            insert(link.send, chunks[0])
            return
        with link.transaction():
            for rows in chunks:
                insert(link.send, rows)

    def insert_in(
        self, session: Session, jobs: Sequence[NewJob], after_commit: Callable[[], None]
    ) -> None:
        # Errors on the caller's connection are left as they are, for the caller's own retries.
        connection = self._transactions.connection_of(session)
        insert, row = self._layout(jobs)
        for rows in _chunks(jobs, row):
            insert(connection.exec_driver_sql, rows)
        self._transactions.note(connection, jobs, after_commit)

    def renew(self, captures: Sequence[Capture]) -> dict[str, bool]:
        return {job_id: bool(flag) for job_id, flag in self._rows_by_token(self._renew, captures)}

    def complete(self, captures: Sequence[Capture]) -> set[str]:
        return self._by_token(self._complete, captures)

    def complete_in(self, session: Session, capture: Capture) -> bool:
        params = {"job_id": capture.id, "me": capture.owner, "token": capture.attempt}
        connection = self._transactions.connection_of(session)
        return connection.execute(self._complete_one, params).rowcount == 1

    def fail(self, capture: Capture, failure: Failure) -> bool:
        try:
            return self._db.for_engine(lambda link: self._fail(link, capture, failure))
        except InvalidJob:  # the database's character set lacks something in the text
            plain = failure._replace(
                error=failure.error.encode("ascii", "backslashreplace").decode()
            )
            return self._db.for_engine(lambda link: self._fail(link, capture, plain))

    def release(self, captures: Sequence[Capture], *, started: bool) -> set[str]:
        return self._by_token(self._release, captures, uncounted=int(not started))

    def still_held(self, captures: Sequence[Capture]) -> set[str]:
        return self._by_token(lambda link, params: link.rows(self._held, params), captures)

    def _by_token(self, run: Changer, captures: Sequence[Capture], **extra: int) -> set[str]:
        return {row[0] for row in self._rows_by_token(run, captures, **extra)}

    def _rows_by_token(self, run: Changer, captures: Sequence[Capture], **extra: int) -> Rows:
        """Run once for each distinct token. Nearly always, a batch has only one."""

        def work(link: Link) -> Rows:
            return [row for params in tokens(captures) for row in run(link, {**params, **extra})]

        return self._db.for_engine(work) if captures else []


def _chunks(jobs: Sequence[NewJob], row: RowMaker) -> list[list[tuple[Any, ...]]]:
    chunks: list[list[tuple[Any, ...]]] = []
    room = 0
    for job in jobs:
        call = job.call
        size = _ROW_BYTES + len(call.func_name) + len(call.arguments or "")
        if job.key or call.context or call.factory_name or call.serializers or job.controls:
            extras = (job.key, call.context, call.factory_name, call.serializers)
            size += sum(2 * len(text) for text in extras if text)
            size += _CONTROLS_BYTES if job.controls else 0
        if size > room:
            chunks.append([])
            room = _CHUNK_BYTES
        chunks[-1].append(row(job))
        room -= size
    return chunks


def tokens(captures: Sequence[Capture]) -> Iterator[Params]:
    groups: dict[tuple[str, int], list[str]] = defaultdict(list)
    for capture in captures:
        groups[capture.owner, capture.attempt].append(capture.id)
    for (owner, attempt), ids in groups.items():
        yield {"me": owner, "token": attempt, "ids": ids}


def read_call(
    func_name: str,
    factory_name: str | None,
    arguments: str | None,
    serializers: str | None,
    context: str | None,
) -> Call:
    secret = None if context is None else Secret(context)
    return Call(func_name, factory_name, arguments, serializers, secret)
