"""What the page asks for."""

from __future__ import annotations

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, get_args

from mistral_sched.inspection.inspector import Inspector
from mistral_sched.inspection.jobs import cursor, summary, to_cursor
from mistral_sched.job import State
from mistral_sched.scheduler import Scheduler
from mistral_sched.schedulers.base import BaseScheduler
from mistral_sched.stores.survey import Search
from mistral_sched.web.activity import Activity
from mistral_sched.web.guard import Refusal

Query = Mapping[str, str]

PAGE_SIZE = 20
_PATIENCE = 0.5
_MAX_TEXT = 100_000
_GONE = "There is no such job. A job that has finished is removed."


class Api:
    def __init__(self, scheduler: Scheduler, allow_actions: bool) -> None:
        assert isinstance(scheduler, BaseScheduler)
        self._scheduler = scheduler
        self._allow_actions = allow_actions
        self._inspector = Inspector(scheduler._store, scheduler._settings)
        self._clock = scheduler._store.clock
        self._activity = Activity(self._inspector, self._clock.local)
        self.routes = {
            ("GET", "activity"): self.activity,
            ("GET", "jobs"): self.jobs,
            ("GET", "job"): self.job,
            ("POST", "retry"): self.retry,
            ("POST", "cancel"): self.cancel,
        }

    def activity(self, query: Query) -> object:
        try:
            since = float(query.get("since", 0))
        except ValueError:
            raise Refusal(HTTPStatus.BAD_REQUEST, "since must be a number.") from None
        reading = self._activity.read(since)  # which may be some seconds old
        return {**reading, "now": self._clock.earliest(), "actions": self._allow_actions}

    def jobs(self, query: Query) -> object:
        state: Any = query.get("state")
        if state not in (None, *get_args(State)):
            raise Refusal(HTTPStatus.BAD_REQUEST, "state must be waiting, running or failed.")
        try:
            after = cursor(query["after"]) if "after" in query else None
        except ValueError:
            raise Refusal(HTTPStatus.BAD_REQUEST, "after must be a page's `next`.") from None
        search = Search(
            state, None, query.get("queue"), query.get("text"), after, state == "failed"
        )
        page = self._inspector.search(search, PAGE_SIZE, _PATIENCE)
        return {
            "jobs": [summary(job) for job in page.jobs],
            "next": to_cursor(page.next),
            "cut_short": page.next is not None and len(page.jobs) < PAGE_SIZE,
        }

    def job(self, query: Query) -> object:
        job = self._inspector.job(query.get("id", ""))
        if job is None:
            raise Refusal(HTTPStatus.NOT_FOUND, _GONE)
        if job["arguments"] is not None:  # as text, or the browser would round large numbers
            job["arguments"] = _shorten(json.dumps(job["arguments"], indent=2, ensure_ascii=False))
        return job

    def retry(self, query: Query) -> object:
        if not self._scheduler.retry(self._subject(query)):
            raise Refusal(HTTPStatus.CONFLICT, "Only a failed job can be retried.")
        return self._done("The job will run again.")

    def cancel(self, query: Query) -> object:
        job_id = self._subject(query)
        if self._scheduler.cancel(job_id):
            return self._done("The job is cancelled.")
        job = self._scheduler.get(job_id)
        if job is None or job.state == "failed":
            raise Refusal(HTTPStatus.CONFLICT, "The job has ended already.")
        return self._done("The job has started. It is told to stop, and will not run again.")

    def _subject(self, query: Query) -> str:
        """The id of a job that may be changed."""
        if not self._allow_actions:
            raise Refusal(HTTPStatus.FORBIDDEN, "This dashboard is read-only. See --allow-actions.")
        job = self._scheduler.get(query.get("id", ""))
        if job is None:
            raise Refusal(HTTPStatus.NOT_FOUND, _GONE)
        return job.id

    def _done(self, message: str) -> object:
        self._activity.expire()
        return {"message": message}


def _shorten(text: str) -> str:
    if len(text) <= _MAX_TEXT:
        return text
    return f"{text[:_MAX_TEXT]}\n... `mistral-sched jobs show` prints the rest."
