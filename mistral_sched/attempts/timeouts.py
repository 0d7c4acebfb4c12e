"""Notices the attempts that outlast their job's `timeout`."""

from __future__ import annotations

import threading
from collections.abc import Callable

from mistral_sched.attempts.run import Run
from mistral_sched.clock import Clock
from mistral_sched.loop import Loop


class Timeouts(Loop):
    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock
        self._lock = threading.Lock()
        self._watched: dict[Run, tuple[float, Callable[[Run], None]]] = {}

    def watch(self, run: Run, seconds: float, on_expiry: Callable[[Run], None]) -> None:
        with self._lock:
            self._watched[run] = (self._clock.monotonic() + seconds, on_expiry)
        self.wake()

    def unwatch(self, run: Run) -> None:
        """On return, `on_expiry` has dealt with the run, or never will."""
        with self._lock:
            self._watched.pop(run, None)

    def run_once(self) -> float | None:
        with self._lock:
            now = self._clock.monotonic()
            for run, (deadline, on_expiry) in list(self._watched.items()):
                if deadline <= now:
                    del self._watched[run]
                    on_expiry(run)
            return min((deadline - now for deadline, _ in self._watched.values()), default=None)
