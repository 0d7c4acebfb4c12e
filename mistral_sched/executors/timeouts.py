"""Notices the attempts that outlast their job's `timeout`."""

from __future__ import annotations

import threading
from collections.abc import Callable

from mistral_sched.clock import Clock
from mistral_sched.executors.run import Run
from mistral_sched.loop import Loop


class Timeouts(Loop):
    def __init__(self, clock: Clock, on_expiry: Callable[[Run], None]) -> None:
        super().__init__()
        self._clock = clock
        self._on_expiry = on_expiry
        self._lock = threading.Lock()
        self._deadlines: dict[Run, float] = {}

    def watch(self, run: Run, seconds: float) -> None:
        with self._lock:
            self._deadlines[run] = self._clock.monotonic() + seconds
        self.wake()

    def unwatch(self, run: Run) -> None:
        """On return, `on_expiry` has dealt with the run, or never will."""
        with self._lock:
            self._deadlines.pop(run, None)

    def run_once(self) -> float | None:
        with self._lock:
            now = self._clock.monotonic()
            for run in [run for run, deadline in self._deadlines.items() if deadline <= now]:
                del self._deadlines[run]
                self._on_expiry(run)
            return min(self._deadlines.values()) - now if self._deadlines else None
