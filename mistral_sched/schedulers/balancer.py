"""Shares load: an engine keeps the due jobs that it will start soon, and leaves the rest."""

from __future__ import annotations

from collections.abc import Callable

from mistral_sched.loop import Loop
from mistral_sched.records import Timer
from mistral_sched.schedulers.dispatcher import Dispatcher
from mistral_sched.schedulers.membership import Membership
from mistral_sched.schedulers.timers import TimerQueue
from mistral_sched.settings import Settings
from mistral_sched.stores.base import Store
from mistral_sched.stores.lines import Hint

TICK = 0.2


class Balancer(Loop):
    """Gives up a backlog. Every engine, this one too, then adopts from it as it gets room."""

    def __init__(
        self,
        store: Store,
        timers: TimerQueue,
        dispatcher: Dispatcher,
        membership: Membership,
        settings: Settings,
        queue: str,
    ) -> None:
        super().__init__()
        self.on_given_up: Callable[[int], None] = lambda _: None
        self._store = store
        self._timers = timers
        self._dispatcher = dispatcher
        self._membership = membership
        self._batch_size = settings.batch_size
        self._queue = queue

    def run_once(self) -> float | None:
        if self._membership.alone_in(self._queue):
            return None
        late = self._store.clock.earliest() - TICK
        if self._timers.next_at <= late:
            keep = self._dispatcher.appetite()
            # Twice as many, because an engine adopts more before it has run out.
            if surplus := self._timers.pop_surplus(late, keep, tolerate=2 * keep):
                self._give_up(surplus)
        return TICK

    def _give_up(self, surplus: list[Timer]) -> None:
        given: set[str] = set()
        try:
            for start in range(0, len(surplus), self._batch_size):
                if self.stopping:
                    break
                ids = [timer.id for timer in surplus[start : start + self._batch_size]]
                gone = self._store.give_up(self._membership.node_id, ids)
                given |= gone
                self._store.announce(Hint.JOBS)
                self.on_given_up(len(gone))
        finally:
            self._dispatcher.arm(timer for timer in surplus if timer.id not in given)
