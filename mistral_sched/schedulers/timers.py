"""The in-memory queue of an engine's waiting jobs."""

from __future__ import annotations

import bisect
import heapq
import math
import threading
from collections.abc import Callable, Iterable

from mistral_sched.records import Timer

_EVERYTHING = Timer(math.inf, "")
_AFTER_ANY_ID = "\x7f"


class TimerQueue:
    """The nearest `capacity` of an engine's jobs.

    Every job up to a watermark is here. Those beyond it are only in the store, and `refill`
    reads them in as their time nears. A timer is a hint: the store decides at the capture.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._heap: list[Timer] = []
        self._known: set[Timer] = set()
        self._watermark = _EVERYTHING

    def __len__(self) -> int:
        return len(self._heap)

    @property
    def next_at(self) -> float:
        with self._lock:
            return self._heap[0].run_at if self._heap else math.inf

    def is_past(self, mark: Timer) -> bool:
        """Whether every timer up to `mark` has fired."""
        with self._lock:
            return not self._heap or self._heap[0] > mark

    @property
    def refill_at(self) -> float:
        """When the first job that was left in the store is due; never while we are half full."""
        return self._watermark.run_at if len(self) <= self._capacity // 2 else math.inf

    def add(self, timers: Iterable[Timer]) -> bool:
        """Return whether the next timer to fire has changed, or a timer was left in the store."""
        with self._lock:
            first = self._heap[0] if self._heap else None
            dropped = False
            for timer in timers:
                if timer > self._watermark:
                    dropped = True
                elif timer not in self._known:
                    self._known.add(timer)
                    heapq.heappush(self._heap, timer)
                    if len(self._heap) > self._capacity:
                        self._shed()
            return dropped or (bool(self._heap) and self._heap[0] is not first)

    def pop_due(self, until: float, limit: int) -> list[Timer]:
        due: list[Timer] = []
        with self._lock:
            heap = self._heap
            while heap and len(due) < limit and heap[0].run_at <= until:
                due.append(heapq.heappop(heap))
            self._known.difference_update(due)
        return due

    def pop_surplus(self, until: float, keep: int, tolerate: int) -> list[Timer]:
        """If more than `tolerate` are due by `until`, remove all of them but the first `keep`."""
        with self._lock:
            heap = self._heap
            if len(heap) <= tolerate:
                return []
            heap.sort()
            due = bisect.bisect_right(heap, Timer(until, _AFTER_ANY_ID))
            if due <= tolerate:
                return []
            surplus = heap[keep:due]
            del heap[keep:due]
            self._known.difference_update(surplus)
            return surplus

    def refill(self, read: Callable[[Timer, int], list[Timer]], until: float) -> None:
        """Add what `read(after, limit)` finds beyond the watermark and due by `until`."""
        with self._lock:
            after, limit = self._watermark, max(self._capacity - len(self._heap), 1)
            # Accept every timer for now: the read may not see a job that commits meanwhile.
            self._watermark = _EVERYTHING
        reached = after
        try:
            timers = read(after, limit)
            self.add(timers)
            reached = timers[-1] if len(timers) == limit else Timer(until, _AFTER_ANY_ID)
        finally:
            with self._lock:
                self._lower_watermark(reached)

    def _shed(self) -> None:
        """Drop the farthest quarter, so that sorting is rare."""
        self._heap.sort()
        self._lower_watermark(self._heap[max(self._capacity * 3 // 4, 1) - 1])

    def _lower_watermark(self, to: Timer) -> None:
        self._watermark = min(self._watermark, to)
        self._heap.sort()  # a sorted list is a heap
        keep = bisect.bisect_right(self._heap, self._watermark)
        self._known.difference_update(self._heap[keep:])
        del self._heap[keep:]
