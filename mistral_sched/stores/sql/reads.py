"""Finding and counting jobs, and finding records and steps.

A search splits the jobs into parts that each lie in due order in one index, and reads only the
start of each. All sources are read in one statement, so a job that moves is seen exactly once.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import sqlalchemy as sa

from mistral_sched.batches import batched
from mistral_sched.records import Finished, Job, State, Step
from mistral_sched.stores.queries import (
    Filter,
    JobCounts,
    Lookup,
    Order,
    Page,
    Position,
    Tally,
    clues,
    stage_of,
)
from mistral_sched.stores.sql import conditions as when
from mistral_sched.stores.sql.conditions import Shape
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects.base import (
    LIMIT,
    Dialect,
    Expression,
    Query,
    force_index,
)
from mistral_sched.stores.sql.pool import AnyConnection, Connection, Params
from mistral_sched.stores.sql.rows import (
    BRIEF_COLUMNS,
    COLUMNS,
    JOBS,
    Source,
    call_columns,
    read_calls,
    read_jobs,
    read_steps,
)
from mistral_sched.stores.sql.schema import history, jobs, steps
from mistral_sched.stores.sql.transactions import Joined

PER_STATEMENT = 2000
_NO_LIMIT = 2**31 - 1
T = TypeVar("T")

_BY_NAME = ("key", "limit_name")
_BY_TIME = ("run_at", "failed_at", "expires_at")
_CALLS_AT_ONCE = 5000
_RECORDS_AT_ONCE = 20_000
_DIVIDED_BY_TIME = (State.READY, State.HELD_UNTIL_DUE)
_INDEXED_IN_HISTORY = ("key", "recurring", "func_name")  # the likeliest to be rare first


class _Search(NamedTuple):
    """The shape of a `find`."""

    where: Shape
    order: Order
    reverse: bool
    has_after: bool
    is_bounded: bool
    has_horizon: bool = False
    whole: bool = False


class Reader:
    def __init__(self, db: Database, sources: Sequence[Source]) -> None:
        self._db = db
        self._dialect = db.dialect
        self._sources = {source.table: source for source in sources}

    def get(self, conn: AnyConnection, ids: Collection[str], *, whole: bool) -> list[Job]:
        statement = self._dialect.cached(self._by_ids, self._tables(conn), whole)
        batches = batched(list(ids), PER_STATEMENT)
        return [job for some in batches for job in read_jobs(conn.tuples(statement, {"ids": some}))]

    def _by_ids(self, dialect: Dialect, tables: Sequence[sa.Table], whole: bool) -> Query:
        parts = [
            force_index(_select(self._sources[table], whole), table, "PRIMARY").where(
                dialect.in_ids(table)
            )
            for table in tables
        ]
        return sa.union_all(*parts) if len(parts) > 1 else parts[0]

    def _tables(self, conn: AnyConnection | None) -> tuple[sa.Table, ...]:
        """A statement in a caller's transaction names one schema, and so reads one table."""
        return (conn.table,) if isinstance(conn, Joined) else (*self._sources,)

    def exists(self, where: Filter) -> bool:
        shape, params = self._shape(where)
        statement = self._dialect.cached(self._any, shape)
        return bool(self._db.for_caller(lambda conn: conn.tuples(statement, params))[0][0])

    def _any(self, dialect: Dialect, shape: Shape) -> Query:
        found = []
        for table, source in self._sources.items():
            order = _order_of_an_index(shape, source)
            index = "scheduled_jobs_key" if source is JOBS and "key" in shape.given else None
            if states := _states(shape, source):
                where = [when.in_states(states, source), *shape.all(dialect, source)]
                found.append(when.any_row(table, order, *where, index=index))
        return sa.select(sa.or_(sa.false(), *found))

    def find(
        self,
        where: Filter,
        limit: int | None,
        callers: Sequence[Joined],
        *,
        order: Order = "run_at",
        reverse: bool = False,
        after: Position | None = None,
        max_rows: int | None = None,
        whole: bool = False,
    ) -> Page:
        shape, params = self._shape(where)
        search = _Search(shape, order, reverse, after is not None, max_rows is not None)
        params |= _position("after", after)
        horizon = None if max_rows is None else self._horizon(search, params, max_rows)
        search = search._replace(has_horizon=horizon is not None, whole=whole)
        params |= _position("horizon", horizon)
        params["limit"] = _NO_LIMIT if limit is None else min(limit + 1, _NO_LIMIT)

        def read(conn: AnyConnection) -> list[Job]:
            statement = self._dialect.cached(self._page, self._tables(conn), search)
            return [] if statement is None else read_jobs(conn.tuples(statement, params))

        found = self._by_index(read) if search.has_horizon else self._db.for_caller(read)
        if callers:  # a caller sees its own new jobs, and may not see others'
            by_id = {job.id: job for job in (*(j for conn in callers for j in read(conn)), *found)}
            found = sorted(by_id.values(), key=lambda j: (getattr(j, order), j.id), reverse=reverse)
        if limit is None or len(found) <= limit:
            return Page(found, horizon)
        last = found[limit - 1]
        return Page(found[:limit], Position(getattr(last, order), last.id))

    def _horizon(self, search: _Search, params: Params, max_rows: int) -> Position | None:
        """How far `max_rows` reaches, if the search may pass over jobs and there are more."""
        statement = self._dialect.cached(self._last_in_reach, search)
        if statement is None:
            return None
        given = {**params, "limit": max_rows, "skip": max_rows - 1}
        rows = self._by_index(lambda conn: conn.execute(statement, given).all())
        return Position(rows[0][-1], rows[0][0]) if rows else None

    def _by_index(self, read: Callable[[Connection], T]) -> T:
        """For one step of a long search. With old statistics, each would read the whole table."""

        def work(conn: Connection) -> T:
            with conn.transaction():
                conn.send(self._dialect.follow_indexes)
                return read(conn)

        return self._db.for_caller(work if self._dialect.follow_indexes else read)

    def _last_in_reach(self, dialect: Dialect, search: _Search) -> Query | None:
        if not search.where.unindexed(dialect, JOBS):
            return None
        names = dict.fromkeys(("id", search.order))
        parts = [
            part.with_only_columns(*(source.columns[name].label(name) for name in names))
            for source, part in self._parts(self._sources, search)
        ]
        return _merge(parts, search).offset(sa.bindparam("skip")).limit(1) if parts else None

    def _page(self, dialect: Dialect, tables: Sequence[sa.Table], search: _Search) -> Query | None:
        parts = []
        for source, part in self._parts(tables, search):
            where = search.where.unindexed(dialect, source)
            if search.has_horizon:
                where.append(_beside(source, search, "horizon"))
            parts.append(part.where(*where))
        return _merge(parts, search).limit(LIMIT) if parts else None

    def _parts(
        self, tables: Collection[sa.Table], search: _Search
    ) -> Iterator[tuple[Source, Query]]:
        """In order, and narrowed by all that an index can answer."""
        shape, way = search.where, sa.desc if search.reverse else sa.asc
        # A limit's jobs must all be read to be put in due order, which a bound forbids.
        by_limit = "limit_name" in shape.given and not search.is_bounded
        for source in map(self._sources.__getitem__, tables):
            query = _select(source, search.whole).where(*shape.indexed(self._dialect, source))
            if search.has_after:
                query = query.where(_beside(source, search, "after"))
            first = _sorted_by(source, search.order)
            if by_limit and search.order == "run_at" and source is JOBS:
                first = first + when.number(0)  # keeps the planner off the index of all due times
            if search.order in (*_BY_NAME, "expires_at"):
                query = query.where(first.is_not(None))
            ties = [source.columns["id"]] if search.order in _BY_TIME else []
            # A source has a constant for a column that it lacks, and SQL cannot sort by that.
            can_sort = source is JOBS or search.order in ("run_at", "id", "key")
            query = query.order_by(*map(way, [first, *ties] if can_sort else ties))
            states = (
                _states(shape, source) if source is JOBS or search.order != "expires_at" else []
            )
            if search.order == "id" and states:
                yield source, query.where(_unindexed_states(source, states))
                continue
            for state in states:
                order = "limit_name" if by_limit and search.order != "expires_at" else search.order
                yield source, _in_state(query, source, shape, state, order)

    def calls(self) -> Iterator[list[Job]]:
        for table, source in self._sources.items():
            page = sa.select(*call_columns(source, self._dialect)).select_from(table)
            page = page.where(table.c.id > when.text("after_id"), ~source.columns["tick"])
            page = force_index(page.order_by(table.c.id).limit(LIMIT), table, "PRIMARY")
            params: Params = {"after_id": "", "limit": _CALLS_AT_ONCE}
            while rows := self._db.for_caller(operator.methodcaller("tuples", page, params)):
                yield read_calls(rows)
                params = {**params, "after_id": rows[-1][0]}

    def count(self, where: Filter, max_rows: int | None) -> JobCounts:
        self._db.clock.sync(0)
        now, (shape, params) = self._db.clock.earliest(), self._shape(where)
        statement = self._dialect.cached(self._counts, shape, max_rows is not None)
        params |= {**when.due_times(now=now), "limit": max_rows}
        rows = self._db.for_caller(lambda conn: conn.tuples(statement, params))
        tallies, read = [], Counter[tuple[State, bool]]()
        for number, due, running, queue, count, first in rows:
            state = State(number)
            tallies.append(Tally(queue, stage_of(state, running=running, due=due), count, first))
            read[state, bool(due) and state in _DIVIDED_BY_TIME] += count
        full = [span for span, count in read.items() if max_rows and count >= max_rows]
        capped = {stage_of(state, running=False, due=due) for state, due in full}
        if "due" in capped:  # running jobs lie among the due ones
            capped.add("running")
        return JobCounts(now, tallies, capped)

    def _counts(self, dialect: Dialect, shape: Shape, is_capped: bool) -> Query:
        counts = []
        for source in self._sources.values():
            for part in _counted_parts(dialect, source, shape, is_capped):
                *group, run_at = part.subquery().c
                tally = sa.select(*group, sa.func.count(), sa.func.min(run_at))
                counts.append(tally.group_by(*group))
        return sa.union_all(*counts) if counts else sa.select(when.number(0)).where(sa.false())

    def _shape(self, where: Filter) -> tuple[Shape, dict[str, Any]]:
        if where.running:  # such a job is due, which lets an index bound the search
            self._db.clock.sync(math.inf)
            soon = self._db.clock.latest() + when.CAPTURE_MARGIN
            where = where._replace(due_by=soon if where.due_by is None else min(where.due_by, soon))
        return Shape.of(where)

    def history(self, lookup: Lookup, limit: int) -> list[Finished]:
        at, same_text = history.c.finished_at, self._dialect.same_text
        # The `+ 0` keeps the planner on an index that gives the order.
        query = sa.select(history).where(history.c.expires_at + 0 > self._db.now)
        given = [name for name in _INDEXED_IN_HISTORY if getattr(lookup, name) is not None]
        for name in given:
            query = query.where(same_text(history.c[name], sa.literal(getattr(lookup, name))))
        if lookup.id is not None:
            query = query.where(history.c.id == lookup.id)
        else:
            index = given[0] if given else "finished"
            query = force_index(query, history, f"scheduler_history_{index}")
        if place := lookup.before:
            query = query.where(at <= place.value, (at < place.value) | (history.c.id < place.id))
        query = query.order_by(at.desc(), history.c.id.desc())
        if lookup.hint and (wanted := _hinted(self._dialect, lookup.hint)):
            reach = query.with_only_columns(at, history.c.id).offset(_RECORDS_AT_ONCE).limit(1)
            rows = self._by_index(lambda conn: conn.rows(reach))
            last_at, last_id = rows[0] if rows else (0, "")
            # The last in reach is returned even if it is unwanted, as the place to go on from.
            query = query.where(at >= last_at, sa.and_(*wanted) | (history.c.id == last_id))
        query = query.limit(limit)
        return [Finished(*row) for row in self._db.for_caller(lambda conn: conn.rows(query))]

    def steps(
        self,
        conn: AnyConnection,
        job_id: str,
        kind: str | None,
        prefix: str,
        limit: int | None,
        token: int | None,
    ) -> list[Step]:
        params = {"job_id": job_id, "kind": kind, "prefix": prefix, "limit": limit or _NO_LIMIT}
        statement = self._dialect.cached(_steps, kind is not None, token is not None)
        found = read_steps(conn.tuples(statement, {**params, "token": token}))
        return [step for step in found if step.name.startswith(prefix)]


