"""Jobs as the command line and the dashboard show them. A context never gets this far."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from mistral_sched.calls.encoding import storable
from mistral_sched.calls.tracebacks import headline
from mistral_sched.inspection.members import label
from mistral_sched.job import FinishedJob, StoredJob
from mistral_sched.stores.survey import Position, stage_of

_HEADLINE = 300


def function(job: StoredJob) -> str:
    factory = job.target_factory_func_name
    return f"{factory}().{job.func_name}" if factory else job.func_name


def summary(job: StoredJob, now: float) -> dict[str, Any]:
    """All but the parts that may be large. Of the error, only the exception's own line."""
    return {
        "id": job.id,
        "state": job.state,
        "stage": stage_of(job, now),
        "cancelled": job.cancelled,
        "function": function(job),
        "key": job.key,
        "run_at": job.run_at,
        "queue": job.queue,
        "priority": job.priority,
        "serial": job.serial,
        "blocked": job.blocked,
        "limit": job.limit,
        "attempt": job.attempt,
        "failures": job.failures,
        "owner": job.owner,
        "captured_at": job.captured_at,
        "failed_at": job.failed_at,
        "progress": job.progress,
        "error": job.error and headline(job.error)[:_HEADLINE],
    }


def details(job: StoredJob, now: float) -> dict[str, Any]:
    """`arguments` is None if they are corrupt: the rest of such a job is still worth seeing."""
    try:
        arguments = job.func_args
    except (ValueError, TypeError, RecursionError):
        arguments = None
    return {**summary(job, now), "arguments": arguments, "error": job.error}


def finished(job: FinishedJob) -> dict[str, Any]:
    fields = {field.name: getattr(job, field.name) for field in dataclasses.fields(job)}
    return {
        "id": job.id,
        "state": fields.pop("outcome"),
        "function": fields.pop("func_name"),
        **fields,
        "node_label": label(job.node, job.node_id),
    }


def to_cursor(place: Position | None) -> str | None:
    return None if place is None else f"{place.run_at!r}_{place.id}"


def cursor(text: str) -> Position:
    """The reverse of `to_cursor`. Raises ValueError."""
    run_at, separator, job_id = text.partition("_")
    if not separator or not math.isfinite(float(run_at)):
        raise ValueError(text)
    return Position(float(run_at), storable(job_id))
