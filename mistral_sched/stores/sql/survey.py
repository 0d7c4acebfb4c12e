"""Counting and searching.

Both split the jobs into parts that each lie in due order in one index, and read only the start
of each part. Both tables are read in one statement, so a job that moves is seen exactly once.
"""

from __future__ import annotations

import collections
import functools
from typing import NamedTuple

import sqlalchemy as sa

from mistral_sched.job import State
from mistral_sched.records import Status
from mistral_sched.stores.sql.conditions import CAPTURE_MARGIN, CAPTURED, by_due_index, in_queue
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects.base import Expression, Query
from mistral_sched.stores.sql.queries import naive_utc, read_job, select_calls, select_jobs
from mistral_sched.stores.sql.schema import jobs
from mistral_sched.stores.survey import Census, Page, Position, Search, Stage, tally

_STATUSES: dict[State | None, tuple[Status, ...]] = {
    None: tuple(Status),
    "waiting": (Status.LIVE, Status.UNSETTLED, Status.BLOCKED),
    "running": (Status.LIVE,),
    "failed": (Status.FAILED, Status.UNLOADABLE),
}
_PARKED: dict[Status, Stage] = {
    Status.UNSETTLED: "blocked",
    Status.BLOCKED: "blocked",
    Status.FAILED: "failed",
    Status.UNLOADABLE: "failed",
}
_SEARCHED = ("func_name", "factory_name", "key", "arguments", "error")


class _Part(NamedTuple):
    rows: Query
    """In the shape that `read_job` reads."""
    due: Expression
    """The indexed column."""
    captured: Expression

    def column(self, name: str) -> Expression:
        column: Expression = self.rows.selected_columns[name]
        return column

    def where(self, *conditions: Expression) -> _Part:
        return self._replace(rows=self.rows.where(*conditions))

    def by_due_index(self) -> _Part:
        return self._replace(rows=by_due_index(self.rows)) if self.due is jobs.c.run_at else self

    def until(self, moment: float) -> _Part:
        return self.where(self.due <= self._stored(moment))

    def past(self, moment: float) -> _Part:
        return self.where(self.due > self._stored(moment))

    def beyond(self, place: Position, *, later: bool, inclusive: bool = False) -> _Part:
        """The jobs on one side of a position."""
        due, job_id, moment = self.due, self.column("id"), self._stored(place.run_at)
        tie = job_id > place.id if later else job_id < place.id
        if inclusive:
            tie |= job_id == place.id
        if later:
            return self.where(due >= moment, (due > moment) | tie)
        return self.where(due <= moment, (due < moment) | tie)

    def _stored(self, moment: float) -> object:
        return moment if self.due is jobs.c.run_at else naive_utc(moment)


