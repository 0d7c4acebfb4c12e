"""What the page asks for."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from mistral_sched.inspection.display import counted, cursor, to_cursor
from mistral_sched.inspection.inspector import Inspector, selecting
from mistral_sched.inspection.overview import STAGES
from mistral_sched.scheduler import Scheduler
from mistral_sched.stores.queries import Position
from mistral_sched.web.activity import Activity
from mistral_sched.web.guard import Refusal

Query = Mapping[str, str]

NO_SUCH_JOB = "There is no such job. A job that has finished is removed, unless it has `keep`."
PAGE_SIZE = 20
_PATIENCE = 0.5
_MAX_TEXT, _MAX_LINE = 100_000, 200
_STATES = ("waiting", *STAGES, "finished")


class Api:
    def __init__(self, scheduler: Scheduler, allow_actions: bool) -> None:
        self._scheduler = scheduler
        self._allow_actions = allow_actions
        self._inspector = Inspector(scheduler.store, scheduler.settings)
        self._clock = scheduler.store.clock
        self._activity = Activity(self._inspector, self._clock.local)
        self.routes: dict[tuple[str, str], Callable[[Query], object]] = {
            ("GET", "activity"): self.activity,
            ("GET", "jobs"): self.jobs,
            ("GET", "job"): self.job,
            ("GET", "count"): self.count,
        }
        for name in ("retry", "cancel", "retry-all", "cancel-all", "pause", "resume", "run"):
            action = getattr(self, name.replace("-", "_"))
            self.routes["POST", name] = functools.partial(self._act, action)

    def activity(self, query: Query) -> object:
        try:
            since = float(query.get("since", 0))
        except ValueError:
            raise Refusal(HTTPStatus.BAD_REQUEST, "since must be a number.") from None
        reading = self._activity.read(since)  # which may be some seconds old
        return {**reading, "now": self._clock.earliest(), "actions": self._allow_actions}

    def jobs(self, query: Query) -> object:
        where = selecting(**_filters(query), text=query.get("text"))
        state: Any = query.get("state")
        after = _after(query)
        if state not in (None, *_STATES):
            raise Refusal(HTTPStatus.BAD_REQUEST, f"state must be one of {', '.join(_STATES)}.")
        if state == "finished":
            jobs, after = self._inspector.search_finished(
                where, PAGE_SIZE, after=after, patience=_PATIENCE
            )
        else:
            order: Any = {"order": "failed_at", "reverse": True} if state == "failed" else {}
            jobs, after = self._inspector.search(
                where, state, PAGE_SIZE, after=after, patience=_PATIENCE, **order
            )
        for job in jobs:
            value = job.pop("result", job.get("progress"))
            job["preview"] = None if value is None else _to_text(value)[:_MAX_LINE]
        return {
            "jobs": jobs,
            "next": to_cursor(after),
            "cut_short": after is not None and len(jobs) < PAGE_SIZE,
        }

    def job(self, query: Query) -> object:
        job = self._inspector.job(query.get("id", ""))
        if job is None:
            raise Refusal(HTTPStatus.NOT_FOUND, NO_SUCH_JOB)
        for name in ("arguments", "progress", "result"):
            if job.get(name) is not None:
                job[name] = _shorten(_to_text(job[name], indent=2))
        return job

    def count(self, query: Query) -> object:
        """How many jobs retry-all would change, with state=failed, or else cancel-all."""
        failed = query.get("state") == "failed"
        return {"count": self._inspector.count(selecting(**_filters(query)), failed=failed)}

    def _act(self, action: Callable[[Query], str], query: Query) -> object:
        if not self._allow_actions:
            raise Refusal(HTTPStatus.FORBIDDEN, "This dashboard is read-only. See --allow-actions.")
        message = action(query)
        self._activity.expire()
        return {"message": message}

    # Each action returns a sentence that says what came of it.

    def retry(self, query: Query) -> str:
        if not self._scheduler.retry(self._job_id(query)):
            raise Refusal(HTTPStatus.CONFLICT, "Only a failed job can be retried.")
        return "The job will run again."

    def cancel(self, query: Query) -> str:
        job_id = self._job_id(query)
        if self._scheduler.cancel(job_id):
            return "The job is cancelled."
        job = self._scheduler.get(job_id)
        if job is None or job.state == "failed":
            raise Refusal(HTTPStatus.CONFLICT, "The job has ended already.")
        if job.owner is None:
            raise Refusal(HTTPStatus.CONFLICT, "The legacy scheduler cannot stop a running job.")
        return "The job has started. It is told to stop, and will not run again."

    def retry_all(self, query: Query) -> str:
        count = self._scheduler.retry_all(**_filters(query))
        return f"Retried {counted(count, 'job')}."

    def cancel_all(self, query: Query) -> str:
        count = self._scheduler.cancel_all(**_filters(query))
        return f"Cancelled {counted(count, 'job')}. Any that were running are told to stop."

    def pause(self, query: Query) -> str:
        if "queue" in query:
            self._scheduler.pause_queue(query["queue"])
            return "The queue is paused. Jobs that are running will finish."
        _require_schedule(self._scheduler.pause_recurring(query.get("schedule", "")))
        return "The schedule is paused."

    def resume(self, query: Query) -> str:
        if "queue" in query:
            self._scheduler.resume_queue(query["queue"])
            return "The queue is resumed."
        _require_schedule(self._scheduler.resume_recurring(query.get("schedule", "")))
        return "The schedule is resumed."

    def run(self, query: Query) -> str:
        _require_schedule(self._scheduler.run_recurring(query.get("schedule", "")) is not None)
        return "A run of the schedule is due now."

    def _job_id(self, query: Query) -> str:
        if (job := self._scheduler.get(query.get("id", ""))) is None:
            raise Refusal(HTTPStatus.NOT_FOUND, NO_SUCH_JOB)
        return job.id


def _filters(query: Query) -> dict[str, Any]:
    get = query.get
    return {"key": get("key"), "queue": get("queue"), "func_name": get("function")}


def _require_schedule(exists: bool) -> None:
    if not exists:
        raise Refusal(HTTPStatus.NOT_FOUND, "There is no such schedule.")


def _after(query: Query) -> Position | None:
    try:
        return cursor(query["after"]) if "after" in query else None
    except ValueError:
        raise Refusal(HTTPStatus.BAD_REQUEST, "after must be a page's `next`.") from None


def _to_text(value: Any, indent: int | None = None) -> str:
    """Users' values are sent as text, or the browser would round large numbers."""
    return json.dumps(value, indent=indent, ensure_ascii=False)


def _shorten(text: str) -> str:
    if len(text) <= _MAX_TEXT:
        return text
    return f"{text[:_MAX_TEXT]}\n... `mistral-sched jobs show` prints the rest."
