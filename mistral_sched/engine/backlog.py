"""The due jobs that nobody owns, which every engine takes from only as it gets room."""

from __future__ import annotations

from mistral_sched.engine.dispatcher import Dispatcher
from mistral_sched.engine.timers import FIRST, TimerQueue
from mistral_sched.records import Claimant, Timer
from mistral_sched.stores.base import Store


class Backlog:
    def __init__(
        self, store: Store, timers: TimerQueue, dispatcher: Dispatcher, batch_size: int
    ) -> None:
        self.waits = False
        """Whether there may be any."""
        self._store = store
        self._timers = timers
        self._dispatcher = dispatcher
        self._batch_size = batch_size
        self._urgent_waits = False
        self._ask_again_after = FIRST

    def jobs_wanted(self) -> int:
        # Only adopted jobs count, or an engine's own new jobs would starve the older backlog.
        return self._dispatcher.jobs_wanted() if self._timers.is_past(self._ask_again_after) else 0

    def adopt(self, me: Claimant, since: float, until: float) -> tuple[list[Timer], bool]:
        """Take as many as are wanted. Return them, and whether no more is due by `until`."""
        store, batch = self._store, self._batch_size
        limit = 0 if self._urgent_waits else min(self.jobs_wanted(), batch)
        timers = store.adopt(me, since, until, limit) if limit else []
        now = store.clock.earliest()
        due = [timer for timer in timers if timer.run_at <= now]
        self.waits = len(due) == limit
        urgent = []
        if self.waits and (most := min(self._dispatcher.jobs_wanted(), batch)):
            urgent = store.adopt_urgent(me, most)
            self._urgent_waits = len(urgent) == most
        if taken := sorted(urgent or due, key=lambda timer: -timer.priority):
            self._ask_again_after = taken[(len(taken) - 1) // 2]  # ask again before running out
        return timers + urgent, len(timers) < limit
