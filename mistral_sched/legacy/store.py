"""The store that SQL URLs load: `SqlStore`, with the legacy table beside `scheduled_jobs`.

Under either scheduler, users read and change the jobs of both tables. `scheduler_type` says where
new jobs go, and each engine brings the other table's waiting jobs over to its own.
"""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from mistral_sched.clock import Clock
from mistral_sched.config.options import MISTRAL_LEGACY_TABLE
from mistral_sched.config.settings import Settings
from mistral_sched.errors import ConfigError, InvalidJob, SchemaError
from mistral_sched.job import DEFAULT_QUEUE
from mistral_sched.legacy.table import HAS_NO_OPTIONS, InSeconds, LegacyTable, Move, legacy_table
from mistral_sched.records import FAILED, NOT_FAILED, Edit, Job, Node, Roster, State, Timer
from mistral_sched.stores.base import Overdue, Search, Store, Transaction, Unowned
from mistral_sched.stores.sql import conditions as when
from mistral_sched.stores.sql import migrate, writes
from mistral_sched.stores.sql.dialects.base import Change, Dialect, Expression, Statement
from mistral_sched.stores.sql.pool import AnyConnection, Connection
from mistral_sched.stores.sql.rows import (
    COLUMNS,
    Source,
    captured_columns,
    read_captured,
    read_jobs,
)
from mistral_sched.stores.sql.schema import history, jobs, nodes
from mistral_sched.stores.sql.store import SqlStore

LOG = logging.getLogger(__name__)

_CLOCK_SYNC_AGE = 60.0
_MAX_REPORTED = 10


