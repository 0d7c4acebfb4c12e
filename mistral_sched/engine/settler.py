"""Settles a key when its serial job ends, and the keys that a crash has left unsettled."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence

from mistral_sched.attempts.run import Run
from mistral_sched.errors import SchedulerError
from mistral_sched.loop import Loop
from mistral_sched.records import Roster
from mistral_sched.stores.base import Keys

_BATCH = 50  # each key costs a few statements, and all stay locked until the last


class Settler(Loop):
    def __init__(self, keys: Keys, left_unowned: Callable[[Collection[str]], None]) -> None:
        super().__init__()
        self._keys = keys
        self._left_unowned = left_unowned
        self._wanted: set[str] = set()
        self._sweep = False

    def note(self, runs: Sequence[Run]) -> None:
        if keys := {run.controls.key for run in runs if run.controls.serial and run.controls.key}:
            self._wanted |= keys
            self.wake()

    def see(self, roster: Roster) -> None:
        if roster.parked_jobs:
            self._sweep = True
            self.wake()

    def run_once(self) -> float | None:
        if self._sweep:
            self._sweep = False
            self._wanted.update(self._keys.neglected(100 * _BATCH))
        keys = [self._wanted.pop() for _ in range(min(len(self._wanted), _BATCH))]
        if not keys:
            return None
        try:
            self._left_unowned(self._keys.settle(keys).queues)
        except SchedulerError:
            self._wanted.update(keys)
            raise
        return 0

    def finish(self) -> None:
        with contextlib.suppress(SchedulerError):  # a peer's next heartbeat will find the keys
            while self._wanted:
                self.run_once()
