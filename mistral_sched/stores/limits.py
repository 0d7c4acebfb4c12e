"""How much of each limit is in use, and whether a job may start. It is the same on every store.

A limit's jobs wait in *lines*: queues that no engine serves. An engine adopts from a line only as
many as the limit has room for. That is a forecast. What decides is `Limits.admit`, through which
each attempt passes just before it starts, however it came to be captured.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from mistral_sched.controls import LIMITED, Quota, line_of, queue_of
from mistral_sched.records import Call, Capture, LineHead, Note, new_ids
from mistral_sched.stores.base import Store
from mistral_sched.stores.lines import Hint

T = TypeVar("T")

USAGE, WAKE_UP = "limit/", "wake/"
PROMISE_LASTS = 2.0
"""How long room is kept for a job that was adopted, and has yet to start."""
_KEPT_FOR = 60.0
_MAX_STARTS = 100
_MAX_UNCHECKED = 64
_ROUNDING = 1e-6
_MARGIN = 0.005
_LOCKS = 64
_NO_CALL = Call("", None, None, None, None)


@dataclass
class Usage:
    running: dict[str, Any] = field(default_factory=dict)
    """The token of each admitted attempt. It counts for as long as its capture is valid."""
    starts: list[Any] = field(default_factory=list)
    """Pairs, in order, of a time and how many jobs started no later than that."""
    per: float = 0
    """How far back the starts are kept."""
    promises: list[Any] = field(default_factory=list)
    """Pairs, in order, of a time and the room that is kept until then for adopted jobs."""

    def room(self, limit: Quota, now: float) -> int:
        rooms = [limit.concurrent - len(self.running)] if limit.concurrent else []
        if limit.rate:
            rooms.append(limit.rate - sum(count for _, count in self._recent(limit.per, now)))
        return max(min(rooms), 0)

    def next_expiry(self, limit: Quota, now: float) -> float:
        """When time alone next makes room."""
        recent = self._recent(limit.per, now) if limit.rate else []
        times = [recent[0][0] + limit.per] if recent else []
        return min([*times, *(until for until, _ in self.promises)], default=math.inf)

    def use_promises(self, jobs: int) -> None:
        """The newest first, so that one whose job never came is left to expire."""
        while jobs and self.promises:
            used = min(jobs, self.promises[-1][1])
            jobs -= used
            self.promises[-1][1] -= used
            if not self.promises[-1][1]:
                self.promises.pop()

    def add_start(self, limit: Quota, by: float) -> None:
        self.per = max(self.per, limit.per if limit.rate else 0)
        if len(self.starts) >= _MAX_STARTS:  # round up, so that a high rate takes little space
            grain = max(limit.per if limit.rate else self.per, _ROUNDING) / _MAX_STARTS
            by = math.ceil(by / grain) * grain
        if self.starts and self.starts[-1][0] >= by:
            self.starts[-1][1] += 1
        elif self.per:
            self.starts.append([by, 1])

    def remove_start(self, by: float) -> None:
        for start in self.starts:
            if start[0] >= by and start[1]:
                start[1] -= 1
                return

    def expire(self, now: float) -> None:
        self.starts = self._recent(self.per, now)
        self.promises = [promise for promise in self.promises if promise[0] > now]

    def _recent(self, per: float, now: float) -> list[Any]:
        return [start for start in self.starts if start[0] + per > now + _ROUNDING]


class Promise(NamedTuple):
    jobs: int
    look_again_at: float


class Limits:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._clock = store.clock
        self._locks = [threading.Lock() for _ in range(_LOCKS)]  # they only save retries
        self._write_time = 0.0

    def admit(self, capture: Capture, limit: Quota) -> bool:
        """Count the attempt as starting, if the limit has room. It must then start at once."""
        start_by = math.inf

        def start(counted_at: float | None, usage: Usage) -> bool:
            nonlocal start_by
            if counted_at is None:
                usage.use_promises(1)
            elif counted_at + limit.per > self._clock.latest():
                usage.remove_start(counted_at)
            usage.running.pop(capture.id, None)
            if not self._room(usage, limit):
                return False
            usage.running[capture.id] = [capture.owner, capture.attempt]
            # The job starts after this write. A rate counts from then, so allow for it.
            allowance = 2 * self._write_time + _MARGIN if self._write_time else 0
            start_by = self._clock.latest() + allowance
            usage.add_start(limit, start_by)
            return True

        admitted = self._change(line_of(limit), functools.partial(start, None))
        while admitted and limit.rate and self._clock.latest() > start_by:  # the write was slow
            admitted = self._change(line_of(limit), functools.partial(start, start_by))
        return admitted

    def promise(self, limit: Quota, wanted: int) -> Promise:
        """Keep room for up to so many jobs, so that no two engines adopt jobs for the same room."""

        def keep(usage: Usage) -> Promise:
            now = self._clock.earliest()
            promised = sum(count for _, count in usage.promises)
            jobs = max(min(self._room(usage, limit, promised + wanted) - promised, wanted), 0)
            if jobs:
                usage.promises.append([now + PROMISE_LASTS, jobs])
            return Promise(jobs, usage.next_expiry(limit, now))

        return self._change(line_of(limit), keep)

    def take_back(self, limit: Quota, jobs: int) -> None:
        """Free room that was promised, and found no job."""
        self._change(line_of(limit), lambda usage: usage.use_promises(jobs))

    def usage(self, limit: Quota) -> Usage:
        """As it is now. Nothing is written."""
        usage = self._read(self._store._require_admission().note(USAGE + line_of(limit)))
        self._drop_ended(usage)
        return usage

    def forget_if_idle(self, note: Note) -> None:
        """For a note of use that has fallen due."""
        usage = self._read(note)
        self._drop_ended(usage)
        idle = not (usage.running or usage.starts or usage.promises)
        self._store._require_admission().swap(note, None if idle else self._note(note.name, usage))

    def _room(self, usage: Usage, limit: Quota, wanted: int = 1) -> int:
        tight = limit.concurrent and len(usage.running) + wanted > limit.concurrent
        if tight or len(usage.running) > (limit.concurrent or _MAX_UNCHECKED):
            self._drop_ended(usage)
        return usage.room(limit, self._clock.earliest())

    def _drop_ended(self, usage: Usage) -> None:
        """Free the slots whose captures have ended. No job has to free its own, so none leaks."""
        tokens = [Capture(i, owner, n, 0, 0, _NO_CALL) for i, (owner, n) in usage.running.items()]
        held = self._store.still_held(tokens) if tokens else set()
        alive = {node.id for node in self._store.registry.nodes()} if held else set()
        usage.running = {
            c.id: usage.running[c.id] for c in tokens if c.id in held and c.owner in alive
        }

    def _change(self, prefix: str, change: Callable[[Usage], T]) -> T:
        admission, name = self._store._require_admission(), USAGE + prefix
        with self._locks[hash(name) % _LOCKS]:
            while True:
                old = admission.note(name)
                usage = self._read(old)
                before = json.dumps(vars(usage))
                result = change(usage)
                if json.dumps(vars(usage)) == before:
                    return result
                began = self._clock.local.monotonic()
                if admission.swap(old, self._note(name, usage)):
                    took = self._clock.local.monotonic() - began
                    self._write_time += (took - self._write_time) / 4
                    return result

    def _read(self, note: Note | None) -> Usage:
        usage = Usage()
        with contextlib.suppress(ValueError, TypeError):  # a corrupt note must not stop its jobs
            usage = Usage(**json.loads(note.value)) if note else usage
        usage.expire(self._clock.earliest())
        return usage

    def _note(self, name: str, usage: Usage) -> Note:
        due_at = self._clock.latest() + max(usage.per, _KEPT_FOR)
        return Note(name, new_ids(1)[0], due_at, json.dumps(vars(usage), separators=(",", ":")))


def heads(store: Store, prefix: str = LIMITED, after: str = "") -> Iterator[LineHead]:
    """The first unowned job of each line whose name begins with `prefix`."""
    admission, after = store._require_admission(), max(after, prefix)
    while head := admission.next_line(after, f"{prefix}{LIMITED}"):
        yield head
        after = head.line


def owned_lines(store: Store, queue: str) -> list[str]:
    """The queue's lines in which a job has an owner."""
    admission, lines = store._require_admission(), [LIMITED]
    while head := admission.next_line(lines[-1], 2 * LIMITED, owned=True):
        lines.append(head.line)
    return [line for line in lines[1:] if queue_of(line) == queue]


def wake_at(store: Store, line: str, moment: float) -> None:
    """Have an engine that serves the line's queue look at it, by then at the latest."""
    admission, new = store._require_admission(), Note(WAKE_UP + line, new_ids(1)[0], moment)
    while (old := admission.note(new.name)) is None or old.due_at > moment:
        if admission.swap(old, new):
            return


def wake_others(store: Store, lines: Iterable[str]) -> None:
    for line in lines:
        wake_at(store, line, 0)  # at once; a client may never have asked the store's time
    store.announce(Hint.LIMITS)
