"""Removes failed jobs and records once they have been kept for long enough."""

from __future__ import annotations

import logging

from mistral_sched.config.settings import Settings
from mistral_sched.loop import Loop
from mistral_sched.stores.base import Store
from mistral_sched.stores.editing import purge_failed

LOG = logging.getLogger(__name__)

_POLLS_BETWEEN = 10
_MIN_PERIOD = 60.0
_BETWEEN_PURGES = 0.01


class Maintenance(Loop):
    def __init__(self, store: Store, settings: Settings) -> None:
        super().__init__()
        self._store = store
        self._settings = settings

    def run_once(self) -> float:
        store, settings = self._store, self._settings
        kept_for = settings.failed_job_retention
        if count := kept_for is not None and len(
            purge_failed(store, kept_for, settings.batch_size)
        ):
            LOG.warning(
                "Purged %d failed job(s), older than failed_job_retention (%g s)", count, kept_for
            )
            return 0
        if store.purge(settings.batch_size):
            return _BETWEEN_PURGES
        period = max(_POLLS_BETWEEN * settings.fixed_delay, _MIN_PERIOD)
        retention = settings.finished_job_retention or period
        if kept_for is not None:
            retention = min(retention, kept_for)
        return min(period, max(retention, settings.fixed_delay))
