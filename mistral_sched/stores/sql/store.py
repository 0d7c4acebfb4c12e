"""The store on SQLite, PostgreSQL, MariaDB, MySQL and Galera."""

from __future__ import annotations

import functools
import itertools
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from mistral_sched.batches import batched
from mistral_sched.clock import Clock
from mistral_sched.config.settings import Settings
from mistral_sched.controls import MIN_PRIORITY
from mistral_sched.errors import InvalidJob, StoreUnavailable
from mistral_sched.records import Edit, Finished, Job, Node, Roster, Secret, Step, StepKind, Timer
from mistral_sched.stores.base import (
    Changes,
    Diagnosis,
    R,
    Search,
    Store,
    Transaction,
    Unowned,
    View,
)
from mistral_sched.stores.queries import Filter, JobCounts, Lookup, Page
from mistral_sched.stores.sql import engines, migrate, schema, writes
from mistral_sched.stores.sql.conditions import finite
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects.base import Change, Expression, Statement
from mistral_sched.stores.sql.ownership import Heartbeat, Ownership, read_node, read_timers
from mistral_sched.stores.sql.pool import AnyConnection, Connection, Rollback, Rows
from mistral_sched.stores.sql.reads import PER_STATEMENT, Reader
from mistral_sched.stores.sql.rows import JOBS, read_captured
from mistral_sched.stores.sql.schema import nodes
from mistral_sched.stores.sql.transactions import Transactions
from mistral_sched.stores.sql.view import SqlView

_MAX_PAUSE = 0.02
_NODES = sa.select(*nodes.c[Node._fields]).order_by(nodes.c.id)


class Editor(NamedTuple):
    """How the jobs of one table are edited. See `writes.by_shape` and `writes.edit_jobs`."""

    table: sa.Table
    groups_of: Callable[[Sequence[Edit]], Iterable[list[Edit]]]
    write: Callable[..., list[str]]


