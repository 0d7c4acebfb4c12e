"""A pool of children. Each attempt has a thread in the engine, and makes its call in a child."""

from __future__ import annotations

import contextlib
import logging
import threading
import time

from mistral_sched.attempts.outcome import UNSTARTED
from mistral_sched.attempts.run import Run
from mistral_sched.attempts.services import AttemptServices
from mistral_sched.errors import ConfigError
from mistral_sched.executors.local import LocalDriver
from mistral_sched.executors.pool import Pool
from mistral_sched.executors.process.child import Child
from mistral_sched.executors.process.set_up import set_up_for
from mistral_sched.executors.threads import ThreadPool

LOG = logging.getLogger(__name__)

_RETRY = 1.0
_KILL_WITHIN = 2.0


class ProcessDriver(LocalDriver):
    def _pool(self, size: int, attempts: AttemptServices) -> Pool:
        return ProcessPool(size, attempts)


class ProcessPool(ThreadPool):
    """Children start as they are needed, but for the first, which shows that they can."""

    kills = True

    def __init__(self, size: int, attempts: AttemptServices) -> None:
        super().__init__(size, self._run)
        self._pipeline = attempts.pipeline
        self._runtime = attempts.runtime
        self._set_up = set_up_for(attempts.runtime)
        self._idle: list[Child] = []
        self._closed = False
        self._error: str | None = None
        self._idle.append(self._borrow())

    def stop(self) -> None:
        super().stop()
        self._closed = True
        for closing in self._trim():
            if closing.is_alive():
                closing.join()

    def time_to_stop(self) -> float:
        return self._runtime.settings.kill_grace + _KILL_WITHIN

    def trouble(self) -> str | None:
        return self._error

    def _run(self, run: Run) -> None:
        try:
            child = self._borrow()
        except (ConfigError, OSError) as error:
            if self._error is None:
                LOG.error("No child process can start, and jobs wait: %s", error)
            self._error = f"no child process can start: {error}"
            time.sleep(_RETRY)
            self._pipeline.end(run, UNSTARTED)
            return
        self._error = None
        self._pipeline.run(child, run)
        if child.usable:
            self._idle.append(child)
        else:
            _close(child)
            self._start_spare()
        self._trim()

    def _borrow(self) -> Child:
        while True:
            try:
                child, new = self._idle.pop(), False
            except IndexError:
                child, new = self._new_child(), True
            try:
                child.wait_until_ready()
            except ConfigError:
                _close(child)
                raise
            if new or child.usable:  # an idle one may have been killed
                return child
            _close(child)

    def _new_child(self) -> Child:
        return Child(self._runtime, self._set_up, self._start_spare)

    def _start_spare(self) -> None:
        """So that the next job need not wait for an interpreter to start."""
        if not (self._idle or self._closed):
            with contextlib.suppress(OSError):  # the next job will try, and report it
                self._idle.insert(0, self._new_child())

    def _trim(self) -> list[threading.Thread]:
        closing = []
        with contextlib.suppress(IndexError):
            while len(self._idle) > (0 if self._closed else self.size):
                closing.append(_close(self._idle.pop(0)))
        return closing


def _close(child: Child) -> threading.Thread:
    thread = threading.Thread(target=child.close, name="mistral_sched-child-exit", daemon=True)
    with contextlib.suppress(RuntimeError):  # we are exiting, and that ends the child
        thread.start()
    return thread
