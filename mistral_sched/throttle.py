"""Bounds what a storm of failures writes to the log."""

from __future__ import annotations

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable

from mistral_sched.forking import ForkAware

PERIOD = 60.0
PER_CAUSE = 20
IN_ALL = 200
"""For each level, so that warnings hide no error. Past half, only a cause's first is written."""
_OTHERS = "those of other causes"


class Throttle(ForkAware):
    """In each period, it lets through the first few messages of each cause, and counts the rest."""

    def __init__(self, monotonic: Callable[[], float]) -> None:
        self._monotonic = monotonic
        self._after_fork_in_child()
        self._watch_forks()

    def _after_fork_in_child(self) -> None:
        self._lock = threading.Lock()
        self._ends_at = math.inf
        self._totals = Counter[int]()
        self._written = Counter[tuple[str, Hashable]]()
        self._left_out = Counter[tuple[logging.Logger, int, str]]()

    def allows(self, log: logging.Logger, level: int, about: str, detail: Hashable = None) -> bool:
        """`about` names the cause for the summary. `detail` tells apart those with one name."""
        if not log.isEnabledFor(level):
            return False
        self.flush()
        with self._lock:
            if not self._totals:
                self._ends_at = self._monotonic() + PERIOD
            written = self._written[about, detail]
            if self._totals[level] < (IN_ALL // 2 if written else IN_ALL) and written < PER_CAUSE:
                self._written[about, detail] += 1
                self._totals[level] += 1
                return True
            self._left_out[log, level, about if written else _OTHERS] += 1
            return False

    def warn(self, log: logging.Logger, message: str, *args: object) -> None:
        """For a message that is its own cause."""
        if self.allows(log, logging.WARNING, message.replace("%s", "...")):
            log.warning(message, *args)

    def flush(self, *, now: bool = False) -> float | None:
        """Say what was left out, if the period is over. Return how soon to call this again."""
        with self._lock:
            if not now and (wait := self._ends_at - self._monotonic()) > 0:
                return wait if self._totals else None
            left_out, self._left_out = self._left_out, Counter()
            self._written, self._totals, self._ends_at = Counter(), Counter(), math.inf
        for (log, level, about), count in left_out.items():
            log.log(level, "%d more messages were left out: %s", count, about)
        return None