class Survey:
    def __init__(self, db: Database, calls: sa.Table) -> None:
        self._db = db
        self._legacy = _Part(select_calls(db, calls), calls.c.execution_time, calls.c.processing)
        self._ours = {
            status: _Part(
                select_jobs().where(jobs.c.status == status.value), jobs.c.run_at, CAPTURED
            )
            for status in Status
        }
        # Building a page's statement costs several times as much as running it.
        self._page = functools.lru_cache(32)(self._build_page)

    def census(self, effort: int) -> Census:
        now = self._now()
        spans = [(stage, self._ours[status]) for status, stage in _PARKED.items()]
        for part in (self._ours[Status.LIVE], self._legacy):
            spans += [("due", part.until(now)), ("scheduled", part.past(now))]
        statement = sa.union_all(*(_count(n, part, effort) for n, (_, part) in enumerate(spans)))
        tallies, read = [], collections.Counter[int]()
        for span, queue, captured, count, first in self._db.for_caller(lambda c: c.rows(statement)):
            tallies.append(tally(queue, "running" if captured else spans[span][0], count, first))
            read[span] += count
        capped = {spans[span][0] for span, count in read.items() if count == effort}
        if "due" in capped:  # running jobs lie among the due ones
            capped |= {"running", *{t.stage for t in tallies if t.stage == "blocked"}}
        return Census(now, tallies, capped)

    def find(self, search: Search, limit: int, effort: int | None) -> Page:
        soon = self._now() + CAPTURE_MARGIN if search.state == "running" else None
        horizon = None if effort is None else self._horizon(search, soon, effort)
        statement = self._page(search, soon, horizon, limit + 1)
        rows = self._db.for_caller(lambda link: link.rows(statement))
        if len(rows) > limit:
            job_id, run_at, *_ = rows[limit - 1]
            horizon = Position(run_at, job_id)
        return Page([read_job(row) for row in rows[:limit]], horizon)

    def _horizon(self, search: Search, soon: float | None, effort: int) -> Position | None:
        """How far `effort` reaches, if the search may pass over jobs and there are more."""
        parts = self._parts(search, soon)
        if not self._filters(parts[0], search):
            return None
        places = [p._replace(rows=_only(p, "id", "run_at")) for p in parts]
        last = _merge(places, search.reverse, effort).offset(effort - 1).limit(1)
        rows = self._db.for_caller(lambda link: link.rows(last))
        return next((Position(run_at, job_id) for job_id, run_at in rows), None)

    def _build_page(
        self, search: Search, soon: float | None, horizon: Position | None, size: int
    ) -> Query:
        parts = self._parts(search, soon)
        if horizon is not None:
            parts = [p.beyond(horizon, later=search.reverse, inclusive=True) for p in parts]
        parts = [part.where(*self._filters(part, search)) for part in parts]
        return _merge(parts, search.reverse, size).limit(size)

    def _parts(self, search: Search, soon: float | None) -> list[_Part]:
        """Narrowed by all that an index can answer. No running job is due after `soon`."""
        parts = [self._ours[status] for status in _STATUSES[search.state]]
        if search.state != "failed":
            parts.append(self._legacy)
        if soon is not None:
            parts = [part.until(soon) for part in parts]
        if search.key is None:
            parts = [part.by_due_index() for part in parts]
        else:
            key = sa.literal(search.key, sa.String)
            parts = [p.where(self._db.dialect.same_text(p.column("key"), key)) for p in parts]
        if search.after is not None:
            parts = [part.beyond(search.after, later=not search.reverse) for part in parts]
        return parts

    def _filters(self, part: _Part, search: Search) -> list[Expression]:
        """What only reading the row can answer."""
        filters = []
        if search.state in {"waiting", "running"}:
            filters.append(part.captured if search.state == "running" else ~part.captured)
        if search.queue is not None:
            filters.append(in_queue(part.column("queue"), sa.literal(search.queue)))
        if search.text:
            columns = (sa.type_coerce(part.column(name), sa.Text) for name in _SEARCHED)
            filters.append(sa.or_(*(c.icontains(search.text, autoescape=True) for c in columns)))
        return filters

    def _now(self) -> float:
        self._db.clock.sync(0)
        return self._db.clock.earliest()


def _only(part: _Part, *names: str) -> Query:
    return part.rows.with_only_columns(*map(part.column, names))


def _count(number: int, part: _Part, effort: int) -> Query:
    captured = sa.case((part.captured, 1), else_=0).label("captured")
    rows = _only(part.by_due_index(), "queue", "run_at").add_columns(captured)
    queue, run_at, running = rows.order_by(part.due).limit(effort).subquery().c
    span = sa.literal_column(str(number), sa.Integer)
    return sa.select(span, queue, running, sa.func.count(), sa.func.min(run_at)).group_by(
        queue, running
    )


def _merge(parts: list[_Part], reverse: bool, each: int) -> Query:
    """The first `each` rows of every part, all in order."""
    way = sa.desc if reverse else sa.asc
    firsts = (p.rows.order_by(way(p.due), way(p.column("id"))).limit(each) for p in parts)
    merged = sa.union_all(*(sa.select(first.subquery()) for first in firsts))
    return merged.order_by(way("run_at"), way("id"))