def _hinted(dialect: Dialect, hint: Filter) -> list[Expression]:
    found: list[Expression] = [history.c.queue.in_(hint.queues)] if hint.queues else []
    numbers, words = ([f"%{clue}%" for clue in some] for some in clues(hint.text or ""))
    plain = history.c["func_name", "factory_name", "key", "queue", "recurring", "error"]
    encoded = history.c["arguments", "result", "errors"]
    return found + when.may_mention(dialect, [*plain], [*encoded], numbers, words)


def _counted_parts(
    dialect: Dialect, source: Source, shape: Shape, is_capped: bool
) -> Iterator[Query]:
    """Each is a span of one index, and has a cap of its own."""
    column, is_due = source.columns, source.due <= when.due_time(source, "now")
    flags = {"due": is_due, "running": column["captured_at"].is_not(None)}
    query = sa.select(
        column["state"].label("state"),
        *(sa.case((v, when.number(1)), else_=when.number(0)).label(n) for n, v in flags.items()),
        *(column[name].label(name) for name in ("queue", "run_at")),
    )
    query = query.select_from(source.table).where(*shape.all(dialect, source))
    if "id_prefix" in shape.given:
        yield query.where(_unindexed_states(source, _states(shape, source)))
        return
    by_limit = "limit_name" in shape.given and source is JOBS
    if is_capped:
        lead = [jobs.c.priority.desc()] if by_limit else []
        query = query.order_by(*lead, source.due).limit(LIMIT)
    for state in _states(shape, source):
        part = _in_state(query, source, shape, state, "limit_name" if by_limit else "run_at")
        yield from map(part.where, (is_due, ~is_due)) if state in _DIVIDED_BY_TIME else [part]


