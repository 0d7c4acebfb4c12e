"""The legacy scheduler: every engine polls one table, and marks what it takes as `processing`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from mistral_sched.controls import PLAIN, PLAIN_COLUMNS, from_json
from mistral_sched.errors import InvalidJob
from mistral_sched.job import SchedulerJob
from mistral_sched.legacy.engine import LegacyEngine
from mistral_sched.records import Job
from mistral_sched.scheduler import Scheduler
from mistral_sched.stores.base import Store

if TYPE_CHECKING:
    import asyncio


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
    signal = _refusing("signal")
    result = _refusing("result")
    history = _refusing("history")

    def __init__(self, store: Store, *args: Any, **kwargs: Any) -> None:
        from mistral_sched.legacy.store import with_legacy_table  # SQLAlchemy is slow to import

        super().__init__(with_legacy_table(store), *args, **kwargs)

    def _new_engine(self, loop: asyncio.AbstractEventLoop | None = None) -> LegacyEngine:
        return LegacyEngine(self)

    def _insert(self, jobs: Sequence[Job]) -> dict[str, str]:
        self.store.insert(jobs)
        return {}

    def _notify_stored(self, jobs: Sequence[Job]) -> None:
        """Nobody is told of a new job. The next poll finds it."""

    def _encode(self, jobs: list[SchedulerJob]) -> list[Job]:
        new = super()._encode(jobs)
        for index, job in enumerate(new):
            if used := _options_of(job.options, job.queue, job.priority, job.serial):
                error = _lacking(" or ".join(used))
                error.index = index
                raise error
        return new


@functools.lru_cache(16)
def _options_of(options: str | None, queue: str, priority: int, serial: bool) -> list[str]:
    """The names of those that are set."""
    given = from_json(options)._asdict() | {"serial": serial, "priority": priority, "queue": queue}
    plain = PLAIN._asdict() | PLAIN_COLUMNS._asdict()
    return [name for name, value in given.items() if value != plain[name]]
