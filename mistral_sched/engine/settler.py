"""Settles a key when its serial job ends, and the keys that a crash has left unsettled."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from mistral_sched.errors import SchedulerError, StoreUnavailable
from mistral_sched.loop import Loop
from mistral_sched.records import Roster
from mistral_sched.stores.base import Keys

LOG = logging.getLogger(__name__)

_BATCH = 200  # all stay locked until the last is settled
_SWEEP_EFFORT = 500

if TYPE_CHECKING:
    from mistral_sched.engine.attempt import Attempt


class Settler(Loop):
    """A heartbeat sweeps a few keys. When an engine has come or gone, all are swept."""

    def __init__(self, keys: Keys, left_unowned: Callable[[Collection[str]], None]) -> None:
        super().__init__()
        self._keys = keys
        self._left_unowned = left_unowned
        self._wanted: set[str] = set()
        self._nodes: set[str] = set()
        self._sweep_some = self._sweep_all = self._sweeping_all = False
        self._swept_to: str | None = None

    def note(self, runs: Sequence[Attempt]) -> None:
        if keys := {run.controls.key for run in runs if run.controls.serial and run.controls.key}:
            self._wanted |= keys
            self.wake()

    def want_sweep(self) -> None:
        self._sweep_all = True
        self.wake()

    def see(self, roster: Roster) -> None:
        before, self._nodes = self._nodes, {node.id for node in roster.nodes}
        if roster.parked_jobs:
            self._sweep_some = True
            self._sweep_all |= before != self._nodes
            self.wake()

    def run_once(self) -> float | None:
        if self._sweep_all:
            self._sweep_all, self._sweeping_all, self._swept_to = False, True, None
        if self._sweep_some or (self._sweeping_all and not self._wanted):
            self._sweep_some = False
            neglected, self._swept_to = self._keys.sweep(self._swept_to, _SWEEP_EFFORT)
            self._wanted.update(neglected)
            self._sweeping_all &= self._swept_to is not None
        if keys := [self._wanted.pop() for _ in range(min(len(self._wanted), _BATCH))]:
            self._settle(keys)
        return 0 if keys or self._sweeping_all else None

    def _settle(self, keys: list[str]) -> None:
        try:
            self._left_unowned(self._keys.settle(keys).queues)
        except StoreUnavailable:
            self._wanted.update(keys)
            raise
        except SchedulerError as error:  # the fault may be one key's, and must not hold up others
            if len(keys) == 1:
                LOG.warning("The key %r cannot be settled, and is left for now: %s", keys[0], error)
                return
            self._settle(keys[: len(keys) // 2])
            self._settle(keys[len(keys) // 2 :])

    def finish(self) -> None:
        with contextlib.suppress(SchedulerError):  # a peer's next heartbeat will find the keys
            while self._wanted:
                self.run_once()