def _steps(dialect: Dialect, of_one_kind: bool, has_token: bool) -> Query:
    query = force_index(steps.select(), steps, "PRIMARY")
    query = query.where(steps.c.job_id == when.text("job_id"))
    if has_token:
        token = sa.select(jobs.c.token).where(jobs.c.id == when.text("job_id"), when.CAPTURED)
        query = query.where(token.scalar_subquery() == sa.bindparam("token"))
    if not of_one_kind:
        return query
    query = query.where(steps.c.kind == when.text("kind"), steps.c.name >= when.text("prefix"))
    return query.order_by(steps.c.name).limit(LIMIT)


def _select(source: Source, whole: bool) -> Query:
    names = COLUMNS if whole else BRIEF_COLUMNS
    return sa.select(*(source.columns[name].label(name) for name in names)).select_from(
        source.table
    )


def _states(shape: Shape, source: Source) -> list[State]:
    is_running = ("running", True) in shape.flags
    wanted = [s for s in source.states if s in shape.states or not shape.states]
    return [state for state in wanted if state is State.READY or not is_running]


def _order_of_an_index(shape: Shape, source: Source) -> list[Expression]:
    if "key" in shape.given:  # given an order, MySQL would sort all of the key's jobs
        return []
    if ("has_key", False) in shape.flags:
        return [source.columns["key"]]
    if source is not JOBS:
        return [source.due]
    return [jobs.c.state] if "limit_name" in shape.given else [jobs.c.state, jobs.c.run_at]


