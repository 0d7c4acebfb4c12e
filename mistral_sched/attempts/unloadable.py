"""The functions that this process has failed to load."""

from __future__ import annotations

import threading

from mistral_sched.records import Claimant, Timer
from mistral_sched.stores.base import Store

_MAX_FUNCTIONS = 1000


class UnloadableFunctions:
    """Keeps an engine from reviving, again and again, a job that it cannot run."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._reviving = threading.Lock()

    def add(self, func_name: str) -> None:
        """Once this returns, no call of that function is revived, even by a poll under way."""
        if func_name not in self._names and len(self._names) < _MAX_FUNCTIONS:
            with self._reviving:
                self._names.add(func_name)

    def revive_others(self, store: Store, me: Claimant, limit: int) -> list[Timer]:
        with self._reviving:
            return store.revive(me, self._names, limit) if len(self._names) < _MAX_FUNCTIONS else []
