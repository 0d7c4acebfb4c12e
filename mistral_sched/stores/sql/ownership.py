"""The statements by which engines take, capture and keep jobs."""

from __future__ import annotations

from typing import Any, NamedTuple

import sqlalchemy as sa

from mistral_sched.controls import MAX_PRIORITY, MIN_PRIORITY
from mistral_sched.records import State, Timer
from mistral_sched.stores.base import Low, Overdue, Unowned, Urgent
from mistral_sched.stores.sql import conditions as when
from mistral_sched.stores.sql.conditions import CAPTURED, ME, MINE, READY, WAITING, number, seconds
from mistral_sched.stores.sql.dialects.base import (
    LIMIT,
    Change,
    Dialect,
    Expression,
    Statement,
    force_index,
)
from mistral_sched.stores.sql.pool import Rows
from mistral_sched.stores.sql.rows import JOBS, captured_columns
from mistral_sched.stores.sql.schema import jobs

_TIMER = [*jobs.c["id", "run_at", "crashes", "priority", "tick"]]
_MY_QUEUE = jobs.c.queue == when.text("my_queue")
_IN_SPAN = jobs.c.run_at.between(seconds("since"), seconds("until"))
_NO_LIMIT = jobs.c.limit_name.is_(None)
# Adding 0 keeps the planner from the index of priorities, which is not in due order.
_NOT_TOO_LOW = (jobs.c.priority + number(0) >= sa.bindparam("least", type_=sa.Integer)) | ~_NO_LIMIT
_QUEUE_INDEX = "scheduled_jobs_queue"
_TAKEN: dict[str, Any] = {
    "crashes": jobs.c.crashes + sa.case((CAPTURED, number(1)), else_=number(0)),
    "captured_at": None,
    "owner": ME,
}


class Ownership(NamedTuple):
    """In each statement, the parameter `me` is the engine."""

    capture: Statement
    capture_from_anyone: Statement
    claim: Statement
    renew: Statement
    give_up: Statement
    take: dict[type[Any], Statement]
    """For each kind of search. Its fields are the parameters."""
    timers: sa.Executable


def prepare(dialect: Dialect, now: Expression) -> Ownership:
    # Not `run_at <= ...`, which would tempt the planner from the primary key.
    due = jobs.c.run_at - seconds("ahead") <= now
    is_new = sa.case((WAITING, number(1)), else_=number(0))
    captured = {name: jobs.c[name] + is_new for name in ("token", "attempt")} | {"captured_at": now}
    fields = captured_columns(JOBS, dialect)
    claimed = _TAKEN | {name: jobs.c[name] + number(1) for name in ("token", "attempt")}
    unowned = READY & _MY_QUEUE & _IN_SPAN & _NOT_TOO_LOW & when.unowned(now)
    claim = Change(
        jobs, unowned, claimed | {"captured_at": now}, fields, [jobs.c.run_at], _QUEUE_INDEX
    )
    anyones = when.unindexed_state(number(State.READY)) & (WAITING | MINE)
    held = MINE & CAPTURED & (jobs.c.token == sa.bindparam("old_token"))
    timers = (
        sa.select(*_TIMER)
        .where(READY, _IN_SPAN, MINE, _MY_QUEUE)
        .where((jobs.c.run_at > seconds("since")) | (jobs.c.id > when.text("after_id")))
        .order_by(jobs.c.run_at, jobs.c.id)
        .limit(LIMIT)
    )
    return Ownership(
        dialect.changer(Change(jobs, MINE & due, captured, fields)),
        dialect.changer(Change(jobs, anyones & due, captured | {"owner": ME}, fields)),
        dialect.changer(claim),
        dialect.changer(Change(jobs, held, {"captured_at": now}, [jobs.c.cancelled])),
        dialect.changer(Change(jobs, MINE & WAITING, {"owner": None})),
        _searches(dialect, now),
        force_index(timers, jobs, _QUEUE_INDEX),
    )


def _searches(dialect: Dialect, now: Expression) -> dict[type[Any], Statement]:
    def take(where: Expression, index: str, *first_by: Expression) -> Statement:
        order = (*first_by, jobs.c.run_at)
        where = READY & _MY_QUEUE & where
        return dialect.changer(Change(jobs, where, _TAKEN, _TIMER[1:], order, index))

    def by_priority(lowest: int, highest: int, limits: Expression) -> Statement:
        where = sa.and_(
            # Each priority by name, so that its index is read only as far as the jobs are due.
            jobs.c.priority.in_([number(n) for n in range(lowest, highest + 1)]),
            jobs.c.priority != number(0),
            jobs.c.run_at <= now,
            limits,
            when.unowned(now),
        )
        return take(where, dialect.priority_index, jobs.c.priority.desc())

    # Always true. MySQL searches the index of limits, where this leads it to the jobs that have no
    # limit. Those that have one and are ready are few, since each holds a slot.
    any_limit = _NO_LIMIT | (jobs.c.limit_name >= sa.literal_column("''"))
    overdue = sa.and_(
        jobs.c.run_at <= now + when.CAPTURE_MARGIN,
        jobs.c.owner != ME,
        when.expired(now, seconds("captured")) | when.overdue(now, seconds("waiting")),
    )
    return {
        Unowned: take(_IN_SPAN & _NOT_TOO_LOW & when.unowned(now), _QUEUE_INDEX),
        Urgent: by_priority(1, MAX_PRIORITY, any_limit),
        Low: by_priority(MIN_PRIORITY, -1, _NO_LIMIT),
        Overdue: take(overdue, _QUEUE_INDEX),
    }


def read_timers(rows: Rows) -> list[Timer]:
    return sorted(Timer(row[1], row[0], row[2], row[3], row[4] == 1) for row in rows)
