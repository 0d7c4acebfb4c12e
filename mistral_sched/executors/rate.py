"""Measures a rate."""

from __future__ import annotations

import threading
from collections import deque

_MIN_SPAN, _MAX_SPAN = 0.5, 1.0


class StartRate:
    """How many jobs a second have been starting."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._starts: deque[tuple[float, int]] = deque()
        self._total = 0

    def note(self, now: float, count: int) -> None:
        with self._lock:
            self._forget(now)
            self._starts.append((now, count))
            self._total += count

    def at(self, now: float) -> float:
        with self._lock:
            self._forget(now)
            return self._total / max(now - self._starts[0][0], _MIN_SPAN) if self._starts else 0

    def _forget(self, now: float) -> None:
        while self._starts and now - self._starts[0][0] > _MAX_SPAN:
            self._total -= self._starts.popleft()[1]
