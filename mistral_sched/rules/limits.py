"""Which of a limit's held jobs may be released.

A ready job holds a slot of its limit, so `concurrent` needs no counter: the ready jobs are counted.

Any time may pass between a job's release and its function's first line. So it uses up a `rate` from
its release until `per` after its real start, which the process that starts it reports.
"""

from __future__ import annotations

import base64
import bisect
import contextlib
import functools
import hashlib
import json
import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mistral_sched.controls import Quota, readable
from mistral_sched.records import Edit, Job, LimitUsage, State

_MAX_STARTING = 200
"""Bounds a limit's row. No more are released until some have started."""
_MAX_STARTS = 100
_ROUNDING = 1e-6
_ASK_AFTER = 1.0
"""A job whose start is still unknown after so long may have ended."""
_LOOK_AGAIN = 0.05
_KEPT_FOR = 60.0


class Start(NamedTuple):
    limit_name: str
    job_id: str
    token: int
    by: float


def unused_starts(jobs: Iterable[Job]) -> list[Start]:
    """For jobs that were removed or moved as they waited. A start so long ago uses up no rate."""
    return never_started(job for job in jobs if not job.running)


def never_started(jobs: Iterable[Job]) -> list[Start]:
    """As `unused_starts`, for jobs that may have been captured."""
    return [
        Start(job.limit_name, job.id, job.token + (not job.running), 0)
        for job in jobs
        if job.limit_name and job.state is State.READY
    ]


@functools.lru_cache(1024)
def usage_id(name: str) -> str:
    return base64.b32encode(hashlib.sha256(name.encode()).digest())[:12].decode()


class Usage:
    """One limit's use at one moment, which lies between `earliest` and `latest`."""

    def __init__(self, name: str, row: LimitUsage | None, earliest: float, latest: float) -> None:
        self.slots = 0
        """How many of its jobs are ready."""
        self.per = 0.0
        self.starts: list[list[Any]] = []
        self.starting: dict[str, dict[str, Any]] = {}
        self.changed = False
        self._name, self._earliest, self._latest = name, earliest, latest
        if row:
            with contextlib.suppress(ValueError, TypeError):  # a corrupt row must not stop its jobs
                self.per, self.starts = row.per, json.loads(row.starts)
                self.starting = dict(json.loads(row.starting))
            self.starts = self._starts_within(self.per)

    def row(self) -> LimitUsage:
        starts, starting = (
            json.dumps(v, separators=(",", ":")) for v in (self.starts, self.starting)
        )
        expires_at = None if self.starting else self._latest + max(self.per, _KEPT_FOR)
        return LimitUsage(usage_id(self._name), self._name, self.per, starts, starting, expires_at)

    def started(self, per: float) -> int:
        return len(self.starting) + sum(count for _, count in self._starts_within(per))

    def room(self, quota: Quota | None) -> float:
        if quota is None:  # its options are corrupt, which its attempt will report
            return 1
        rooms = [quota.concurrent - self.slots] if quota.concurrent else []
        if quota.rate:
            rooms.append(quota.rate - self.started(quota.per))
        if quota.rate or self.per:
            rooms.append(_MAX_STARTING - len(self.starting))
        return max(min(rooms), 0)

    def more_room_at(self, quota: Quota | None) -> float:
        """When time alone may next make room."""
        if not (quota and quota.rate):
            return self._earliest + _ASK_AFTER if self.starting else math.inf
        times = [at + quota.per for at, _ in self._starts_within(quota.per)[:1]]
        if self.starting:  # another process may report a start, or never will
            oldest = min(entry["released_at"] for entry in self.starting.values())
            wait = min(quota.per, _ASK_AFTER)
            is_late = oldest + _ASK_AFTER <= self._earliest
            times.append(max(oldest + wait, self._earliest + (wait if is_late else _LOOK_AGAIN)))
        return min(times, default=math.inf)

    def note_start(self, start: Start) -> None:
        if self.starting.get(start.job_id, {}).get("token") == start.token:
            self._count_start(start.job_id, start.by)

    def unreported(self) -> list[str]:
        """The jobs whose starts should have been reported by now."""
        before = self._earliest - _ASK_AFTER
        return [i for i, entry in self.starting.items() if entry["released_at"] <= before]

    def account_for(self, job_id: str, job: Job | None, latest: float) -> None:
        """Learn from a job, or from its absence, whether it has started by `latest`."""
        if (entry := self.starting.get(job_id)) is None:
            return
        if job and job.state is State.READY and job.token + (not job.running) == entry["token"]:
            return
        if job and job.attempt == entry["attempt"]:  # it was given back unstarted
            del self.starting[job_id]
            self.changed = True
        else:
            self._count_start(job_id, latest)

    def reserve_slot(self, job: Job, quota: Quota | None) -> None:
        self.slots += 1
        self.per = max(self.per, quota.per if quota and quota.rate else 0)
        if self.per:
            entry = {"token": job.token + 1, "attempt": job.attempt, "released_at": self._earliest}
            self.starting[job.id], self.changed = entry, True

    def _count_start(self, job_id: str, by: float) -> None:
        del self.starting[job_id]
        self.changed = True
        if len(self.starts) >= _MAX_STARTS:  # round up, so that a high rate takes little space
            grain = max(self.per, _ROUNDING) / _MAX_STARTS
            by = math.ceil(by / grain) * grain
        place = bisect.bisect_left(self.starts, [by])
        if place < len(self.starts) and self.starts[place][0] == by:
            self.starts[place][1] += 1
        else:
            self.starts.insert(place, [by, 1])

    def _starts_within(self, per: float) -> list[list[Any]]:
        return self.starts[
            bisect.bisect(self.starts, [self._earliest - per + _ROUNDING, math.inf]) :
        ]


def quota_of(job: Job) -> Quota | None:
    return readable(job.options).limit


def release(
    usage: Usage, held: Iterable[Job], stalled_at: Mapping[str, float], most: int
) -> tuple[list[Job], Sequence[Job]]:
    """Give slots to the first of a limit's held jobs. Return those, and the jobs that lack room.

    Each job is held to its own numbers, and holds up those behind it in its queue. Of the queues,
    the one with the oldest job goes first, unless it has left slots unused.
    """
    queues: dict[str, deque[Job]] = {}
    for job in sorted(held, key=lambda job: (-job.priority, job.run_at, job.id)):
        queues.setdefault(job.queue, deque()).append(job)
    released: list[Job] = []
    refused: list[Job] = []
    while queues and len(released) < most:
        queue = min(queues, key=lambda name: (stalled_at.get(name, 0), queues[name][0].run_at))
        job = queues[queue].popleft()
        if has_room := usage.room(quota := quota_of(job)):
            usage.reserve_slot(job, quota)
        (released if has_room else refused).append(job)
        if not (has_room and queues[queue]):
            del queues[queue]
    return released, refused


def hold_again(job: Job) -> Edit:
    """Take back a ready job's slot. If it is captured, its engine has died."""
    held = {"state": State.HELD_LIMIT, "owner": None, "captured_at": None}
    return Edit(job, held | {"crashes": job.crashes + job.running})
