"""What the two job tables do alike: inserts, and writes to captured jobs."""

from __future__ import annotations

import abc
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from mistral_sched.errors import InvalidJob
from mistral_sched.records import LARGE_CALL, UNREAD, Call, Capture, Failure, NewJob, Secret
from mistral_sched.stores.base import JobTable, Session
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects.base import Change, Changer, Expression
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
        call: Sequence[Expression],
    ) -> None:
        """Describe a table.

        Args:
            columns: The columns that `_row` fills.
            held: Matches a valid capture, given the parameters `me` and `token`.
            renewed: What a renewal writes.
            released: What a release writes, given `uncounted`, the attempts to take back.
            cancelled: Whether a running job was cancelled.
            call: The columns of a `Call`.
        """
        self._db = db
        self._transactions = transactions
        self._table = table
        dialect = db.dialect
        self._columns = tuple(columns)
        self._inserter = functools.cache(functools.partial(dialect.inserter, table))
        self._guarded_insert = functools.cache(self._build_guarded_insert)
        self._completing: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._renew = dialect.changer(Change(table, held, renewed, [cancelled]))
        self._release = dialect.changer(Change(table, held, released))
        self._complete = dialect.changer(Change(table, held))
        self._complete_one = table.delete().where(table.c.id == sa.bindparam("job_id"), held)
        self._call = sa.select(*call).where(table.c.id == sa.bindparam("job_id"))
        self._held = sa.select(table.c.id).where(dialect.in_ids(table), held)

    @abc.abstractmethod
    def _row(self, job: NewJob) -> tuple[Any, ...]: ...

    @abc.abstractmethod
    def _fail(self, link: Link, capture: Capture, failure: Failure) -> bool: ...

    def _layout(self, jobs: Sequence[NewJob]) -> tuple[tuple[str, ...], RowMaker]:
        return self._columns, self._row

    def insert(self, jobs: Sequence[NewJob]) -> None:
        self._db.for_caller(lambda link: self.insert_on(link, jobs))

    def insert_on(self, link: Link, jobs: Sequence[NewJob]) -> None:
        columns, row = self._layout(jobs)
        insert, chunks = self._inserter(columns), self._chunks(jobs, row)
        if len(jobs) == 1 or (len(chunks) == 1 and self._db.dialect.atomic_insert):
            insert(link.send, chunks[0])
            return
        with link.transaction():
            for rows in chunks:
                insert(link.send, rows)

    def insert_unless_key_in_use(
        self, link: Link, job: NewJob, lock: str, statuses: Sequence[int]
    ) -> bool:
        """Take the lock, and insert the job unless one in these statuses has its key."""
        columns, row = self._layout([job])
        [[values]] = self._chunks([job], row)
        sql = self._guarded_insert(columns, tuple(statuses))
        return self._db.dialect.send_together(link, lock, sql, (*values, job.key)) == 1

    def _build_guarded_insert(self, columns: Sequence[str], statuses: Sequence[int]) -> str:
        dialect = self._db.dialect.engine.dialect
        quote, name = dialect.identifier_preparer.quote, self._db.dialect.qualified(self._table)
        mark = "?" if dialect.paramstyle == "qmark" else "%s"
        rivals = f"{quote('key')} = {mark} AND status IN ({', '.join(map(str, statuses))})"
        return (
            f"INSERT INTO {name} ({', '.join(map(quote, columns))}) "
            f"SELECT {', '.join([mark] * len(columns))} "
            f"WHERE NOT EXISTS (SELECT 1 FROM {name} AS rivals WHERE {rivals})"
        )

    def insert_in(
        self, session: Session, jobs: Sequence[NewJob], after_commit: Callable[[], None]
    ) -> None:
        joined = self._transactions.sessions.join(session)
        columns, row = self._layout(jobs)
        insert = self._inserter(columns, joined.schemas[self._table.name])
        for rows in self._chunks(jobs, row):
            insert(joined.send, rows)
        self._transactions.note(joined, jobs, after_commit)

    def _chunks(self, jobs: Sequence[NewJob], row: RowMaker) -> list[list[tuple[Any, ...]]]:
        """The rows, in as many statements as they need."""
        dialect = self._db.dialect
        full = min(_CHUNK_BYTES, dialect.max_statement // 3)  # escaping may double the text
        chunks: list[list[tuple[Any, ...]]] = []
        room = 0.0
        for index, job in enumerate(jobs):
            values, size = row(job), _size(job)
            if size > full:
                try:
                    dialect.check_size(values)
                except InvalidJob as error:
                    error.index = index
                    raise
            if size > room:
                chunks.append([])
                room = full
            chunks[-1].append(values)
            room -= size
        return chunks

    def renew(self, captures: Sequence[Capture]) -> dict[str, bool]:
        # Galera's row locks hold on one node only. From another, we would abort the completion.
        captures = [c for c in captures if not getattr(self._completing.get(c.id), "is_active", 0)]
        return {job_id: bool(flag) for job_id, flag in self._rows_by_token(self._renew, captures)}

    def complete(self, captures: Sequence[Capture]) -> set[str]:
        return self._by_token(self._complete, captures)

    def complete_in(self, session: Session, capture: Capture) -> bool:
        params = {"job_id": capture.id, "me": capture.owner, "token": capture.attempt}
        sessions = self._transactions.sessions
        completed = sessions.change(session, self._complete_one, params)
        if completed and (transaction := sessions.connection_of(session).get_transaction()):
            self._completing[capture.id] = transaction
        return completed

    def read_call(self, capture: Capture) -> Call | None:
        rows = self._db.for_engine(lambda link: link.rows(self._call, {"job_id": capture.id}))
        return read_call(rows[0]) if rows else None

    def _is_conflict(self, error: BaseException) -> bool:
        causes = (error, getattr(error, "inner_exception", None))  # oslo.db wraps SQLAlchemy's
        return any(
            isinstance(cause, sa.exc.DBAPIError)
            and self._db.dialect.is_conflict(cause.orig or cause)
            for cause in causes
        )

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

    def _by_token(self, run: Changer, captures: Sequence[Capture], **extra: object) -> set[str]:
        return {row[0] for row in self._rows_by_token(run, captures, **extra)}

    def _rows_by_token(self, run: Changer, captures: Sequence[Capture], **extra: object) -> Rows:
        """Run once for each distinct token. Nearly always, a batch has only one."""

        def work(link: Link) -> Rows:
            return [row for params in tokens(captures) for row in run(link, {**params, **extra})]

        return self._db.for_engine(work) if captures else []


def _size(job: NewJob) -> int:
    call = job.call
    size = _ROW_BYTES + len(call.func_name) + len(call.arguments or "")
    if job.key or call.context or call.factory_name or call.serializers or job.controls:
        extras = (job.key, call.context, call.factory_name, call.serializers)
        size += sum(2 * len(text) for text in extras if text)
        size += _CONTROLS_BYTES if job.controls else 0
    return size


def tokens(captures: Sequence[Capture]) -> Iterator[Params]:
    groups: dict[tuple[str, int], list[str]] = defaultdict(list)
    for capture in captures:
        groups[capture.owner, capture.attempt].append(capture.id)
    for (owner, attempt), ids in groups.items():
        yield {"me": owner, "token": attempt, "ids": ids}


def unless_large(call: Sequence[Expression], length: Callable[..., Expression]) -> list[Expression]:
    """The columns of a `Call`, with the arguments and the context left unread if they are large."""
    func_name, factory_name, arguments, serializers, context = call
    size = sa.func.coalesce(length(arguments), 0) + sa.func.coalesce(length(context), 0)
    small = size <= LARGE_CALL
    arguments = sa.case((small, arguments), else_=UNREAD)
    return [func_name, factory_name, arguments, serializers, sa.case((small, context))]


def read_call(columns: Sequence[Any]) -> Call:
    if columns[-1] is not None:
        columns = (*columns[:-1], Secret(columns[-1]))
    return tuple.__new__(Call, columns)
