"""Settles keys: `if_waiting` and `serial`, decided under a lock that only we ever take."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import sqlalchemy as sa

from mistral_sched.records import NewJob, Status
from mistral_sched.stores.base import Keys, Settled
from mistral_sched.stores.merging import Newcomer, merge
from mistral_sched.stores.sql.conditions import BLOCKED, LIVE, LIVE_OR_BLOCKED, UNSETTLED, WAITING
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects.base import Change, Changer, Expression, Query
from mistral_sched.stores.sql.pool import Link, Rows
from mistral_sched.stores.sql.schema import jobs, locks
from mistral_sched.stores.sql.table import SqlTable

_LOCKS = 4096
_PER_STATEMENT = 1000


def lock(db: Database, link: Link, names: Iterable[str]) -> None:
    """Until the transaction ends. By a write, because Galera sees only writes conflict."""
    rows = sorted({zlib.crc32(name.encode()) % _LOCKS for name in names})
    values = ", ".join(f"({row})" for row in rows)
    link.execute(
        f"INSERT INTO {db.dialect.qualified(locks)} (id) VALUES {values} "
        f"{db.dialect.on_conflict} turn = NOT {locks.name}.turn"
    )


class SqlKeys(Keys):
    """Rows are found without locks and then written by id, so as never to wait on a caller."""

    def __init__(self, db: Database, table: SqlTable) -> None:
        self._db = db
        self._table = table
        of_key = db.dialect.same_text(jobs.c.key, sa.bindparam("of_key", type_=sa.String))

        def find(*where: Expression) -> Query:
            columns = jobs.c["run_at", "id", "queue", "captured_at"]
            return sa.select(*columns).where(of_key, *where).order_by(jobs.c.run_at, jobs.c.id)

        self._unsettled = (
            sa.select(*jobs.c["key", "id", "controls"])
            .where(jobs.c.key.in_(sa.bindparam("keys", expanding=True)), UNSETTLED)
            .order_by(jobs.c.id)
        )
        self._waiting = (find(LIVE, WAITING), find(BLOCKED))
        # A job that was cancelled, and then lost its engine, waits only to be dropped.
        self._first_waiting = [query.where(~jobs.c.cancelled).limit(1) for query in self._waiting]
        self._first_blocked = find(BLOCKED).limit(1)
        self._let_through = find(LIVE, jobs.c.serial)

        self._drop = db.dialect.changer(Change(jobs, UNSETTLED))
        self._admit = db.dialect.changer(
            Change(jobs, UNSETTLED, {"status": LIVE_OR_BLOCKED}, [jobs.c.queue, jobs.c.serial])
        )
        this = jobs.c.id == sa.bindparam("job_id")
        self._replace = jobs.delete().where(this, LIVE | BLOCKED, WAITING)
        self._block = (
            jobs.update().where(this, LIVE, WAITING).values(status=Status.BLOCKED.value, owner=None)
        )
        self._unblock = jobs.update().where(this, BLOCKED).values(status=Status.LIVE.value)

    def settle(self, keys: Collection[str], new: Sequence[NewJob] = ()) -> Settled:
        def work(link: Link) -> Settled:
            settled = Settled(set(), {})
            with link.transaction():
                lock(self._db, link, keys)
                if new:
                    self._table.insert_on(link, new)
                self._merge(link, list(keys), settled)
                for key in keys:
                    settled.queues.update(self._advance(link, key))
            return settled

        return self._db.for_caller(work)

    def _merge(self, link: Link, keys: list[str], settled: Settled) -> None:
        newcomers: dict[str, list[Newcomer]] = defaultdict(list)
        for start in range(0, len(keys), _PER_STATEMENT):
            some = keys[start : start + _PER_STATEMENT]
            for key, job_id, controls in link.rows(self._unsettled, {"keys": some}):
                if key in some:  # a collation may ignore trailing spaces
                    newcomers[key].append(Newcomer(job_id, controls))
        kept, dropped = [], []
        for key, arrivals in newcomers.items():
            verdict = merge(arrivals, self._waiting_id(link, key))
            if verdict.replaces:
                for query in self._waiting:
                    for row in link.execute(query, {"of_key": key}).all():
                        link.execute(self._replace, {"job_id": row.id})
            kept += verdict.kept
            dropped += verdict.dropped
            settled.skipped.update(verdict.skipped)
        _in_batches(self._drop, link, dropped)
        admitted = _in_batches(self._admit, link, kept)
        settled.queues.update(queue for _, queue, serial in admitted if not serial)

    def _waiting_id(self, link: Link, key: str) -> str | None:
        for query in self._first_waiting:
            if row := link.execute(query, {"of_key": key}).first():
                return str(row.id)
        return None

    def _advance(self, link: Link, key: str) -> list[str]:
        """Let the first serial job through, if it is its turn. Return its queue."""
        first = link.execute(self._first_blocked, {"of_key": key}).first()
        if first is None:
            return []
        for current in link.execute(self._let_through, {"of_key": key}).all():
            if current.captured_at is not None or current[:2] < first[:2]:
                return []
            if not link.execute(self._block, {"job_id": current.id}).rowcount:
                return []  # it has just started; the key is settled again when it ends
        link.execute(self._unblock, {"job_id": first.id})
        return [first.queue]

    def neglected(self, limit: int) -> list[str]:
        heads = (
            sa.select(jobs.c.key, sa.func.min(jobs.c.run_at).label("run_at"))
            .where(BLOCKED)
            .group_by(jobs.c.key)
            .subquery()
        )
        ahead = ~WAITING | (jobs.c.run_at <= heads.c.run_at)
        # Not EXISTS, which PostgreSQL would turn into a join that reads the whole table.
        turn = sa.select(jobs.c.id).where(jobs.c.key == heads.c.key, LIVE, jobs.c.serial, ahead)
        unserved = turn.order_by(jobs.c.run_at).limit(1).scalar_subquery().is_(None)
        statement = sa.union(
            sa.select(jobs.c.key).where(UNSETTLED), sa.select(heads.c.key).where(unserved)
        ).limit(limit)
        rows = self._db.for_engine(lambda link: link.rows(statement))
        return [key for (key,) in rows if key is not None]


def _in_batches(change: Changer, link: Link, ids: list[str]) -> Rows:
    batches = (ids[start : start + _PER_STATEMENT] for start in range(0, len(ids), _PER_STATEMENT))
    return [row for batch in batches for row in change(link, {"ids": batch})]
