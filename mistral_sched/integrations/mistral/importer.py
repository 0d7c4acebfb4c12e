"""Brings over the jobs of Mistral's `default` scheduler.

Those of its `legacy` scheduler need nothing here: their table is our `legacy_table`.
"""

from __future__ import annotations

import logging

from mistral_sched.config.settings import Settings
from mistral_sched.loop import Loop
from mistral_sched.stores.sql.mistral import MistralTables

LOG = logging.getLogger(__name__)


class JobImporter(Loop):
    """Goes on looking, because in a rolling restart Mistral's engines are still adding jobs."""

    def __init__(self, tables: MistralTables, settings: Settings) -> None:
        super().__init__()
        self._tables = tables
        self._settings = settings

    def run_once(self) -> float:
        settings = self._settings
        if not self._tables.has_jobs():
            return settings.fixed_delay
        if count := self._tables.take_over():
            LOG.info("Took over %d jobs from Mistral's default scheduler", count)
        return 0 if count == settings.batch_size else settings.heartbeat_interval

    def finish(self) -> None:
        self._tables.close()
