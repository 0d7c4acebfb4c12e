"""The due jobs of a queue that have no live owner, such as those that a client has stored."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mistral_sched.engine.timers import FIRST
from mistral_sched.records import Job, Timer
from mistral_sched.stores.base import Low, Unowned, Urgent
from mistral_sched.stores.sessions import NEW_FOR, Hint

if TYPE_CHECKING:
    from mistral_sched.engine.queue import Queue

_URGENT_EVERY = 0.1
"""For jobs with a priority that fall due, with no hint, while a long backlog drains."""


class Backlog:
    """Each engine takes them only as it gets room, so the rest stay free for its peers.

    A search goes on from where the last one ended. On PostgreSQL, one from the beginning may pass
    over many finished jobs.

    Jobs are found in due order. Once a long backlog shows a priority below 0, searches pass over
    such jobs, and those are taken only when no other is left.
    """

    def __init__(self, queue: Queue) -> None:
        self.is_long = False
        """The last search left jobs behind."""
        self._queue = queue
        self._engine = queue.engine
        self._store = queue.engine.store
        self._lock = threading.Lock()
        self._since = math.inf
        self._empty_at = FIRST.run_at
        self._has_low = False
        self._has_urgent = False
        self._urgent_at = -math.inf

    @property
    def waits(self) -> bool:
        """Whether there may be such jobs."""
        return self._since < math.inf or self.is_long or self._has_low

    def look(self, since: float = FIRST.run_at) -> None:
        """There may be jobs that fell due at that time, or later."""
        self._urgent_at = -math.inf
        self._go_on_from(since)

    def _go_on_from(self, since: float) -> None:
        with self._lock:
            self._since = min(self._since, since)
        self._queue.wake()

    def look_for_new(self) -> None:
        self.look(self._empty_at - 2 * NEW_FOR)

    def note_empty(self, at: float) -> None:
        self._empty_at = max(self._empty_at, at)

    def pull(self, room: int) -> None:
        """Start the first jobs or, if others may have to go before them, give them timers.

        Only the queue's own thread may call this. Another could capture the same job meanwhile.
        """
        with self._lock:
            since, self._since = self._since, math.inf
        had_low = self._has_low
        try:
            if since < math.inf:
                self._search(Unowned(since, self._store.clock.latest(), had_low), room)
            if had_low and self._since == math.inf:
                self._has_low = len(self._take_first(Low(), room)) == room
        except BaseException:
            self.look(since)
            self._queue.poller.want_reread()  # the store may have given us jobs all the same
            raise
        if self._has_low and not had_low:  # before any of those that were found can start
            self.pull(room)

    def _search(self, span: Unowned, room: int) -> None:
        timers = self._queue.timers
        older = min(span.since, self._store.clock.earliest())
        if timers.next_at <= older and timers.next_unless_low() <= older:  # those go first
            self._go_on_from(span.since)
            self._take_urgent(room)
        elif self._queue.executor or self._has_urgent or timers.next_at <= span.until:
            self._take(span, room)
        else:
            self._claim(span, room)

    def _take(self, span: Unowned, room: int) -> None:
        limit = min(max(self._queue.jobs_wanted(), room), self._engine.settings.batch_size)
        taken = self._store.take(self._engine.node_id, self._queue.name, span, limit)
        self._queue.arm(taken)
        self._note_found(taken, span, limit)

    def _claim(self, span: Unowned, room: int) -> None:
        queue, engine = self._queue, self._engine
        asked_at = self._store.clock.local.monotonic()
        jobs = self._store.claim(engine.node_id, queue.name, span, room)
        self._note_found(jobs, span, room)
        free = set(engine.captures.not_held([job.id for job in jobs]))
        least = engine.settings.suspect_after_crashes
        is_passed = self._has_urgent or self._has_low != span.skip_low
        if is_passed or len(free) < len(jobs) or any(job.crashes >= least for job in jobs):
            queue.give_back(jobs)  # the timers know which may start, and in what order
            queue.arm([job.timer for job in jobs])
        elif jobs:
            queue.start_claimed(jobs, asked_at)

    def _note_found(self, found: Sequence[Job | Timer], span: Unowned, limit: int) -> None:
        was_long, self.is_long, self._has_urgent = self.is_long, len(found) == limit, False
        self._engine.listeners.count("adopted", len(found))
        if self.is_long:
            self._go_on_from(max([job.run_at for job in found]))
            self._has_low |= min([job.priority for job in found]) < 0
            self._take_urgent(limit)
            if not was_long and not self._engine.membership.alone_in(self._queue.name):
                self._store.notifier.send(Hint.NEW_JOBS)
        else:
            self.note_empty(span.until)

    def _take_urgent(self, limit: int) -> None:
        """A job with a priority must not wait for those that fell due before it."""
        now = self._store.clock.local.monotonic()
        if now < self._urgent_at:
            return
        self._urgent_at = now + _URGENT_EVERY
        self._has_urgent = bool(self._take_first(Urgent(), limit))
        if self._has_urgent:
            self._urgent_at = -math.inf

    def _take_first(self, which: Urgent | Low, limit: int) -> list[Timer]:
        taken = self._store.take(self._engine.node_id, self._queue.name, which, limit)
        self._queue.arm(taken)
        self._engine.listeners.count("adopted", len(taken))
        return taken
