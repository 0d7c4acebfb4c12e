"""A third party's executor, written for 0.1.0 from its docs/write-a-backend.md. Never edit it."""

from pathlib import Path

from mistral_sched.executors.base import Driver
from mistral_sched.executors.local import LocalExecutor


class Pausable(LocalExecutor):
    """Takes no jobs while a file exists."""

    def room(self):
        return 0 if Path("pause-jobs").exists() else super().room()


class PausableDriver(Driver):
    def executor(self, queue, runner):
        return Pausable(self.store, runner)
