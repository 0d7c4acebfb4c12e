"""The work-stealing scheduler's table."""

from __future__ import annotations

import functools
import logging
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from mistral_sched.clock import Clock
from mistral_sched.errors import SchedulerError
from mistral_sched.job import State, StoredJob
from mistral_sched.records import Capture, Failure, NewJob, Timer
from mistral_sched.settings import Settings
from mistral_sched.stores.base import Filters, Session, Store
from mistral_sched.stores.lines import Hint
from mistral_sched.stores.sql import conditions as when
from mistral_sched.stores.sql import migrate, schema
from mistral_sched.stores.sql.conditions import CAPTURED, LIVE, WAITING, seconds
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects.base import Change, Changer, Expression
from mistral_sched.stores.sql.legacy import SqlLegacyTable
from mistral_sched.stores.sql.pool import Link
from mistral_sched.stores.sql.queries import Queries
from mistral_sched.stores.sql.registry import SqlRegistry
from mistral_sched.stores.sql.schema import Status, jobs
from mistral_sched.stores.sql.table import SqlTable, read_call, tokens
from mistral_sched.stores.sql.transactions import CallerTransactions

LOG = logging.getLogger(__name__)

_CALL = ("func_name", "factory_name", "arguments", "serializers", "context")
_ME = sa.bindparam("me", type_=sa.String)
_MINE = jobs.c.owner == _ME  # implies a live job: a failed one has no owner
_HELD = sa.and_(_MINE, jobs.c.attempt == sa.bindparam("token"), CAPTURED)
_UNCOUNT = jobs.c.attempt - sa.bindparam("uncounted", type_=sa.Integer)
_FAILED = jobs.c.status.in_([Status.FAILED.value, Status.UNLOADABLE.value])
_TIMER = (jobs.c.id, jobs.c.run_at, jobs.c.crashes)


