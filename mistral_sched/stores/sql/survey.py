"""Counting and searching.

Both split the jobs into parts that each lie in due order in one index, and read only the start
of each part. Both tables are read in one statement, so a job that moves is seen exactly once.
"""

from __future__ import annotations

import collections
import functools
from typing import NamedTuple

import sqlalchemy as sa

from mistral_sched.controls import LIMITED
from mistral_sched.job import State
from mistral_sched.records import Status
from mistral_sched.stores.spellings import spellings
from mistral_sched.stores.sql.conditions import (
    CAPTURE_MARGIN,
    CAPTURED,
    IN_A_LINE,
    LIVE,
    SCHEDULE,
    by_due_index,
    by_queue_index,
    in_queue,
)
from mistral_sched.stores.sql.database import Database
from mistral_sched.stores.sql.dialects.base import Expression, Query
from mistral_sched.stores.sql.pool import Link
from mistral_sched.stores.sql.queries import naive_utc, read_job, select_calls, select_jobs
from mistral_sched.stores.sql.schema import jobs
from mistral_sched.stores.survey import Census, Page, Position, Search, Stage, Tally, tally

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


class _Part(NamedTuple):
    rows: Query
    """In the shape that `read_job` reads."""
    due: Expression
    """What it is ordered by. An index gives that order, unless it is the time of failure."""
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
        return naive_utc(moment) if isinstance(self.due.type, sa.DateTime) else moment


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
        rows = self._db.for_caller(lambda link: link.rows(statement))
        for span, queue, captured, count, first in rows:
            tallies.append(tally(queue, "running" if captured else spans[span][0], count, first))
            read[span] += count
        capped = {spans[span][0] for span, count in read.items() if count == effort}
        if "due" in capped:  # running jobs lie among the due ones
            capped.add("running")
            if any(spans[row[0]][0] == "due" and row[1].startswith(LIMITED) for row in rows):
                capped.add("blocked")
                tallies = [t for t in tallies if t.stage != "due"] + self._due_by_queue(now, effort)
        return Census(now, tallies, capped)

    def _due_by_queue(self, now: float, effort: int) -> list[Tally]:
        """For when the jobs that wait for a limit have used up the effort, and hide the others."""
        queue, live = jobs.c.queue, by_queue_index(sa.select(jobs.c.queue).where(LIVE))

        def count(link: Link) -> list[Tally]:
            tallies: list[Tally] = []
            name: str | None = ""
            while name := link.execute(
                live.where(queue > name, queue < LIMITED).order_by(queue).limit(1)
            ).scalar():
                due = live.with_only_columns(jobs.c.run_at).where(queue == name, ~SCHEDULE)
                due = due.where(jobs.c.run_at <= now, ~CAPTURED).order_by(jobs.c.run_at)
                run_at = due.limit(effort).subquery().c.run_at
                [(number, first)] = link.rows(sa.select(sa.func.count(), sa.func.min(run_at)))
                tallies += [Tally(name, "due", number, first)] if number else []
            return tallies

        return self._db.for_caller(count)

    def find(self, search: Search, limit: int, effort: int | None) -> Page:
        now = self._now() if search.state == "running" or search.stage else 0  # 0 is cached
        horizon = None if effort is None else self._horizon(search, now, effort)
        statement = self._page(search, now, horizon, limit + 1)
        rows = self._db.for_caller(lambda link: link.rows(statement))
        if len(rows) > limit:
            last = dict(zip(statement.selected_columns.keys(), rows[limit - 1], strict=True))
            horizon = Position(last[_order(search)], last["id"])
        return Page([read_job(row) for row in rows[:limit]], horizon)

    def _horizon(self, search: Search, now: float, effort: int) -> Position | None:
        """How far `effort` reaches, if the search may pass over jobs and there are more."""
        parts = self._parts(search, now)
        if not self._filters(parts[0], search):
            return None
        places = [p._replace(rows=_only(p, "id", _order(search))) for p in parts]
        last = _merge(places, search, effort).offset(effort - 1).limit(1)
        rows = self._db.for_caller(lambda link: link.rows(last))
        return next((Position(moment, job_id) for job_id, moment in rows), None)

    def _build_page(self, search: Search, now: float, horizon: Position | None, size: int) -> Query:
        parts = self._parts(search, now)
        if horizon is not None:
            parts = [p.beyond(horizon, later=search.reverse, inclusive=True) for p in parts]
        parts = [part.where(*self._filters(part, search)) for part in parts]
        return _merge(parts, search, size).limit(size)

    def _parts(self, search: Search, now: float) -> list[_Part]:
        """Narrowed by all that an index can answer."""
        parts = self._in_stage(search.stage, now) if search.stage else self._in_state(search, now)
        if search.key is not None:
            parts = [part.where(self._is(part, "key", search.key)) for part in parts]
        elif search.stage != "blocked":  # the index of queues may be the quicker way to those
            parts = [part.by_due_index() for part in parts]
        if search.after is not None:
            parts = [part.beyond(search.after, later=not search.reverse) for part in parts]
        return parts

    def _in_state(self, search: Search, now: float) -> list[_Part]:
        parts = [self._ours[status] for status in _STATUSES[search.state]]
        if search.state == "failed":
            return [p._replace(due=jobs.c.failed_at) for p in parts] if search.by_failure else parts
        parts.append(self._legacy)
        if search.state == "running":
            return [part.until(now + CAPTURE_MARGIN) for part in parts]
        return parts

    def _in_stage(self, stage: Stage, now: float) -> list[_Part]:
        live = self._ours[Status.LIVE]
        if stage == "blocked":
            parked = [self._ours[Status.UNSETTLED], self._ours[Status.BLOCKED]]
            return [*parked, live.until(now).where(IN_A_LINE)]
        return [p.until(now) if stage == "due" else p.past(now) for p in (live, self._legacy)]

    def _filters(self, part: _Part, search: Search) -> list[Expression]:
        """What only reading the row can answer."""
        filters = []
        if search.state in {"waiting", "running"}:
            filters.append(part.captured if search.state == "running" else ~part.captured)
        if search.stage == "due":
            filters.append(part.column("limited").is_(None))
        if search.queue is not None:
            filters.append(in_queue(part.column("queue"), sa.literal(search.queue)))
        if search.func_name is not None:
            filters.append(self._is(part, "func_name", search.func_name))
        if search.owner is not None:
            filters.append(part.column("owner") == search.owner)
        if search.text:
            filters.append(_mentions(part, search.text))
        return filters

    def _is(self, part: _Part, name: str, text: str) -> Expression:
        column = part.column(name)
        stored = column.element if isinstance(column, sa.Label) else column
        return self._db.dialect.same_text(stored, sa.literal(text, sa.String))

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


def _merge(parts: list[_Part], search: Search, each: int) -> Query:
    """The first `each` rows of every part, all in order."""
    way = sa.desc if search.reverse else sa.asc
    firsts = (p.rows.order_by(way(p.due), way(p.column("id"))).limit(each) for p in parts)
    merged = sa.union_all(*(sa.select(first.subquery()) for first in firsts))
    return merged.order_by(way(_order(search)), way("id"))


def _order(search: Search) -> str:
    return "failed_at" if search.by_failure else "run_at"


def _mentions(part: _Part, text: str) -> Expression:
    def column(name: str) -> Expression:
        return sa.type_coerce(part.column(name), sa.Text)

    plain = [column(name) for name in ("func_name", "factory_name", "key", "error")]
    if "(" in text or ")" in text:  # as a function with a factory is shown
        plain.append(column("factory_name") + "()." + column("func_name"))
    pairs = [(each, text) for each in plain]
    pairs += [(column(name), s) for name in ("arguments", "progress") for s in spellings(text)]
    return sa.or_(*(each.icontains(sought, autoescape=True) for each, sought in pairs))
