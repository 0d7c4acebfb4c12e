"""Schedules: when one ticks, what a tick makes, and which of its runs count as missed.

A schedule's next tick is a job with the schedule's id, which engines capture like any other.
"""

from __future__ import annotations

import contextlib
import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta, tzinfo
from typing import Any

from mistral_sched.calls.tracebacks import headline
from mistral_sched.controls import MIN_EVERY, from_json, readable, seconds, to_json
from mistral_sched.errors import InvalidJob
from mistral_sched.records import Edit, Finished, Job, Schedule, Secret, State, new_ids
from mistral_sched.recurrence import (
    FIVE_FIELDS,
    is_ambiguous,
    load_zone,
    next_match,
    respell,
    zone_name,
)
from mistral_sched.rules import expiry, states

MISSED_AFTER = 60.0
"""A tick is missed once it is this late, or once the next is due."""
_MAX_NAME = 200
_MAX_TEXT = 1000
_AFRESH: dict[str, Any] = {
    "owner": None,
    "captured_at": None,
    "attempt": 0,
    "crashes": 0,
    "tried_by": None,
    "failed_at": None,
    "error": None,
}


def check_name(name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME and name.isprintable()):
        raise InvalidJob(
            f"name must be 1 to {_MAX_NAME} printable characters, not {reprlib.repr(name)}"
        )
    return str.__str__(name)


def check_times(
    cron: str | None, every: float | timedelta | None, timezone: str | tzinfo, catch_up: bool
) -> tuple[str | None, float | None, str, bool]:
    """Return them in the form that is stored."""
    if (cron is None) == (every is None):
        raise InvalidJob("give either cron or every")
    if type(catch_up) is not bool:
        raise InvalidJob(f"catch_up must be True or False, not {reprlib.repr(catch_up)}")
    interval = None if every is None else seconds("every", every, least=MIN_EVERY)
    cron, zone = None if cron is None else respell(cron), zone_name(timezone)
    if every is not None and zone != "UTC":
        raise InvalidJob(
            "every counts elapsed time, so timezone would have no effect; drop timezone, or "
            "use cron to keep to a local hour"
        )
    if cron is not None and is_ambiguous(cron):
        raise InvalidJob(
            f"cron {reprlib.repr(cron)} is ambiguous: of six fields, some programs read the "
            "first as seconds, and others the last as seconds or as the year. "
            f"{FIVE_FIELDS}; for less than a minute, use every"
        )
    return cron, interval, zone, catch_up


def next_tick(schedule: Schedule, now: float, last: float) -> float:
    """The first tick after `now`. Intervals count from the tick at `last`, and so never drift.

    Raises:
        InvalidJob: The expression or the zone is bad, or unknown to this host.
    """
    zone = load_zone(schedule.timezone)
    if schedule.every is not None:
        return last + (max(now - last, 0) // schedule.every + 1) * schedule.every
    return next_match(schedule.cron or "", zone, max(now, last))


def first_tick(schedule: Schedule, now: float) -> Job:
    return Job(
        schedule.id,
        next_tick(schedule, now, now),
        schedule.func_name,
        queue=schedule.queue,
        priority=schedule.priority,
        tick=True,
        schedule=schedule.name,
        schedule_id=schedule.id,
    )


def redefine(job: Job, old: Schedule, new: Schedule, now: float) -> Edit:
    """The tick moves only if the times have changed, and it is not yet due.

    The new token stops an engine that has read the old schedule from making a run of it.
    """
    stays = job.run_at <= now or _same_times(old, new)
    changes = {
        "run_at": job.run_at if stays else next_tick(new, now, now),
        "func_name": new.func_name,
        "queue": new.queue,
        "priority": new.priority,
        "state": State.READY,
        "token": job.token + 1,
    }
    return Edit(job, _AFRESH | changes)


def _same_times(old: Schedule, new: Schedule) -> bool:
    if new.every is not None:  # a stored interval may have a zone, which has no effect
        return old.every == new.every
    return (old.cron, old.timezone) == (new.cron, new.timezone)


def tick(job: Job, schedule: Schedule | None, now: float) -> Edit:
    """Move a captured tick on, with no owner, and insert its run unless it is paused or missed.

    Raises:
        ValueError, TypeError, ArithmeticError: This host cannot read the schedule.
    """
    if schedule is None or schedule.id != job.id:
        return Edit(job, None)
    from_json(schedule.options)  # better one schedule that shows an error than runs that all fail
    due = job.run_at
    missed = now >= min(due + MISSED_AFTER, next_tick(schedule, due, due))
    dropped = schedule.paused or (missed and not schedule.catch_up)
    runs = [] if dropped else [run_of(schedule, due, now)]
    return Edit(job, _AFRESH | {"run_at": next_tick(schedule, now, due)}, inserts=runs)


def _latest_tick(schedule: Schedule, due: float, now: float) -> float:
    """Of those from `due` to `now`. After a long outage there are too many to step through."""
    latest, until = due, now
    while latest < until and next_tick(schedule, latest, due) <= until:
        middle = (latest + until) / 2
        if latest < (found := next_tick(schedule, middle, due)) <= now:
            latest = found
        elif latest < middle < until:
            until = middle
        else:
            break
    return latest


def run_of(schedule: Schedule, due: float, now: float, *, requested: bool = False) -> Job:
    context = None if schedule.context is None else Secret(schedule.context)
    options = schedule.options
    if requested:
        options = to_json(from_json(options)._replace(requested=True))
    run = Job(
        new_ids(1)[0],
        due,
        schedule.func_name,
        schedule.factory_name,
        schedule.arguments,
        schedule.serializers,
        context,
        schedule.key,
        options,
        schedule.queue,
        schedule.priority,
        schedule.serial,
        schedule.limit_name,
        schedule=schedule.name,
        schedule_id=schedule.id,
        scheduled_at=now,
    )
    if readable(options).expire_after is not None:  # one run stands for all the missed ticks
        run.expires_at = expiry.counted_from(run, _latest_tick(schedule, due, now))
    run.state = states.on_arrival(run)
    return run


def with_last_run(schedule: Schedule, record: Finished, failure: str | None) -> Schedule:
    if failure or len(record.result or "") > _MAX_TEXT:
        reason = failure or "its result is too long to repeat here"
        record = record._replace(result=None, error=headline(reason)[:_MAX_TEXT])
    brief = record._replace(key=None, arguments=None, errors=None)
    return schedule._replace(last_run=json.dumps(brief._asdict()))


def last_run(schedule: Schedule) -> Finished | None:
    with contextlib.suppress(ValueError, TypeError):
        return Finished(**json.loads(schedule.last_run or ""))
    return None


def missed_runs(
    unloadable: Iterable[Job], schedules: Mapping[str, tuple[Schedule, Job]], now: float
) -> Iterator[Job]:
    """A tick whose run could not be loaded is a missed tick, so a schedule keeps only the latest.

    The runs come in due order. `schedules` has each schedule and its tick, by name.
    """
    latest: dict[str, Job] = {}
    for run in unloadable:
        if run.schedule is not None and not run.attempt and not readable(run.options).requested:
            if run.schedule in latest:
                yield latest[run.schedule]
            latest[run.schedule] = run
    for name, run in latest.items():
        if name not in schedules or _is_too_late(run, *schedules[name], now):
            yield run


def _is_too_late(run: Job, schedule: Schedule, following: Job, now: float) -> bool:
    if not schedule.catch_up and now >= run.run_at + MISSED_AFTER:
        return True
    last = last_run(schedule)
    return (last is not None and last.id > run.id) or following.run_at <= now  # ids rise
