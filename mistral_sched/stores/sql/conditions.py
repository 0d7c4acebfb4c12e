"""The states of a job, and the three cases in which it may be taken from its owner, in SQL."""

from __future__ import annotations

import sqlalchemy as sa

from mistral_sched.controls import LIMITED, line_of
from mistral_sched.job import Limit
from mistral_sched.records import SCHEDULE_PREFIX, Status
from mistral_sched.stores.sql.dialects.base import Expression, Query, force_index
from mistral_sched.stores.sql.schema import jobs, nodes

# A job is captured a moment before it is due, and a clock may step back. Searches for captures
# look this far ahead in the index of due times.
CAPTURE_MARGIN = 60.0
QUEUE_INDEX = "scheduled_jobs_queue"

LIVE = jobs.c.status == Status.LIVE.value
WAITING = jobs.c.captured_at.is_(None)
CAPTURED = jobs.c.captured_at.is_not(None)
FAILED = jobs.c.status.in_([Status.FAILED.value, Status.UNLOADABLE.value])
UNSETTLED = jobs.c.status == Status.UNSETTLED.value
# A literal, which a planner can match to the partial index of blocked jobs.
BLOCKED = jobs.c.status == sa.literal_column(str(Status.BLOCKED.value))
# What follows the prefix is hex. Not BETWEEN, where an early SQLAlchemy 2.0 misplaces a COLLATE.
SCHEDULE = sa.and_(jobs.c.id >= SCHEDULE_PREFIX, jobs.c.id <= f"{SCHEDULE_PREFIX}g")
ME = sa.bindparam("me", type_=sa.String)
MINE = jobs.c.owner == ME  # implies a live job: no other has an owner
HELD = sa.and_(MINE, jobs.c.attempt == sa.bindparam("token"), CAPTURED)

POSTPONED = sa.func.coalesce(jobs.c.postponed, sa.literal_column("0"))
IN_A_LINE = jobs.c.queue >= LIMITED  # no queue's own name sorts so late

LIVE_OR_BLOCKED = sa.case((jobs.c.serial, Status.BLOCKED.value), else_=Status.LIVE.value)
"""The status of a job that enters or re-enters: only settling may let a serial one through."""


def seconds(name: str) -> Expression:
    return sa.bindparam(name, type_=sa.Double)


def expired(now: Expression, expiry: Expression | float) -> Expression:
    return sa.and_(CAPTURED, jobs.c.captured_at < now - expiry)


def overdue(now: Expression, by: Expression | float) -> Expression:
    return sa.and_(WAITING, jobs.c.run_at < now - by)


def unowned(now: Expression) -> Expression:
    # The subquery reads a snapshot. A capture newer than the statement may belong to an engine
    # that the snapshot does not show yet.
    orphaned = sa.and_(jobs.c.captured_at <= now, _owner_not_in(sa.true()))
    return sa.or_(abandoned(), orphaned)


def abandoned(alive: Expression | None = None) -> Expression:
    """A waiting job whose owner, if it has one, is gone or stopping."""
    serving = ~nodes.c.stopping if alive is None else sa.and_(~nodes.c.stopping, alive)
    return sa.and_(WAITING, _owner_not_in(serving))


def in_queue(column: Expression, queue: Expression) -> Expression:
    """In the queue itself, or in the line that any limit has for it."""
    after_id = sa.func.substr(column, len(line_of(Limit(""))) + 1)
    return (column == queue) | ((column >= LIMITED) & (after_id == queue))


def _owner_not_in(condition: Expression) -> Expression:
    owners = sa.select(nodes.c.id).where(condition).correlate(None)
    return sa.or_(jobs.c.owner.is_(None), jobs.c.owner.not_in(owners))


def by_due_index(query: Query) -> Query:
    return force_index(query, jobs, "scheduled_jobs_due")


def by_queue_index(query: Query) -> Query:
    return force_index(query, jobs, QUEUE_INDEX)
