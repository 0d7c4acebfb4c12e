"""Receives the hints that other processes announce."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping

from mistral_sched.stores.lines import Hint, HintLine, LineLoop

LOG = logging.getLogger(__name__)


class Hints(LineLoop[HintLine]):
    def __init__(
        self, open_line: Callable[[], HintLine], handlers: Mapping[Hint, Callable[[], None]]
    ) -> None:
        super().__init__(open_line)
        self._handlers = handlers
        self._checked = False

    def use(self, line: HintLine) -> float | None:
        if not self._checked and not line.usable():
            LOG.info("Notifications cannot reach this engine; its heartbeats will find new jobs")
            self.finish()
            return None
        self._checked = True
        for hint in line.receive() & self._handlers.keys():
            self._handlers[hint]()
        return 0
