"""Fires an engine's timers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from mistral_sched.attempts.services import AttemptServices
from mistral_sched.engine.membership import Membership
from mistral_sched.engine.timers import TimerQueue
from mistral_sched.executors.base import Executor
from mistral_sched.executors.rate import StartRate
from mistral_sched.loop import Loop
from mistral_sched.records import Timer

LEAD = 0.01
"""Jobs are captured this long before they are due, or up to twice that to share a statement.
The capture's commit then costs them no lateness; the worker waits out the rest."""
_RETRY = 0.2
_MAX_SLEEP = 1.0  # the store's clock may be stepped while we sleep
_SOON = 0.5
_CLOCK_AGE = 5.0
"""The older a reading of the store's clock is, the wider its margin, and the later jobs are."""


class Dispatcher(Loop):
    def __init__(
        self,
        queue: str,
        attempts: AttemptServices,
        executor: Executor,
        timers: TimerQueue,
        membership: Membership,
        on_fired: Callable[[], None],
    ) -> None:
        super().__init__()
        self._queue = queue
        self._on_fired = on_fired
        self._store = attempts.runtime.store
        self._captures = attempts.captures
        self.executor = executor
        self._timers = timers
        self._membership = membership
        self._missed: list[Timer] = []
        self._retry_at = 0.0
        self._clock_read_at = -math.inf
        self._rate = StartRate()
        # A job that kills its process takes its neighbours with it. Those that were in more than
        # one crash run one at a time, so that only the culprit reaches max_deliveries.
        suspect_from = attempts.runtime.settings.suspect_after_crashes
        self._suspect_from = math.inf if executor._contains_crashes else suspect_from
        self._suspects: dict[str, Timer] = {}
        self._isolated_job_id = ""

    def arm(self, timers: Iterable[Timer], *, keep: bool = False) -> None:
        if self._timers.add(timers, keep=keep):
            self.wake()

    @property
    def paused(self) -> bool:
        return self._queue in self._captures.paused

    def room(self) -> int:
        return 0 if self.paused else self.executor.room()

    def jobs_wanted(self) -> int:
        """About how many due jobs this engine would start soon."""
        pace = self._rate.at(self._store.clock.local.monotonic())
        return 0 if self.paused else self.executor.room() + int(pace * _SOON)

    def run_once(self) -> float:
        clock = self._store.clock
        if self._missed and clock.local.monotonic() >= self._retry_at:
            self._rearm_missed()
        now = clock.earliest()
        room = self.room()
        due = (
            self._timers.pop_due(now + 2 * LEAD, room) if self._timers.next_at <= now + LEAD else []
        )
        if due or (room and self._suspects):
            due = self._isolate_suspects(due)
        if due:
            self._dispatch(due)
        self._on_fired()
        if due:
            return 0
        delay = self._timers.next_at - LEAD - now if room else math.inf
        if delay <= _MAX_SLEEP and self._read_clock(_CLOCK_AGE):  # an idle engine does not pay
            return 0
        return min(delay, _RETRY if self._missed else _MAX_SLEEP)

    def _read_clock(self, max_age: float) -> bool:
        """Return whether the last reading was so old that another was taken."""
        now = self._store.clock.local.monotonic()
        if now - self._clock_read_at < max_age:
            return False
        self._clock_read_at = now
        self._store.read_clock()
        return True

    def note_recorded(self) -> None:
        """Outcomes were stored, so the next suspect may be free to start."""
        if self._suspects:
            self.wake()

    def _isolate_suspects(self, due: list[Timer]) -> list[Timer]:
        """Hold back the jobs that were in several crashes, but for one."""
        cleared = [timer for timer in due if timer.crashes < self._suspect_from]
        if len(cleared) < len(due):
            self._suspects.update({t.id: t for t in due if t.crashes >= self._suspect_from})
        if self._suspects and not self.executor.holds(self._isolated_job_id):
            self._isolated_job_id = next(iter(self._suspects))
            cleared.append(self._suspects.pop(self._isolated_job_id))
        return cleared

    def _dispatch(self, due: list[Timer]) -> None:
        try:
            missed = self.executor.dispatch(self._membership.node_id, due, 2 * LEAD)
        except Exception:
            self._timers.add(due, keep=True)
            raise
        now = self._store.clock.local.monotonic()
        self._rate.note(now, len(due) - len(missed))
        if missed and not self._missed:
            self._retry_at = now + _RETRY
        self._missed += missed

    def _rearm_missed(self) -> None:
        """Most were stolen or never committed. Those still ours were locked, or not yet due."""
        ids = [timer.id for timer in self._missed if not self.executor.holds(timer.id)]
        ours = self._store.owned(self._membership.node_id, ids) if ids else []
        if ours:
            self._read_clock(_MAX_SLEEP)
        asked = set(ids)
        self._timers.add(
            [*ours, *(timer for timer in self._missed if timer.id not in asked)], keep=True
        )
        self._missed = []
