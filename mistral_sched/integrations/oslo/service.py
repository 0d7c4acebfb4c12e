"""Runs a scheduler under oslo.service's launchers."""

from __future__ import annotations

import threading

from mistral_sched.integrations import needs_extra
from mistral_sched.scheduler import Scheduler

with needs_extra("oslo"):
    # Importing oslo_service.service would settle on a backend before the host has chosen one.
    from oslo_service.backend.base import ServiceBase


class SchedulerService(ServiceBase):
    """Each worker that a launcher forks becomes an engine of its own.

    Stopping waits for running jobs, at most `drain_timeout` seconds. Keep that below
    oslo.service's `graceful_shutdown_timeout`, at which the worker is killed.
    """

    def __init__(self, scheduler: Scheduler, drain_timeout: float | None = 30) -> None:
        self.scheduler = scheduler
        self._drain_timeout = drain_timeout
        self._stopped = threading.Event()

    def start(self) -> None:
        self._stopped.clear()
        self.scheduler.start()

    def stop(self, graceful: bool = True) -> None:
        try:
            self.scheduler.stop(graceful, self._drain_timeout)
        finally:
            self._stopped.set()

    def wait(self) -> None:
        self._stopped.wait()

    def reset(self) -> None:
        """Options are read once, when the scheduler is made."""