def _sorted_by(source: Source, order: Order) -> Expression:
    return source.due if order == "run_at" else source.columns[order]


def _unindexed_states(source: Source, states: Sequence[State]) -> Expression:
    """Keeps the planner on the primary key."""
    return (source.columns["state"] + when.number(0)).in_([*map(when.number, states)])


def _in_state(query: Query, source: Source, shape: Shape, state: State, order: Order) -> Query:
    """Read by the index that suits the filter and the order."""
    query = query.where(when.in_states([state], source))
    if source is not JOBS:
        return query
    index = "queue" if len(shape.each("queues")) == 1 else "due"
    if "key" in shape.given:
        index = "key"
    elif order == "expires_at":
        index = "expires"
    elif order == "limit_name":
        index = "limit"
        query = query.where(jobs.c.limit_name.is_not(None))  # or SQLite refuses the partial index
    elif order == "key" and state is not State.HELD_NEW:  # those are few, and quicker to sort
        index = "key"
    return force_index(query, jobs, f"scheduled_jobs_{index}")


def _position(name: str, place: Position | None) -> Params:
    if place is None:
        return {}
    value = {name: place.value} if isinstance(place.value, str) else {}
    return {f"{name}_id": place.id, **(value or when.due_times(**{name: float(place.value)}))}


def _beside(source: Source, search: _Search, name: Literal["after", "horizon"]) -> Expression:
    """The jobs that come after a position, or that come no later than the horizon."""
    column, job_id, tie = _sorted_by(source, search.order), source.columns["id"], f"{name}_id"
    value = when.due_time(source, name) if search.order == "run_at" else sa.bindparam(name)
    rising, is_horizon = search.reverse == (name == "horizon"), name == "horizon"

    def past(left: Expression, right: Expression, *, or_at: bool) -> Expression:
        if rising:
            return left >= right if or_at else left > right
        return left <= right if or_at else left < right

    if search.order not in _BY_TIME:
        return past(column, when.text(tie) if search.order == "id" else value, or_at=is_horizon)
    return past(column, value, or_at=True) & (
        past(column, value, or_at=False) | past(job_id, when.text(tie), or_at=is_horizon)
    )


def _merge(parts: Sequence[Query], search: _Search) -> Query:
    """The first `limit` rows of every part, all in order."""
    way = sa.desc if search.reverse else sa.asc
    merged = sa.union_all(*(sa.select(part.limit(LIMIT).subquery()) for part in parts))
    return merged.order_by(*map(way, dict.fromkeys((search.order, "id"))))
