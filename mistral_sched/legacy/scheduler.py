"""The legacy scheduler: every engine polls one table, and marks what it takes as `processing`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mistral_sched.controls import Controls
from mistral_sched.errors import InvalidJob
from mistral_sched.legacy.engine import LegacyEngine
from mistral_sched.records import NewJob
from mistral_sched.scheduler import Scheduler
from mistral_sched.stores.base import Admission, Session
from mistral_sched.stores.history import Groups, History

if TYPE_CHECKING:
    import asyncio


class LegacyScheduler(Scheduler):
    def _new_engine(self, loop: asyncio.AbstractEventLoop | None = None) -> LegacyEngine:
        return LegacyEngine(self)

    def _check_controls(self, controls: Controls) -> None:
        used = "recurring jobs" if controls.recurrence else " or ".join(controls.in_use())
        raise InvalidJob(f"the legacy scheduler has no {used}; use scheduler_type = default")

    def _admission(self) -> Admission:
        raise InvalidJob("the legacy scheduler has no pauses; use scheduler_type = default")

    def _history(self, feature: str) -> History:
        return self.store.require_legacy()._require_history(feature)

    def _groups(self) -> Groups:
        raise InvalidJob(
            "the legacy scheduler has no cancel_all or retry_all; use scheduler_type = default"
        )

    def _insert(self, jobs: Sequence[NewJob]) -> dict[str, str]:
        self.store.require_legacy().insert(jobs)
        return {}

    def _insert_in(self, session: Session, jobs: Sequence[NewJob]) -> None:
        self.store.require_legacy().insert_in(session, jobs, lambda: None)
