"""The lifecycle that every background thread shares."""

from __future__ import annotations

import abc
import logging
import threading

from mistral_sched.errors import SchedulerError

LOG = logging.getLogger(__name__)

_FIRST_BACKOFF = 0.05
_MAX_BACKOFF = 0.5


class Loop(abc.ABC):
    """A thread that calls `run_once()` until stopped, and outlives its errors.

    A loop is started at most once. Tests call `run_once()` themselves instead.
    """

    def __init__(self) -> None:
        self._name = type(self).__name__.lower()
        self._woken = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._run, name=f"mistral_sched-{self._name}", daemon=True
        )

    @abc.abstractmethod
    def run_once(self) -> float | None:
        """Do what is due. Return the seconds until the next call, or None to wait for `wake`."""

    def finish(self) -> None:  # noqa: B027
        """Clean up, on the loop's own thread, after the last `run_once`."""

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set()

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        """Have `run_once` called soon. A wake during a call causes another call."""
        if not self._woken.is_set():
            self._woken.set()

    def stop(self) -> None:
        self._stopping.set()
        self._woken.set()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        backoff = 0.0
        while True:
            self._woken.clear()
            if self.stopping:
                self.finish()
                return
            try:
                delay = self.run_once()
            except Exception as error:
                if not backoff:  # an outage is logged once, not once a try
                    unexpected = not isinstance(error, SchedulerError)
                    LOG.warning("The %s will retry: %s", self._name, error, exc_info=unexpected)
                backoff = min(max(2 * backoff, _FIRST_BACKOFF), _MAX_BACKOFF)
                self._stopping.wait(backoff)
                continue
            if backoff:
                LOG.info("The %s works again", self._name)
                backoff = 0.0
            if delay is None:
                self._woken.wait()
            elif delay > 0:
                self._woken.wait(min(delay, threading.TIMEOUT_MAX))
