"""Looks after the ORM's connections in jobs, as Django does in requests.

Django opens one for each thread. While jobs follow each other it stays open, since connecting costs
more than most jobs do. It is tested before each job's first query, and closed once it is idle.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import selectors
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django.db import Error

from mistral_sched.forking import ForkAware
from mistral_sched.listeners import Attempt, Listener
from mistral_sched.stores import uncommitted

IDLE = 1.0
_OVERTIME = 60.0
"""A busy connection outlives `CONN_MAX_AGE` by at most so many seconds."""
_LANES_OF_A_LOOP = 10


class _LeftOpen:
    """Tells the engine that the job has left a transaction open."""

    is_active = True

    def rollback(self) -> None:
        """Closing its connection has done that."""


class _Lane:
    """The connections of a job's thread, and of the thread where its `sync_to_async` calls run."""

    def __init__(self) -> None:
        self.connections: set[Any] = set()
        self._lock = threading.Lock()
        self._jobs, self._idle_at = 0, 0.0
        self._context = ThreadSensitiveContext()
        SyncToAsync.context_to_thread_executor[self._context] = ThreadPoolExecutor(
            1, "mistral_sched-orm", _join, (weakref.ref(self),)
        )

    def __enter__(self) -> None:
        with self._lock:
            self._jobs += 1
            is_busy = time.monotonic() < self._idle_at
            for connection in [*self.connections, *_lanes.strays]:
                connection.health_check_enabled, connection.health_check_done = True, False
                connection.errors_occurred |= not is_busy  # a firewall may have dropped it unheard
        SyncToAsync.thread_sensitive_context.set(self._context)  # each job has its own context

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._jobs -= 1
            self._idle_at = time.monotonic() + IDLE
            for connection in [] if self._jobs else [*self.connections]:
                left_open = connection.connection is not None and not connection.autocommit
                if left_open and _has_begun(connection):
                    uncommitted.note(marker := _LeftOpen(), marker)
                is_pooled = connection.settings_dict["OPTIONS"].get("pool")
                if left_open or is_pooled or _overdue(connection) > _OVERTIME:
                    self._close(connection)

    def close_if_idle(self) -> None:
        with self._lock:
            if not self._jobs and time.monotonic() >= self._idle_at:
                for connection in [each for each in [*self.connections] if _overdue(each) >= 0]:
                    self._close(connection)

    def _close(self, connection: Any) -> None:
        self.connections.discard(connection)
        connection.in_atomic_block = False  # or Django would refuse to connect again
        connection.inc_thread_sharing()
        with contextlib.suppress(Error):
            connection.close()
        connection.dec_thread_sharing()


def _is_usable(connection: Any) -> bool:
    """A query would double the cost of a small job. A server that hangs up makes itself heard."""
    raw = connection.connection
    if connection.in_atomic_block:  # another job that shares it has asked for the test
        return True
    if raw is not None and connection.vendor != "sqlite" and not connection.errors_occurred:
        with contextlib.suppress(Exception), selectors.PollSelector() as poll:
            poll.register(getattr(raw, "_sock", raw), selectors.EVENT_READ)
            if not poll.select(0):
                return True
    connection.errors_occurred = False
    return bool(type(connection).is_usable(connection))


def _has_begun(connection: Any) -> bool:
    """Without `atomic()`, a job may commit and leave autocommit off."""
    return bool(connection.in_atomic_block or not connection.run_commit_hooks_on_set_autocommit_on)


def _overdue(connection: Any) -> float:
    return -math.inf if connection.close_at is None else time.monotonic() - connection.close_at


def _join(lane: weakref.ref[_Lane]) -> None:
    _lanes.of_thread.lane = lane


class _Lanes(ForkAware):
    def __init__(self) -> None:
        self._inherited: list[object] = []
        self._after_fork_in_child()
        self._watch_forks()

    def _after_fork_in_child(self) -> None:
        self._inherited.append(vars(self).get("_in_use"))  # a finalizer would end the parent's
        self.of_thread = threading.local()
        self.strays: weakref.WeakSet[Any] = weakref.WeakSet()
        """What jobs have opened in threads that others use too, as with `asyncio.to_thread`."""
        self._in_use: set[_Lane] = set()
        self._lock = threading.Lock()

    def for_job(self) -> _Lane:
        """The tasks of an event loop share a few lanes, or each would take a connection."""
        here, asyncio = self.of_thread, sys.modules["asyncio"]
        if asyncio._get_running_loop():
            if not hasattr(here, "shared"):
                here.shared = itertools.cycle([_Lane() for _ in range(_LANES_OF_A_LOOP)])
            return next(here.shared)  # type: ignore[no-any-return]
        if not hasattr(here, "own"):
            here.own = _Lane()
            here.lane = weakref.ref(here.own)
        return here.own  # type: ignore[no-any-return]

    def note(self, connection: Any) -> None:
        lane = getattr(self.of_thread, "lane", lambda: None)()
        if not (lane or uncommitted.running.get()):
            return
        connection.is_usable = functools.partial(_is_usable, connection)
        if not lane:
            self.strays.add(connection)
            return
        with self._lock:
            if not self._in_use:
                threading.Thread(target=self._watch, name="mistral_sched-idle", daemon=True).start()
            lane.connections.add(connection)
            self._in_use.add(lane)

    def _watch(self) -> None:
        while True:
            time.sleep(IDLE / 2)
            for lane in [*self._in_use]:
                lane.close_if_idle()
            with self._lock:
                self._in_use = {lane for lane in self._in_use if lane.connections}
                if not self._in_use:
                    return


_lanes = _Lanes()
note_connection = _lanes.note


class ConnectionKeeper(Listener):
    def around(self, attempt: Attempt) -> _Lane:
        return _lanes.for_job()

    def for_child(self) -> Listener:
        return self
