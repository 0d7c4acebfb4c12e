"""Shares load: an engine keeps the due jobs that it will start soon, and leaves the rest."""

from __future__ import annotations

from mistral_sched.attempts.runtime import Runtime
from mistral_sched.batches import batched
from mistral_sched.engine.dispatcher import Dispatcher
from mistral_sched.engine.membership import Membership
from mistral_sched.engine.poller import Poller
from mistral_sched.engine.timers import TimerQueue
from mistral_sched.loop import Loop
from mistral_sched.records import Timer
from mistral_sched.stores.lines import Hint

TICK = 0.2


class Balancer(Loop):
    """Gives up a backlog. Every engine, this one too, then adopts from it as it gets room."""

    def __init__(
        self,
        queue: str,
        runtime: Runtime,
        timers: TimerQueue,
        dispatcher: Dispatcher,
        poller: Poller,
        membership: Membership,
    ) -> None:
        super().__init__()
        self._store = runtime.store
        self._listeners = runtime.listeners
        self._poller = poller
        self._timers = timers
        self._dispatcher = dispatcher
        self._membership = membership
        self._batch_size = runtime.settings.batch_size
        self._queue = queue

    def run_once(self) -> float | None:
        if self._membership.alone_in(self._queue):
            return None
        late = self._store.clock.earliest() - TICK
        if self._timers.next_at <= late:
            keep = self._dispatcher.jobs_wanted()
            # Twice as many, because an engine adopts more before it has run out.
            if surplus := self._timers.pop_surplus(late, keep, tolerate=2 * keep):
                self._give_up(surplus)
        return TICK

    def _give_up(self, surplus: list[Timer]) -> None:
        given: set[str] = set()
        try:
            for batch in batched(surplus, self._batch_size):
                if self.stopping:
                    break
                ids = [timer.id for timer in batch]
                gone = self._store.give_up(self._membership.node_id, ids)
                given |= gone
                self._store.announce(Hint.JOBS)
                self._poller.note_backlog()
                self._listeners.count("given_up", len(gone))
        finally:
            self._dispatcher.arm(timer for timer in surplus if timer.id not in given)