class TwoTableStore(SqlStore):
    _should_hand_over = True
    """Whether the next search for unowned jobs looks at the legacy table first."""
    _is_handing_over = False
    """Whether the last look ran out of time."""

    def __new__(
        cls, connection: str | sa.Engine, settings: Settings, clock: Clock | None = None
    ) -> TwoTableStore:
        return super().__new__(LegacyStore if settings.scheduler_type == "legacy" else cls)

    def _sources(self) -> list[Source]:
        self._legacy = LegacyTable(self._db, legacy_table(self._settings.legacy_table))
        self._calls = self._legacy.table
        self._source = self._legacy.source()
        self._utc_now = sa.bindparam("utc_now", callable_=self.clock.earliest, type_=InSeconds)
        return [*super()._sources(), self._source]

    def _inspect(self, conn: Connection) -> None:
        dialect, name = self._dialect, self._calls.name
        migrate.ensure_current(conn, dialect, self._settings)
        if not self._legacy.exists(conn):
            if name == MISTRAL_LEGACY_TABLE:
                raise SchemaError(
                    f"{dialect.location} has no table {name}; run `mistral-db-manage upgrade head`"
                )
            migrate.upgrade_or_refuse(
                conn, dialect, self._settings, f"has no table {name} (legacy_table)"
            )
        self._legacy.inspect(conn)
        self._transactions.inspect(conn)

    # Edits of the legacy table's rows.

    def _change_elsewhere(self, edits: Sequence[Edit], tx: Transaction, *, wait: bool) -> set[str]:
        """A waiting job does not show which table it is in, so the legacy one is tried second."""
        groups = writes.by_shape(edit for edit in edits if _may_be_legacy(edit.job))
        return {job_id for group in groups for job_id in self._change_calls(group, tx, wait=wait)}

    def _change_calls(self, edits: list[Edit], tx: Transaction, *, wait: bool) -> set[str]:
        if tx is not None:
            write = functools.partial(self._edit_calls, edits=edits, tx=tx, wait=True)
            return self._transactions.change(tx, self._calls, edits, write)
        run = self._db.for_caller if wait else self._db.for_engine
        try:
            return run(lambda conn: self._edit_calls(conn, edits, None, wait=wait))
        except InvalidJob:  # the database's character set lacks something in an error
            escaped = list(map(writes.in_ascii, edits))
            return run(lambda conn: self._edit_calls(conn, escaped, None, wait=wait))

    def _edit_calls(
        self, conn: AnyConnection, edits: Sequence[Edit], tx: Transaction, *, wait: bool
    ) -> set[str]:
        """Make edits of one shape. `processing` is all that this table has for a version."""
        if edits[0].changes is not None:
            return {edit.job.id for edit in edits if self._update_call(conn, edit, wait=wait)}
        remove = self._dialect.cached(self._removal, edits[0].job.running, wait, False)
        params = {"ids": [edit.job.id for edit in edits]}
        if not any(edit.record for edit in edits):
            return {row[0] for row in remove(conn, params)}
        with conn.transaction():
            removed = {row[0] for row in remove(conn, params)}
            records = [edit.record for edit in edits if edit.record and edit.job.id in removed]
            to_history = conn if tx is None else self._transactions.join(tx, history)
            writes.insert_records(self._dialect, to_history, records)
        return removed

    def _update_call(self, conn: AnyConnection, edit: Edit, *, wait: bool) -> bool:
        job, changes, params = edit.job, edit.changes or {}, {"ids": [edit.job.id]}
        if changes.get("state") in FAILED:  # only `scheduled_jobs` has a place for a failure
            with conn.transaction():
                removed = self._dialect.cached(self._removal, job.running, wait, True)(conn, params)
                failed = [whole.changed(changes) for whole in read_jobs(removed)]
                writes.insert_jobs(self._dialect, conn, failed)
            return bool(failed)
        after = job.changed(changes)
        update = self._dialect.cached(self._update, job.running, wait, after.run_at != job.run_at)
        values = {"is_running": after.running, "due": self._legacy.rounded(after.run_at)}
        if (is_here := bool(update(conn, {**params, **values}))) and edit.steps:
            raise InvalidJob(
                f"job {job.id} is in the legacy scheduler's table, which has no signals; send it "
                "again once an engine with scheduler_type = default has taken the job over"
            )
        return is_here

    def _removal(self, dialect: Dialect, running: bool, wait: bool, whole: bool) -> Statement:
        fields = [self._source.columns[name] for name in COLUMNS[1:]] if whole else []
        where = self._calls.c.processing == running
        return dialect.changer(Change(self._calls, where, returning=fields, wait=wait))

    def _update(self, dialect: Dialect, running: bool, wait: bool, moves: bool) -> Statement:
        values: dict[str, Expression] = {"processing": sa.bindparam("is_running", type_=sa.Boolean)}
        if moves:
            values["execution_time"] = sa.bindparam("due", type_=InSeconds)
        where = self._calls.c.processing == running
        return dialect.changer(Change(self._calls, where, values, wait=wait))

    # For the default scheduler's engine.

    def _heartbeat_columns(self) -> list[Expression]:
        due, soon = self._legacy.due, sa.bindparam("soon_at", type_=InSeconds)
        return [when.any_row(self._calls, [due], due <= soon, ~self._calls.c.processing)]

    def heartbeat(self, node: Node, soon: float, since: float = -math.inf) -> Roster:
        soon_at = self.clock.earliest() + soon
        roster, [is_due] = self._nodes.heartbeat(node, soon, since, soon_at=soon_at)
        if not ((is_due or self._is_handing_over) and DEFAULT_QUEUE in node.queues):
            return roster
        self._should_hand_over = True
        return roster._replace(unowned_jobs=True)

    def take(self, owner: str, queue: str, which: Search, limit: int) -> list[Timer]:
        if queue == DEFAULT_QUEUE:
            if isinstance(which, Overdue):  # each poll asks for those once, and nothing else does
                self._should_hand_over = True
            elif (
                self._should_hand_over
                and isinstance(which, Unowned)
                and which.until > self.clock.latest()
            ):
                self._hand_over()  # only the poller looks ahead, and no timer waits for that
        return super().take(owner, queue, which, limit)

    def _hand_over(self) -> None:
        """Move the legacy table's waiting jobs to `scheduled_jobs`, where they have no owner."""
        limit, total = self._settings.batch_size, 0
        stop_at = time.monotonic() + self._settings.store_timeout / 2
        self._is_handing_over = True
        while self._is_handing_over and time.monotonic() < stop_at:
            total += (count := self._from_legacy.batch({"limit": limit}))
            self._should_hand_over = self._is_handing_over = count == limit
        if total:
            LOG.info("Took over %d jobs from the legacy scheduler's table", total)

    @functools.cached_property
    def _from_legacy(self) -> Move:
        insert = functools.partial(writes.insert_jobs, self._dialect)
        return Move(self._db, self._legacy, ~self._calls.c.processing, insert)

    # Jobs that nobody will run.

    def purge(self, limit: int) -> int:
        """An engine's housekeeping ends with a purge that finds nothing. That one warns."""
        if not (count := super().purge(limit)):
            self._warn_of_stranded_jobs()
        return count

    def _warn_of_stranded_jobs(self) -> None:
        if hung := self.hung(self._settings.captured_job_timeout, _MAX_REPORTED):
            LOG.warning(
                "Jobs are hung in `processing` in %s, among them %s. If their engine is dead, "
                "`mistral-sched legacy release` runs them again",
                self._calls.name,
                ", ".join(job.id for job in hung),
            )
        if self._settings.scheduler_type != "legacy":
            return
        search = sa.select(*jobs.c["id", "tick", "schedule"])
        search = search.where(when.in_states(NOT_FAILED), ~HAS_NO_OPTIONS)
        if kept := self._db.for_engine(lambda conn: conn.rows(search.limit(_MAX_REPORTED))):
            LOG.warning(
                "The legacy scheduler cannot run jobs that have controls or steps, or recur. They "
                "are kept for an engine with scheduler_type = default; among them are %s",
                ", ".join(f"the schedule {name}" if tick else job for job, tick, name in kept),
            )

    def hung(self, older_than: float, limit: int) -> list[Job]:
        """The jobs in `processing` that no engine has touched for so long."""
        search = sa.select(*(self._source.columns[name].label(name) for name in COLUMNS))
        search = search.where(self._is_hung(older_than)).order_by(self._legacy.due).limit(limit)
        return read_jobs(self._db.for_caller(lambda conn: conn.rows(search)))

    def release_hung(self, older_than: float, ids: Collection[str] | None = None) -> int:
        statement = self._calls.update().where(self._is_hung(older_than)).values(processing=False)
        if ids is not None:
            statement = statement.where(self._calls.c.id.in_(ids))
        return self._db.for_caller(lambda conn: conn.execute(statement).rowcount)

    def _is_hung(self, older_than: float) -> Expression:
        self.clock.sync(math.inf)
        return sa.and_(
            self._calls.c.processing,
            self._legacy.due <= self.clock.latest() + when.CAPTURE_MARGIN,
            self._source.columns["captured_at"] <= self._db.now - older_than,
        )


