"""What the page may change."""

from __future__ import annotations

from collections.abc import Mapping
from http import HTTPStatus

from mistral_sched.inspection.words import counted
from mistral_sched.scheduler import Scheduler
from mistral_sched.stores.history import Selection
from mistral_sched.web.guard import Refusal

Query = Mapping[str, str]

NO_SUCH_JOB = "There is no such job. A job that has finished is removed, unless it has `keep`."


class Actions:
    """Each returns a sentence that says what came of it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.by_name = {
            "retry": self.retry,
            "cancel": self.cancel,
            "retry-all": self.retry_all,
            "cancel-all": self.cancel_all,
            "pause": self.pause,
            "resume": self.resume,
            "run": self.run,
        }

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
        count = self._scheduler.retry_all(**selection_in(query)._asdict())
        return f"Retried {counted(count, 'job')}."

    def cancel_all(self, query: Query) -> str:
        count = self._scheduler.cancel_all(**selection_in(query)._asdict())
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


def selection_in(query: Query) -> Selection:
    return Selection(query.get("key"), query.get("queue"), query.get("function"))


def _require_schedule(exists: bool) -> None:
    if not exists:
        raise Refusal(HTTPStatus.NOT_FOUND, "There is no such schedule.")
