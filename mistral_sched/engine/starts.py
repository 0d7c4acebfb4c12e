"""Tells the store when jobs with a rate really started, so that no job waits for that write."""

from __future__ import annotations

import contextlib
import math

from mistral_sched.clock import StoreClock
from mistral_sched.errors import SchedulerError
from mistral_sched.loop import Loop
from mistral_sched.stores.limits import Limits

_LINGER = 0.05
"""By then a busy limit has been written anyway, and its starts have gone along."""


class StartSaver(Loop):
    def __init__(self, limits: Limits, clock: StoreClock) -> None:
        super().__init__("starts")
        self._limits = limits
        self._clock = clock
        limits.on_start = self.wake

    def run_once(self) -> float | None:
        self._save(before=self._clock.latest() - _LINGER)
        return _LINGER if self._limits.unsaved else None

    def finish(self) -> None:
        with contextlib.suppress(SchedulerError):  # peers count them once this node has left
            self._save(before=math.inf)

    def _save(self, before: float) -> None:
        for prefix in {start.prefix for start in self._limits.unsaved.copy() if start.by <= before}:
            self._limits.save_starts(prefix)
            self.note_progress()
