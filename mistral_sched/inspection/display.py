"""Values and jobs as the command and the dashboard show them. A context never gets this far."""

from __future__ import annotations

import dataclasses
import json
import math
from datetime import datetime
from typing import Any

from mistral_sched.calls.encoding import storable
from mistral_sched.calls.tracebacks import headline
from mistral_sched.records import Finished, Job
from mistral_sched.stores.queries import Position, Stage, stage_of
from mistral_sched.views import finished_job, readable_arguments, stored_job

_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))
_ID_DIGITS = 6
_HEADLINE = 300
_DETAILS = (
    "retry",
    "if_waiting",
    "timeout",
    "keep",
    "expire_after",
    "expires_at",
    "error",
    "errors",
)


def duration(seconds: float) -> str:
    for size, unit in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    value, unit = (seconds, "s") if seconds >= 1 else (seconds * 1000, "ms")
    return f"{value:.{int(value < 10)}f} {unit}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def label(name: str, node_id: str | None) -> str:
    """A name that no other node has."""
    return f"{name}#{node_id[-_ID_DIGITS:]}" if node_id else name


def to_json(value: object, indent: int | None = None) -> str:
    """All ASCII, so that no job's text can drive a terminal."""
    return json.dumps(value, default=_plain, indent=indent)


def _plain(value: Any) -> object:
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds")
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def stage(job: Job, now: float) -> Stage:
    return stage_of(job.state, running=job.running, due=job.run_at <= now)


def summary(job: Job, now: float) -> dict[str, Any]:
    """All but the parts that may be large. Of the error, only the exception's own line."""
    shown = stored_job(job)
    return {
        "id": job.id,
        "state": shown.state,
        "stage": stage(job, now),
        "cancelled": job.cancelled,
        "function": job.function,
        "key": job.key,
        "run_at": shown.run_at,
        "queue": job.queue,
        "priority": job.priority,
        "serial": job.serial,
        "blocked": shown.blocked,
        "limit": shown.limit,
        "attempt": job.attempt,
        "failures": job.failures,
        "owner": shown.owner,
        "captured_at": shown.captured_at,
        "failed_at": shown.failed_at,
        "progress": shown.progress,
        "parent": job.parent,
        "waits_for": shown.waits_for,
        "error": shown.error and headline(shown.error)[:_HEADLINE],
    }


def details(job: Job, now: float) -> dict[str, Any]:
    """`arguments` is None if they are corrupt: the rest of such a job is still worth seeing."""
    shown = stored_job(job)
    return {
        **summary(job, now),
        **{name: getattr(shown, name) for name in _DETAILS},
        "arguments": readable_arguments(job.arguments),
    }


def finished(record: Finished, *, whole: bool = False) -> dict[str, Any]:
    job = finished_job(record if whole else record._replace(arguments=None, errors=None))
    fields = {field.name: getattr(job, field.name) for field in dataclasses.fields(job)}
    large = {"arguments": fields.pop("func_args"), "errors": fields.pop("errors")}
    return {
        "id": job.id,
        "state": fields.pop("outcome"),
        "function": fields.pop("func_name"),
        **fields,
        **(large if whole else {}),
        "node_label": label(job.node, job.node_id),
    }


def to_cursor(place: Position | None) -> str | None:
    return None if place is None else f"{place.value!r}_{place.id}"


def cursor(text: str) -> Position:
    """The reverse of `to_cursor`. Raises ValueError."""
    run_at, separator, job_id = text.partition("_")
    if not separator or not math.isfinite(float(run_at)):
        raise ValueError(text)
    return Position(float(run_at), storable(job_id))
