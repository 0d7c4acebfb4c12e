"""Receives the hints that other processes announce."""

from __future__ import annotations

import logging
from collections.abc import Callable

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
