"""Hints tell other processes to look in the store now, and not at their next heartbeat."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Collection

from mistral_sched.controls import LIMITED
from mistral_sched.errors import SchedulerError
from mistral_sched.stores import limits
from mistral_sched.stores.base import Store
from mistral_sched.stores.lines import Hint, Notifications, SessionLoop

LOG = logging.getLogger(__name__)


class HintReceiver(SessionLoop[Notifications]):
    def __init__(
        self, open_line: Callable[[], Notifications], on_hint: Callable[[Hint], None]
    ) -> None:
        super().__init__(open_line)
        self._on_hint = on_hint
        self._checked = False

    def use(self, line: Notifications) -> float | None:
        if not self._checked and not line.usable():
            LOG.info("Notifications cannot reach this engine; its heartbeats will find new jobs")
            self.finish()
            return None
        self._checked = True
        for hint in line.receive():
            self._on_hint(hint)
        return 0


def announce_unowned(store: Store, queues: Collection[str], hint: Hint = Hint.JOBS) -> None:
    """Tell other processes that these queues, or lines of limits, have jobs with no owner."""
    lines = [name for name in queues if name.startswith(LIMITED)]
    if len(lines) < len(queues):
        store.announce(hint)
    if lines:
        with contextlib.suppress(SchedulerError):  # a sweep will find them
            limits.wake_others(store, lines)
