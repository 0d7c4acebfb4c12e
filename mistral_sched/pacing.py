"""Batches a fast stream of work, without delaying a slow one."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

_FIRST_TRIAL, _LAST_TRIAL = 8, 1024


class Pacer:
    """Tells a thread when to pause and let items gather, which is cheaper than waking for each.

    A pause gathers nothing when each item waits for the one before, as in a chain of jobs. So it
    is only tried, ever more rarely, and is kept up for as long as it gathers `enough`.
    """

    def __init__(
        self, pause: float, now: Callable[[], float] = time.monotonic, enough: int = 3
    ) -> None:
        self._now = now
        self._enough = enough
        self.pause = pause
        self._asked_at = -math.inf
        self._paused = False
        self._streak = 0
        self._trial_at = _FIRST_TRIAL

    def should_pause(self, items: int) -> bool:
        """Call it after each batch, with the number of items that arrived separately."""
        now = self._now()
        quick, self._asked_at = now - self._asked_at < 2 * self.pause, now
        if self._paused and items >= self._enough:
            self._trial_at = _FIRST_TRIAL
            return True
        self._streak = self._streak + 1 if quick else 0
        self._paused = self._streak >= self._trial_at
        if self._paused:
            self._streak, self._trial_at = 0, min(2 * self._trial_at, _LAST_TRIAL)
        return self._paused
