"""A notifier whose hints take too long to send for a caller to wait."""

from __future__ import annotations

import abc
import contextlib
import threading

from mistral_sched.forking import ForkAware
from mistral_sched.stores.sessions import Hint, Notifier


class Relay(Notifier, ForkAware, abc.ABC):
    """Sends on a thread, and merges the hints that come meanwhile.

    The thread ends when it is idle and is no daemon, so a script's last hint still goes out.
    """

    yields_to_broker = False
    """Whether a broker, if there is one, reaches more processes than this does."""

    def __init__(self) -> None:
        self._after_fork_in_child()
        self._watch_forks()

    def _after_fork_in_child(self) -> None:
        self._lock = threading.Lock()
        self._wanted: set[Hint | None] = set()  # None asks for `_disconnect`
        self._thread: threading.Thread | None = None

    @abc.abstractmethod
    def _deliver(self, hints: frozenset[Hint]) -> None:
        """Never raises."""

    def _disconnect(self) -> None:
        """Drop any connection of its own."""

    def send(self, hint: Hint | None) -> None:
        with self._lock:
            self._wanted.add(hint)
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="mistral_sched-relay")
                thread.daemon = False  # a new thread inherits this from the one that makes it
                with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                    thread.start()
                    self._thread = thread

    def _work(self) -> None:
        while True:
            with self._lock:
                wanted, self._wanted = self._wanted, set()
                if not wanted:
                    self._thread = None
                    return
            if hints := frozenset(filter(None, wanted)):
                self._deliver(hints)
            if None in wanted:
                self._disconnect()