class SqlStore(SqlTable, Store):
    def __init__(
        self, connection: str | sa.Engine, settings: Settings, clock: Clock | None = None
    ) -> None:
        db = Database(connection, settings.store_timeout, clock)
        transactions = CallerTransactions(db.dialect)
        super().__init__(
            db,
            transactions,
            jobs,
            columns=("id", "run_at", "key", "owner", "captured_at", "attempt", *_CALL),
            held=_HELD,
            renewed={"captured_at": db.now},
            released={"captured_at": None, "attempt": _UNCOUNT},
        )
        calls = schema.legacy_table(settings.legacy_table)
        self.clock = db.clock
        self.registry = SqlRegistry(db, calls)
        self.legacy = legacy = SqlLegacyTable(db, transactions, calls, self, settings)
        self._queries = Queries(db, transactions, calls)
        self._prepare(db.now)
        if hints := db.dialect.hint_line:
            self.hint_line = functools.partial(hints, db)
        if locks := db.dialect.lock_line:
            self.lock_line = functools.partial(locks, db)

        def check_schema(link: Link) -> None:
            migrate.ensure_current(link, db.dialect, calls)
            legacy.inspect(link)

        db.before_first_use = check_schema
        if db.dialect.embedded:
            # Now, because the first use may come while the caller holds the only write lock.
            db.for_caller(lambda _: None)

    def _prepare(self, now: Expression) -> None:
        """Build the statements once: that costs more than running them."""
        changer = self._db.dialect.changer

        def take(where: Expression, **values: Any) -> Changer:
            crashes = jobs.c.crashes + sa.case((CAPTURED, 1), else_=0)
            values = {"crashes": crashes, "captured_at": None, "owner": _ME, **values}
            return changer(Change(jobs, where, values, _TIMER[1:], order_by=jobs.c.run_at))

        self._capture = changer(
            Change(
                jobs,
                # Not `run_at <= ...`, which would tempt the planner away from the primary key.
                sa.and_(_MINE, jobs.c.run_at - seconds("ahead") <= now),
                {"attempt": jobs.c.attempt + sa.case((WAITING, 1), else_=0), "captured_at": now},
                [jobs.c[name] for name in ("attempt", "run_at", "crashes", *_CALL)],
            )
        )
        self._mark_failed = changer(
            Change(
                jobs,
                _HELD,
                {
                    "status": sa.bindparam("new_status"),
                    "error": sa.bindparam("reason"),
                    "attempt": _UNCOUNT,
                    "owner": None,
                    "captured_at": None,
                    "failed_at": now,
                },
            )
        )
        in_span = jobs.c.run_at.between(seconds("since"), seconds("until"))
        self._adopt = take(sa.and_(LIVE, in_span, when.unowned(now)))
        self._give_up = changer(Change(jobs, sa.and_(_MINE, WAITING), {"owner": None}))
        self._steal = take(
            sa.and_(
                LIVE,
                jobs.c.run_at <= now + when.CAPTURE_MARGIN,
                jobs.c.owner != _ME,
                when.expired(now, seconds("expiry")) | when.overdue(now, seconds("overdue")),
            )
        )
        self._revive = take(
            sa.and_(
                jobs.c.status == Status.UNLOADABLE.value,
                jobs.c.func_name.not_in(sa.bindparam("skip", expanding=True)),
            ),
            status=Status.LIVE.value,
            error=None,
            failed_at=None,
        )
        too_old = sa.and_(_FAILED, jobs.c.failed_at < now - seconds("age"))
        self._purge = changer(Change(jobs, too_old, order_by=jobs.c.status))
        self._owned = sa.select(*_TIMER).where(self._db.dialect.in_ids(jobs), _MINE)
        self._read_ahead = (
            sa.select(*_TIMER)
            .where(LIVE, in_span, _MINE)
            .where((jobs.c.run_at > seconds("since")) | (jobs.c.id > sa.bindparam("after_id")))
            .order_by(jobs.c.run_at, jobs.c.id)
            .limit(sa.bindparam("limit", type_=sa.Integer))
        )

    def _row(self, job: NewJob) -> tuple[Any, ...]:
        attempt = 0 if job.captured_at is None else 1
        return (job.id, job.run_at, job.key, job.owner, job.captured_at, attempt, *job.call)

    def _fail(self, link: Link, capture: Capture, failure: Failure) -> bool:
        outcome = {
            "new_status": (Status.UNLOADABLE if failure.unloadable else Status.FAILED).value,
            "reason": failure.error,
            "uncounted": int(not failure.started),
        }
        return bool(self._mark_failed(link, {**next(tokens([capture])), **outcome}))

    def capture(self, owner: str, ids: Sequence[str], ahead: float) -> list[Capture]:
        params = {"me": owner, "ids": ids, "ahead": ahead}
        rows = self._db.for_engine(lambda link: self._capture(link, params))
        return [
            Capture(job_id, owner, attempt, run_at, crashes, read_call(*call))
            for job_id, attempt, run_at, crashes, *call in rows
        ]

    def owned(self, owner: str, ids: Sequence[str]) -> list[Timer]:
        return self._timers(lambda link, params: link.rows(self._owned, params), me=owner, ids=ids)

    def read_ahead(self, owner: str, after: Timer, until: float, limit: int) -> list[Timer]:
        return self._timers(
            lambda link, params: link.rows(self._read_ahead, params),
            me=owner,
            since=after.run_at,
            after_id=after.id,
            until=until,
            limit=limit,
        )

    def adopt(self, owner: str, since: float, until: float, limit: int) -> list[Timer]:
        return self._timers(self._adopt, me=owner, since=since, until=until, limit=limit)

    def give_up(self, owner: str, ids: Sequence[str]) -> set[str]:
        params = {"me": owner, "ids": ids}
        return {row[0] for row in self._db.for_engine(lambda link: self._give_up(link, params))}

    def steal(self, owner: str, expiry: float, overdue: float, limit: int) -> list[Timer]:
        return self._timers(self._steal, me=owner, expiry=expiry, overdue=overdue, limit=limit)

    def revive(self, owner: str, skip: Collection[str], limit: int) -> list[Timer]:
        return self._timers(self._revive, me=owner, skip=list(skip), limit=limit)

    def _timers(self, run: Changer, **params: Any) -> list[Timer]:
        rows = self._db.for_engine(lambda link: run(link, params))
        return sorted(Timer(run_at, job_id, crashes) for job_id, run_at, crashes in rows)

    def purge(self, older_than: float, limit: int) -> int:
        params = {"age": older_than, "limit": limit}
        return len(self._db.for_engine(lambda link: self._purge(link, params)))

    def announce(self, hint: Hint) -> None:
        dialect = self._db.dialect
        if self.hint_line:
            try:
                self._db.for_caller(lambda link: dialect.notify(link, hint.value))
            except SchedulerError as error:
                LOG.debug("A hint was lost: %s", error)

    def exists(self, filters: Filters, session: Session | None) -> bool:
        return self._queries.exists(filters, session)

    def get(self, job_id: str) -> StoredJob | None:
        return self._queries.get(job_id)

    def find(self, state: State | None, key: str | None, limit: int) -> list[StoredJob]:
        return self._queries.find(state, key, limit)

    def retry(self, job_id: str) -> bool:
        statement = (
            jobs.update()
            .where(jobs.c.id == job_id, _FAILED)
            .values(
                status=Status.LIVE.value, run_at=self._db.now, crashes=0, error=None, failed_at=None
            )
        )
        return self._db.for_caller(lambda link: link.execute(statement).rowcount == 1)

    def close(self) -> None:
        self._db.close()
