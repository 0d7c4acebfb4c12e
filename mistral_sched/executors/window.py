"""An engine's jobs on their way to a worker, and how it tells a lost message from a backlog."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mistral_sched.records import Timer

_MAX_DOUBLINGS = 10
_ROUNDING = 1e-5


@dataclass(slots=True, eq=False)
class Parcel:
    """One job. Its places are those of its first and last message in the order of sending."""

    timer: Timer
    sends: int = 0
    first_place: int = 0
    last_place: int = 0
    to_send: bool = True
    missed_at: float = math.inf
    """Since when its message has seemed to be out of the queue."""

    def is_for(self, timer: Timer | None) -> bool:
        """False for a job that has been away and come back. A store may round its times."""
        if timer is None or timer.crashes != self.timer.crashes:
            return False
        return abs(timer.run_at - self.timer.run_at) < _ROUNDING

    def patience(self, seconds: float) -> float:
        """Doubles with each message, so that a wrong verdict costs few of them."""
        return seconds * (1 << min(self.sends - 1, _MAX_DOUBLINGS))


class Window:
    """Age never makes a message lost. Evidence does, and it relies on a queue keeping its order."""

    def __init__(self, resend_after: float, probe_after: float) -> None:
        self._resend_after = resend_after
        self._probe_after = max(probe_after, resend_after)
        self._lock = threading.Lock()
        self._parcels: dict[str, Parcel] = {}
        self._places = itertools.count(1)
        self._passed = 0  # workers have come this far
        self._moved_at = 0.0

    def __len__(self) -> int:
        return len(self._parcels)

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._parcels

    def parcels(self) -> list[Parcel]:
        with self._lock:
            return list(self._parcels.values())

    def add(self, timers: Sequence[Timer]) -> list[Timer]:
        """Return those that are here already. A job that is back with a new timer starts over."""
        known = []
        with self._lock:
            for timer in timers:
                if (parcel := self._parcels.get(timer.id)) and parcel.is_for(timer):
                    known.append(timer)
                else:
                    self._parcels[timer.id] = Parcel(timer)
        return known

    def note_sent(self, parcels: Sequence[Parcel], now: float) -> None:
        for parcel in parcels:
            parcel.last_place = next(self._places)
            parcel.first_place = parcel.first_place or parcel.last_place
            parcel.sends += 1
            parcel.to_send, parcel.missed_at = False, math.inf
        self._moved_at = now

    def remove(self, parcels: Collection[Parcel], now: float) -> None:
        with self._lock:
            for parcel in parcels:
                if self._parcels.get(parcel.timer.id) is parcel:
                    del self._parcels[parcel.timer.id]
                # Any of its messages may have been the one, so only the first proves anything.
                self._passed = max(self._passed, parcel.first_place)
                self._moved_at = now

    def judge(self, depth: int, now: float) -> int:
        """Mark for sending the jobs that seem lost, given the queue's length. Return how many."""
        sent = sorted((p for p in self.parcels() if not p.to_send), key=lambda p: p.last_place)
        for index, parcel in enumerate(sent):
            no_room_for_it = len(sent) - index > depth
            overtaken = parcel.last_place < self._passed
            missing = no_room_for_it or overtaken
            parcel.missed_at = min(parcel.missed_at, now) if missing else math.inf
        lost = [p for p in sent if now - p.missed_at >= p.patience(self._resend_after)]
        for parcel in lost:
            parcel.to_send = True
        if depth > len(sent) > 0:
            # Others' messages hide ours. If a second one for the newest job arrives, it will
            # have overtaken the rest.
            newest = max(sent, key=lambda p: p.first_place)
            newest.to_send |= now - self._moved_at >= newest.patience(self._probe_after)
        return len(lost)
