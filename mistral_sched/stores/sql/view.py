"""What a plan reads while `Store.decide` holds its locks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Literal

import sqlalchemy as sa

from mistral_sched.batches import batched
from mistral_sched.records import Job, State
from mistral_sched.stores.base import R, View
from mistral_sched.stores.queries import Filter
from mistral_sched.stores.sql import conditions as when
from mistral_sched.stores.sql.conditions import Shape
from mistral_sched.stores.sql.dialects.base import (
    Dialect,
    Expression,
    Query,
    Statement,
    force_index,
)
from mistral_sched.stores.sql.pool import Connection
from mistral_sched.stores.sql.reads import PER_STATEMENT, Reader
from mistral_sched.stores.sql.rows import BRIEF_COLUMNS, JOBS, read_jobs
from mistral_sched.stores.sql.schema import SMALL_TABLES, jobs

_NAMES = sa.bindparam("names", expanding=True, type_=sa.String)
# Each is its whole index. Given less, MySQL sorts all of a name's jobs.
_KEY_ORDER = jobs.c["key", "state", "run_at", "id"]
_LIMIT_ORDER = (
    *jobs.c["state", "limit_name", "queue"],
    jobs.c.priority.desc(),
    *jobs.c["run_at", "id"],
)


class SqlView(View):
    def __init__(
        self, dialect: Dialect, reader: Reader, conn: Connection, locked: Collection[str] = ()
    ) -> None:
        self.locked = locked
        self._dialect = dialect
        self._reader = reader
        self._conn = conn

    def get(self, ids: Collection[str]) -> list[Job]:
        return self._reader.get(self._conn, ids, whole=False)

    def read(self, kind: type[R], keys: Collection[str] | None = None) -> list[R]:
        statement = self._dialect.cached(_rows, SMALL_TABLES[kind], keys is not None)
        batches = [()] if keys is None else batched(list(keys), PER_STATEMENT)
        rows = [row for some in batches for row in self._conn.rows(statement, {"names": some})]
        found = [tuple.__new__(kind, row) for row in rows]
        return sorted(found, key=lambda row: row[0])

    def first(
        self, by: Literal["key", "limit_name"], names: Collection[str], where: Filter, count: int
    ) -> list[Job]:
        shape, params = Shape.of(where)
        read, found = self._dialect.cached(_first, by, shape), []
        for some in batched(list(dict.fromkeys(names)), PER_STATEMENT):
            found += read_jobs(read(self._conn, {**params, "names": some, "limit": count}))
        return sorted(found, key=lambda job: (by != "key" and -job.priority, job.run_at, job.id))

    def slots(self, names: Collection[str]) -> Counter[tuple[str, str]]:
        statement, slots = self._dialect.cached(_slots), Counter[tuple[str, str]]()
        for some in batched(list(names), PER_STATEMENT):
            for name, queue, count in self._conn.rows(statement, {"names": some}):
                slots[name, queue] = count
        return slots


def _rows(dialect: Dialect, table: sa.Table, by_key: bool) -> Query:
    return table.select().where(table.c[0].in_(_NAMES)) if by_key else table.select()


def _first(dialect: Dialect, by: str, shape: Shape) -> Statement:
    def groups_of(name: Expression) -> list[Query]:
        query = sa.select(jobs.c.id).where(dialect.same_text(jobs.c[by], name))
        query = query.where(*shape.all(dialect, JOBS))
        if by == "key":
            order = _KEY_ORDER if shape.states else _KEY_ORDER[:2]
            queries = [force_index(query.order_by(*order), jobs, "scheduled_jobs_key")]
        else:
            query = force_index(query.order_by(*_LIMIT_ORDER), jobs, "scheduled_jobs_limit")
            queries = [query.where(jobs.c.queue == q) for q in shape.each("queues")] or [query]
        if by == "key" and not shape.states:
            return queries
        return [each.where(_is_in(state)) for each in queries for state in shape.states or State]

    return dialect.first_of_each(groups_of, [*jobs.c[BRIEF_COLUMNS]])


def _slots(dialect: Dialect) -> Query:
    name, queue = jobs.c["limit_name", "queue"]
    query = sa.select(name, queue, sa.func.count()).group_by(name, queue)
    query = query.where(_is_in(State.READY), name.in_(_NAMES), name.is_not(None))
    return force_index(query, jobs, "scheduled_jobs_limit")


def _is_in(state: State) -> Expression:
    """The subquery hides the state from PostgreSQL's planner.

    If it took the state for a rare one, it would read all the jobs in that state for each name.
    """
    if state is State.HELD_KEY:  # its partial index is matched only to a literal
        return jobs.c.state == when.number(state)
    return jobs.c.state == sa.select(when.number(state)).scalar_subquery()