class LegacyStore(TwoTableStore):
    """With `scheduler_type = legacy`, jobs are inserted in the legacy table, and run from there."""

    def _insert(self, conn: AnyConnection, jobs: Sequence[Job]) -> None:
        self._legacy.insert(conn, jobs)

    def change(
        self, edits: Sequence[Edit], tx: Transaction = None, *, wait: bool = False
    ) -> set[str]:
        """Only the legacy table has jobs that run with no owner, so theirs go straight there."""
        if all(edit.job.running and edit.job.owner is None for edit in edits):
            return self._change_elsewhere(edits, tx, wait=wait)
        return super().change(edits, tx, wait=wait)

    def capture_due(self, limit: int) -> list[Job]:
        self.clock.sync(_CLOCK_SYNC_AGE)
        capture = self._dialect.cached(self._capture)
        rows = self._db.for_engine(lambda conn: capture(conn, {"limit": limit}))
        captured = read_captured(rows, None, self.clock.earliest())
        for job in captured:  # MySQL returns the rows as they were
            job.token = job.attempt = 1
        return sorted(captured, key=lambda job: (job.run_at, job.id))

    def _capture(self, dialect: Dialect) -> Statement:
        legacy = self._legacy
        # Our estimate of the time finds the rows; the store's own clock decides.
        is_due = (legacy.due <= self._utc_now) & (legacy.run_at <= self._db.now)
        fields = captured_columns(self._source, dialect)
        values = {"processing": True, "updated_at": self._utc_now}
        where = ~self._calls.c.processing & is_due
        return dialect.changer(Change(self._calls, where, values, fields, [legacy.due]))

    def renew(self, jobs: Sequence[Job]) -> dict[str, bool]:
        # Galera's row locks hold on one node only. From another, we would abort the removal.
        ids = [job.id for job in jobs if not self._transactions.is_ending(job.id)]
        touch = self._dialect.cached(self._touch)
        rows = self._db.for_engine(lambda conn: touch(conn, {"ids": ids})) if ids else []
        return {row[0]: False for row in rows}

    def _touch(self, dialect: Dialect) -> Statement:
        """Nobody steals by this time. It only tells a hung job from a slow one."""
        calls = self._calls
        return dialect.changer(Change(calls, calls.c.processing, {"updated_at": self._utc_now}))

    def take_over(self, within: float, limit: int) -> int:
        """Move here the jobs that are due soon, and that no live default engine is seeing to."""
        self.clock.sync(_CLOCK_SYNC_AGE)
        return self._to_legacy.batch({"within": within, "limit": limit})

    @functools.cached_property
    def _to_legacy(self) -> Move:
        now, settings = self._db.now, self._settings
        self._db.for_engine(lambda _: None)  # the first use learns what the table can hold
        # No default engine may be left to evict the dead, so go by their heartbeats.
        alive = nodes.c.heartbeat_at >= now - settings.engine_timeout
        where = sa.and_(
            self._legacy.can_hold(),
            jobs.c.run_at <= now + when.seconds("within"),
            when.abandoned(alive)
            | when.expired(now, settings.captured_job_timeout)
            | when.overdue(now, settings.pickup_job_after),
        )
        return Move(self._db, None, where, self._legacy.insert)


def with_legacy_table(store: Store) -> TwoTableStore:
    if not isinstance(store, TwoTableStore):
        raise ConfigError(
            "this store has no table for the legacy scheduler; "
            "use scheduler_type = default, or a SQL store"
        )
    return store


def _may_be_legacy(job: Job) -> bool:
    """The legacy table has no tokens, so a waiting job that has one is not from there."""
    return job.owner is None and job.state is State.READY and (job.running or not job.token)