class SqlStore(Store):
    migrations = migrate.SqlMigrations
    joins_transactions = True
    takes_schema = True  # though every dialect but PostgreSQL refuses it
    max_edits = 1_000_000
    database_class: type[Database] = Database

    def __init__(
        self, connection: str | sa.Engine, settings: Settings, clock: Clock | None = None
    ) -> None:
        connection = engines.synchronous(connection)
        self._settings = settings
        db = self.database_class(connection, settings.store_timeout, clock, schema=settings.schema)
        self._db = db
        self._dialect = dialect = db.dialect
        self.clock = db.clock
        self.notifier = dialect.notifier(db.for_caller)
        self.pause_between_batches = dialect.writers_retry_within
        self.session_locks = dialect.session_locks
        self.url = Secret(dialect.engine.url.render_as_string(hide_password=False))
        self.connector = functools.partial(engines.for_child, connection)

        self._sources = [JOBS]
        self._editors = [Editor(schema.jobs, writes.by_shape, writes.edit_jobs)]
        self._insert: Callable[[AnyConnection, Sequence[Job]], None] = writes.insert
        self._also_asked: list[Expression] = []
        self._add_tables()
        self._job_tables = [source.table for source in self._sources]
        self._reader = Reader(db, self._sources)
        self._transactions = Transactions(db, [*self._job_tables, schema.history, schema.steps])
        self._ownership = Ownership(db)
        self._heartbeat = Heartbeat(db, *self._also_asked)
        self._purges = [
            dialect.changer(Change(table, at <= db.now, order_by=[at], index=index))
            for table, index in schema.EXPIRING.items()
            for at in [table.c.expires_at]
        ]

        db.before_first_use = self._inspect
        if dialect.embedded:
            # Now, because the first use may come while the caller holds the only write lock.
            db.for_caller(lambda _: None)

    def _add_tables(self) -> None:
        """A subclass that keeps jobs in another table adds a source, an editor and a question."""

    def _inspect(self, conn: Connection) -> None:
        migrate.ensure_current(conn, self._settings)
        self._transactions.inspect(conn)

    # Writing jobs.

    def insert(
        self, jobs: Sequence[Job], tx: Transaction = None, *, if_key_unused: bool = False
    ) -> bool:
        if if_key_unused:
            return self._db.for_caller(lambda conn: writes.insert_if_key_unused(conn, *jobs))
        if tx is None:
            self._db.for_caller(lambda conn: self._insert(conn, jobs))
        else:
            joined = self._transactions.join(tx, schema.jobs)
            self._insert(joined, jobs)
            self._transactions.note_inserted(joined.adapter, jobs)
        return True

    def capture(
        self, owner: str, ids: Sequence[str], ahead: float, *, from_anyone: bool = False
    ) -> list[Job]:
        run = self._ownership.capture_from_anyone if from_anyone else self._ownership.capture
        params = {"me": owner, "ids": ids, "ahead": ahead}
        rows = self._db.for_engine(lambda conn: run(conn, params))
        return read_captured(rows, owner, self.clock.earliest())

    def renew(self, jobs: Sequence[Job]) -> dict[str, bool]:
        groups: dict[tuple[str | None, int], list[str]] = defaultdict(list)
        for job in self._transactions.not_ending(jobs):
            groups[job.owner, job.token].append(job.id)
        each = [{"me": me, "old_token": token, "ids": ids} for (me, token), ids in groups.items()]

        def work(conn: Connection) -> dict[str, bool]:
            rows = (row for params in each for row in self._ownership.renew(conn, params))
            return {job_id: bool(cancelled) for job_id, cancelled in rows}

        return self._db.for_engine(work) if each else {}

    def change(
        self, edits: Sequence[Edit], tx: Transaction = None, *, wait: bool = False
    ) -> set[str]:
        """A waiting job does not show which table it is in, so each is tried in turn."""
        run = self._db.for_caller if wait else self._db.for_engine
        changed, left = set[str](), edits
        for table, groups_of, write in self._editors:
            # One call for each group, so that a conflict repeats none that is committed.
            for group in groups_of(left):
                if tx is not None:
                    joined = self._transactions.join(tx, table, latest=True)
                    writes.check_sizes(self._dialect, group)
                    changed.update(write(joined, group, wait=True))
                    self._transactions.note_edited(joined.adapter, group, changed)
                    continue
                try:
                    changed.update(run(functools.partial(write, edits=group, wait=wait)))
                except InvalidJob:
                    if (escaped := list(map(writes.in_ascii, group))) == group:
                        raise
                    changed.update(run(functools.partial(write, edits=escaped, wait=wait)))
            if len(changed) == len(edits):
                break
            left = [edit for edit in edits if edit.job.id not in changed]
        return changed

    def take(self, owner: str, queue: str, which: Search, limit: int) -> list[Timer]:
        run = self._ownership.take[type(which)]
        return read_timers(self._search(run, owner, queue, which, limit))

    def claim(self, owner: str, queue: str, which: Unowned, limit: int) -> list[Job]:
        rows = self._search(self._ownership.claim, owner, queue, which, limit)
        return read_captured(rows, owner, self.clock.earliest())

    def _search(self, run: Statement, owner: str, queue: str, which: Search, limit: int) -> Rows:
        times = {name: finite(value) for name, value in which._asdict().items()}
        least = 0 if isinstance(which, Unowned) and which.skip_low else MIN_PRIORITY
        params = {**times, "least": least, "me": owner, "my_queue": queue, "limit": limit}
        return self._db.for_engine(lambda conn: run(conn, params))

    def give_up(self, owner: str, ids: Sequence[str]) -> set[str]:
        params = {"me": owner, "ids": ids}
        return {row[0] for row in self._db.for_engine(lambda c: self._ownership.give_up(c, params))}

    def decide(self, locks: Collection[str], plan: Callable[[View], Changes]) -> None:
        locked = set[str]()

        def attempt(conn: Connection) -> bool:
            """Return whether the changes were made."""
            view = SqlView(self._reader, conn, frozenset(locked))
            if not locks and (changes := plan(view)) == Changes():
                return True
            with conn.transaction():
                if locks:
                    writes.lock(conn, locks)
                    changes = plan(view)
                groups = writes.by_shape(changes.edits)
                changed = {i for each in groups for i in writes.edit_jobs(conn, each, wait=False)}
                if missed := {e.job.id: e for e in changes.edits if e.job.id not in changed}:
                    found = view.get(missed)
                    locked.update(job.id for job in found if missed[job.id].applies(job))
                    raise Rollback
                writes.write_rows(conn, changes)
                return True
            return False

        give_up_at = time.monotonic() + self._db.timeout
        for tries in itertools.count():
            if self._db.outside_transaction(attempt):
                return
            if time.monotonic() > give_up_at:
                raise StoreUnavailable(
                    f"cannot use {self._dialect.location}: others kept changing or locking the "
                    f"same jobs for {self._db.timeout:g} s (store_timeout)"
                )
            time.sleep(random.uniform(0, _MAX_PAUSE) if tries else 0)

    def purge(self, limit: int) -> int:
        params = {"limit": limit}
        return self._db.for_engine(lambda conn: sum(len(run(conn, params)) for run in self._purges))

    # Reading.

    def timers(self, owner: str, queue: str, after: Timer, until: float, limit: int) -> list[Timer]:
        span = {"since": finite(after.run_at), "after_id": after.id, "until": finite(until)}
        params = {**span, "me": owner, "my_queue": queue, "limit": limit}
        rows = self._db.for_engine(lambda conn: conn.tuples(self._ownership.timers, params))
        return read_timers(rows)

    def get(
        self, ids: Collection[str], tx: Transaction = None, *, whole: bool = False
    ) -> list[Job]:
        if whole:
            self._transactions.commits.catch_up()
        # A caller's snapshot may be old, so it is asked only about what it may have written.
        edited = set() if tx is None else self._transactions.written(tx).edited.intersection(ids)
        others = set(ids) - edited
        found: list[Job] = []
        if others:
            found = self._db.for_lookup(lambda conn: self._reader.get(conn, others, whole=whole))
        if tx is not None:
            found += self._get_in(tx, others - {job.id for job in found}, whole=whole)
            found += self._get_in(tx, edited, whole=whole, latest=True)
        return found

    def _get_in(
        self, tx: Transaction, ids: set[str], *, whole: bool = False, latest: bool = False
    ) -> list[Job]:
        found: list[Job] = []
        for table in self._job_tables:
            joined = self._transactions.join(tx, table, latest=latest and bool(ids))
            found += self._reader.get(joined, ids - {job.id for job in found}, whole=whole)
        return found

    def find(self, where: Filter, limit: int | None, tx: Transaction = None, **how: Any) -> Page:
        if how.get("whole"):
            self._transactions.commits.catch_up()
        callers = [] if tx is None else [self._transactions.join(tx, t) for t in self._job_tables]
        return self._reader.find(where, limit, callers, **how)

    def calls(self) -> Iterator[list[Job]]:
        return self._reader.calls()

    def exists(self, where: Filter, tx: Transaction = None) -> bool:
        # On our own connection: the caller's snapshot may still show a started job as waiting.
        if self._reader.exists(where):
            return True
        inserted = [] if tx is None else self._transactions.written(tx).inserted
        ids = [job.id for job in inserted if where.matches(job)]
        # A savepoint may have undone them. The first is nearly always there, so it goes alone.
        batches = [ids[:1], *batched(ids[1:], PER_STATEMENT)] if ids else []
        return any(self._get_in(tx, set(some)) for some in batches)

    def count(self, where: Filter, max_rows: int | None = None) -> JobCounts:
        return self._reader.count(where, max_rows)

    def history(self, lookup: Lookup, limit: int) -> list[Finished]:
        return self._reader.history(lookup, limit)

    def steps(
        self,
        job_id: str,
        kind: StepKind | None = None,
        prefix: str = "",
        limit: int | None = None,
        tx: Transaction = None,
        *,
        token: int | None = None,
    ) -> list[Step]:
        def read(conn: AnyConnection) -> list[Step]:
            return self._reader.steps(conn, job_id, kind, prefix, limit, token)

        found = self._db.for_caller(read)
        if tx is None or job_id not in self._transactions.written(tx).edited:
            return found
        own = read(self._transactions.join(tx, schema.steps))
        # Its snapshot may be old, so of two rows with one key the committed one counts.
        return sorted({step.key: step for step in (*own, *found)}.values())[:limit]

    def read(self, kind: type[R], keys: Collection[str] | None = None) -> list[R]:
        return self._db.for_lookup(lambda conn: SqlView(self._reader, conn).read(kind, keys))

    # Nodes.

    def register(self, node: Node) -> None:
        self._db.expect_engine()
        now = self._db.now
        stored = {"started_at": now, "heartbeat_at": now, "queues": ",".join(node.queues)}

        def work(conn: Connection) -> None:
            if not conn.rows(sa.select(nodes.c.id).where(nodes.c.id == node.id)):
                conn.execute(nodes.insert().values(node._asdict() | stored))

        self._db.for_engine(work)

    def heartbeat(self, node: Node, soon: float, since: float = -math.inf) -> Roster:
        return self._heartbeat(node, soon, since)[0]

    def nodes(self) -> list[Node]:
        return [read_node(row) for row in self._db.for_lookup(lambda conn: conn.tuples(_NODES))]

    def remove_node(self, node_id: str, heartbeat_at: float | None = None) -> bool:
        statement = nodes.delete().where(nodes.c.id == node_id)
        if heartbeat_at is not None:
            statement = statement.where(nodes.c.heartbeat_at == heartbeat_at)
        return self._db.for_engine(lambda conn: conn.execute(statement).rowcount == 1)

    # The connection.

    def adapt(self, tx: Transaction) -> Transaction:
        return self._transactions.adapt(tx)

    def after_commit(self, tx: Transaction, callback: Callable[[], None]) -> None:
        self._transactions.adapt(tx).on_commit(callback)

    def is_conflict(self, error: BaseException) -> bool:
        error = getattr(error, "inner_exception", None) or error  # oslo.db wraps SQLAlchemy's
        cause = getattr(error, "orig", None) or error.__cause__  # and Django the driver's
        from_driver = self._dialect.engine.dialect.loaded_dbapi.Error
        is_databases = isinstance(error, sa.exc.DBAPIError) or isinstance(cause, from_driver)
        return is_databases and self._dialect.is_conflict(cause or error)

    def check(self, *, writable: bool = False) -> Diagnosis:
        tables = [*self._job_tables, nodes, schema.locks, schema.history, schema.steps]

        def work(conn: Connection) -> Diagnosis:
            for table in (*tables, *schema.SMALL_TABLES.values()) if writable else ():
                _try_writes(conn, table)
            return conn.dialect.diagnose(conn)

        return self._db.for_caller(work)

    def close(self) -> None:
        self.notifier.close()
        self._db.close()


def _try_writes(conn: Connection, table: sa.Table) -> None:
    """A database checks the right to write before it finds that no row matches."""
    key, *_ = table.primary_key
    conn.execute(table.insert().from_select(list(table.c), table.select().where(sa.false())))
    if table is not schema.steps:
        conn.execute(table.update().values({key: key}).where(sa.false()))
    if table is not schema.locks:
        conn.execute(table.delete().where(sa.false()))
