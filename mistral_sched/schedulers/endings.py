"""Watches for the end of the jobs whose results are awaited in this process."""

from __future__ import annotations

import contextlib
import threading
import time
from concurrent.futures import Future, InvalidStateError

from mistral_sched.engine.notifications import HintReceiver
from mistral_sched.errors import SchedulerError
from mistral_sched.loop import Loop
from mistral_sched.stores.base import Store
from mistral_sched.stores.lines import Hint

_POLL = 0.5
"""For a hint that is lost, or a store with none."""
_MIN_GAP = 0.02
_LINGER = 30.0


class Endings:
    """One statement checks every awaited job. The threads stop when nobody has waited lately."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._waiters: dict[Future[None], str] = {}
        self._loops: list[Loop] = []
        self._needed_at = 0.0

    def watch(self, job_id: str) -> Future[None]:
        future: Future[None] = Future()
        with self._lock:
            self._waiters[future] = job_id
            if not self._loops:
                self._loops = [_Checker(self)]
                if self._store.hint_line:
                    self._loops.append(HintReceiver(self._store.hint_line, self._on_hint))
                for loop in self._loops:
                    loop.start()
        future.add_done_callback(self._waiters.pop)
        self._wake()
        return future

    def note_ended(self) -> None:
        self._wake()
        self._store.announce(Hint.ENDED)

    def _on_hint(self, hint: Hint) -> None:
        if hint is Hint.ENDED:
            self._wake()

    def _wake(self) -> None:
        for checker in self._loops[:1]:  # a slice, since another thread may empty the list
            checker.wake()

    def check(self) -> None:
        if not (waiters := self._waiters.copy()):
            if time.monotonic() > self._needed_at + _LINGER:
                self.stop_if_idle()
            return
        self._needed_at = time.monotonic()
        with contextlib.suppress(SchedulerError):  # a waiter outlasts an outage, to its timeout
            unended = self._store._require_history().unended(set(waiters.values()))
            for future in (future for future in waiters if waiters[future] not in unended):
                with contextlib.suppress(InvalidStateError):  # it has just been cancelled
                    future.set_result(None)

    def stop_if_idle(self) -> None:
        with self._lock:
            while self._loops and not self._waiters:
                self._loops.pop().stop()


class _Checker(Loop):
    def __init__(self, endings: Endings) -> None:
        super().__init__("results")
        self._endings = endings

    def run_once(self) -> float:
        self._endings.check()
        time.sleep(_MIN_GAP)
        return _POLL
