"""Looks after the ORM's connections in jobs, as Django does in requests.

Django opens one for each thread. While jobs follow each other it stays open, since connecting costs
more than most jobs do. It is tested before each job's first query, and closed once it is idle.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import selectors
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


class _LeftOpen:
    """Tells the engine that the job has left a transaction open."""

    is_active = True

    def rollback(self) -> None:
        """Closing its connection has done that."""


class _Lane:
    """The connections of one job at a time: its thread's, and those of its `sync_to_async` calls.

    Those calls have a thread of their own, as in a request under ASGI.
    """

    def __init__(self, free: list[_Lane] | None = None) -> None:
        """A lane for a task of an event loop goes back to `free`."""
        self.connections: set[Any] = set()
        self._free = free
        self._lock = threading.Lock()
        self._idle_at = 0.0
        self._context = ThreadSensitiveContext()
        self._thread = ThreadPoolExecutor(1, "mistral_sched-orm", _join, (weakref.ref(self),))
        SyncToAsync.context_to_thread_executor[self._context] = self._thread

    def __enter__(self) -> None:
        with self._lock:
            was_idle, self._idle_at = time.monotonic() >= self._idle_at, math.inf
        for connection in [*self.connections, *_lanes.strays]:
            connection.health_check_done = False
            connection.errors_occurred |= was_idle  # a firewall may have dropped it unheard
        SyncToAsync.thread_sensitive_context.set(self._context)  # each job has its own context

    def __exit__(self, *_: object) -> None:
        for connection in [*self.connections]:
            left_open = connection.connection is not None and not connection.autocommit
            if left_open and _has_begun(connection):
                uncommitted.note(marker := _LeftOpen(), marker)
            if left_open or _is_pooled(connection) or _overdue(connection) > _OVERTIME:
                self.connections.discard(connection)
                if self._free is None:
                    _close(connection)
                else:  # not on the loop, and before the next job's first call
                    self._thread.submit(_close, connection)
        self._idle_at = time.monotonic() + IDLE
        if self._free is not None:
            self._free.append(self)

    def close_if_idle(self) -> None:
        with self._lock:
            for connection in [*self.connections] if time.monotonic() >= self._idle_at else ():
                if _overdue(connection) >= 0:
                    self.connections.discard(connection)
                    _close(connection)


def _close(connection: Any) -> None:
    connection.in_atomic_block = False  # or Django would refuse to connect again
    connection.inc_thread_sharing()
    with contextlib.suppress(Error):
        connection.close()
    connection.dec_thread_sharing()


def _close_if_dead(connection: Any) -> None:
    """In place of Django's own test, which skips a pool, and would double a small job's queries."""
    # In a thread that jobs share, another's start may ask for this in mid-transaction.
    if connection.health_check_done or connection.in_atomic_block or connection.connection is None:
        return
    is_suspect = connection.errors_occurred or _has_hung_up(connection)
    connection.health_check_done, connection.errors_occurred = True, False
    if is_suspect and not connection.is_usable():
        connection.close()


def _has_hung_up(connection: Any) -> bool:
    """A server sends nothing unasked, unless it is ending the session."""
    with contextlib.suppress(Exception), selectors.PollSelector() as poll:
        raw = connection.connection
        poll.register(getattr(raw, "_sock", raw), selectors.EVENT_READ)
        return bool(poll.select(0))
    return True


def _is_pooled(connection: Any) -> bool:
    return bool(connection.settings_dict["OPTIONS"].get("pool"))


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
        here = self.of_thread
        if asyncio._get_running_loop():
            free: list[_Lane] = vars(here).setdefault("free", [])
            return free.pop() if free else _Lane(free)
        if not hasattr(here, "own"):
            here.own = _Lane()
            here.lane = weakref.ref(here.own)
        return here.own  # type: ignore[no-any-return]

    def note(self, connection: Any) -> None:
        lane = getattr(self.of_thread, "lane", lambda: None)()
        if not (lane or uncommitted.running.get()):
            return
        connection.close_if_health_check_failed = functools.partial(_close_if_dead, connection)
        if _is_pooled(connection):  # it may have died as it lay in the pool
            connection.health_check_done = False
            _close_if_dead(connection)
            connection.ensure_connection()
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
