"""The in-memory queue of an engine's waiting jobs."""

from __future__ import annotations

import heapq
import itertools
import math
import threading
from collections.abc import Callable, Iterable

from mistral_sched.records import Timer

FIRST = Timer(-1e18, "")
"""Sorts before every timer. Not every database has an infinity."""
_EVERYTHING = Timer(math.inf, "")
_AFTER_ANY_ID = "\x7f"


class TimerQueue:
    """The nearest `capacity` of an engine's jobs.

    Every job up to a watermark is here. Those beyond it are only in the store, and `refill`
    reads them in as their time nears. Up to `capacity` jobs with a priority are kept even beyond
    the watermark. A timer is a hint: the store decides at the capture.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._heaps: dict[int, list[Timer]] = {}  # by priority; none is empty
        self._known: set[Timer] = set()
        self._kept: set[Timer] = set()
        self._watermark = _EVERYTHING

    def __len__(self) -> int:
        return len(self._known)

    @property
    def next_at(self) -> float:
        with self._lock:
            return self._first().run_at if self._heaps else math.inf

    def _first(self) -> Timer:
        return min([heap[0] for heap in self._heaps.values()], default=_EVERYTHING)

    def is_past(self, mark: Timer) -> bool:
        """Whether every timer of its priority up to `mark` has fired."""
        with self._lock:
            heap = self._heaps.get(mark.priority)
            return not heap or heap[0] > mark

    @property
    def refill_at(self) -> float:
        """When the first job that was left in the store is due; never while we are half full."""
        return self._watermark.run_at if self._size() <= self._capacity // 2 else math.inf

    def _size(self) -> int:
        return len(self._known) - len(self._kept)

    def add(self, timers: Iterable[Timer], *, keep: bool = False) -> bool:
        """Return whether the next timer to fire has changed, or a timer was left in the store.

        `keep` is for jobs that `refill` would not find.
        """
        with self._lock:
            first, dropped = self._first(), False
            for timer in timers:
                if keep or (timer.priority and len(self._kept) < self._capacity):
                    self._kept.add(timer)
                elif timer > self._watermark:
                    dropped = True
                    continue
                if timer not in self._known:
                    self._known.add(timer)
                    heapq.heappush(self._heaps.setdefault(timer.priority, []), timer)
                    if len(self._known) > self._capacity + len(self._kept):
                        self._shed()
            return dropped or self._first() is not first

    def pop_due(self, until: float, limit: int) -> list[Timer]:
        """The highest priority first."""
        due: list[Timer] = []
        with self._lock:
            for priority, heap in sorted(self._heaps.items(), reverse=True):
                while heap and len(due) < limit and heap[0].run_at <= until:
                    due.append(heapq.heappop(heap))
                if not heap:
                    del self._heaps[priority]
            self._known.difference_update(due)
            if self._kept:
                self._kept.difference_update(due)
        return due

    def pop_surplus(self, until: float, keep: int, tolerate: int) -> list[Timer]:
        """If more than `tolerate` are due by `until`, remove all but the `keep` that come first."""
        with self._lock:
            if len(self._known) <= tolerate:
                return []
            heaps = sorted(self._heaps.items(), reverse=True)
            due = [t for _, heap in heaps for t in sorted(t for t in heap if t.run_at <= until)]
            surplus = due[keep:] if len(due) > tolerate else []
            self._remove(surplus)
            return surplus

    def refill(self, read: Callable[[Timer, int], list[Timer]], until: float) -> None:
        """Add what `read(after, limit)` finds beyond the watermark and due by `until`."""
        with self._lock:
            after, limit = self._watermark, max(self._capacity - self._size(), 1)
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
        timers = (t for t in itertools.chain(*self._heaps.values()) if t not in self._kept)
        self._lower_watermark(sorted(timers)[max(self._capacity * 3 // 4, 1) - 1])

    def _lower_watermark(self, to: Timer) -> None:
        self._watermark = min(self._watermark, to)
        self._remove([timer for timer in self._known - self._kept if timer > self._watermark])

    def _remove(self, timers: list[Timer]) -> None:
        self._known.difference_update(timers)
        self._kept.difference_update(timers)
        for priority in {timer.priority for timer in timers}:
            if left := [timer for timer in self._heaps.pop(priority) if timer in self._known]:
                heapq.heapify(left)
                self._heaps[priority] = left
