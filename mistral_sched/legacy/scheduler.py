"""The legacy scheduler: every engine polls one table, and marks what it takes as `processing`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from mistral_sched.controls import PLAIN, PLAIN_COLUMNS, from_json
from mistral_sched.errors import InvalidJob
from mistral_sched.legacy.engine import LegacyEngine
from mistral_sched.records import Job
from mistral_sched.scheduler import Scheduler


def _lacking(feature: str) -> InvalidJob:
    return InvalidJob(f"the legacy scheduler has no {feature}; use scheduler_type = default")


def _refusing(feature: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise _lacking(feature)

    return refuse


class LegacyScheduler(Scheduler):
    add_recurring = run_recurring = _refusing("recurring jobs")
    pause_queue = resume_queue = pause_recurring = resume_recurring = _refusing("pauses")
    cancel_all = retry_all = _refusing("cancel_all or retry_all")
    result = _refusing("result")
    history = _refusing("history")

    def new_engine(self, **overrides: Any) -> LegacyEngine:
        return LegacyEngine(self, **overrides)

    def _accept(self, job: Job) -> None:
        options = from_json(job.options)
        used = [name for name in PLAIN._fields if getattr(options, name) != getattr(PLAIN, name)]
        used += [
            name
            for name in ("serial", "priority", "queue")
            if getattr(job, name) != getattr(PLAIN_COLUMNS, name)
        ]
        if used:
            raise _lacking(" or ".join(used))
