"""Runs a test's jobs, on the test's own connection.

Under a test runner `scheduler` is a `ManualScheduler` whose store borrows Django's connection. So
jobs are rolled back with the test, and nothing of ours holds the test database open.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext, sync_to_async
from django.db import DatabaseError, connections, transaction
from django.utils.asyncio import async_unsafe

from mistral_sched.api import load_listeners
from mistral_sched.config.settings import Settings
from mistral_sched.engine.current import running_engine
from mistral_sched.errors import ConfigError
from mistral_sched.integrations.django import site
from mistral_sched.integrations.django.database import BorrowedDatabase
from mistral_sched.listeners import Attempt, Listener
from mistral_sched.scheduler import Scheduler
from mistral_sched.stores.sessions import Notifier
from mistral_sched.stores.sql import schema
from mistral_sched.stores.sql.store import SqlStore
from mistral_sched.testing import ManualScheduler

__all__ = ["advance", "arun_due", "run_due"]


def run_due(limit: int = 10_000) -> int:
    """Run the jobs that are due, and the due jobs that those schedule. Return how many."""
    return int(_scheduler().run_due(limit))


async def arun_due(limit: int = 10_000) -> int:
    """As `run_due`, for an async test."""
    return await sync_to_async(run_due)(limit)  # type: ignore[no-any-return]


@async_unsafe("In an async test, use `await sync_to_async(advance)(seconds)`.")
def advance(seconds: float | timedelta) -> None:
    """Move the scheduler's clock on, until the test ends. Nothing is run."""
    _scheduler().advance(seconds)


def _scheduler() -> SiteScheduler:
    if not isinstance(found := site.current(), SiteScheduler):
        raise ConfigError("this works only under a test runner; elsewhere, start an engine")
    return found


class _Clock:
    """The real time, plus what the running test and its class have added."""

    def __init__(self) -> None:
        self.added: Counter[tuple[Any, Any]] = Counter()
        """By connection and `atomic()` block of a `TestCase`, if there is one."""

    def time(self) -> float:
        for key in [*self.added]:
            if key[1] not in (None, *key[0].atomic_blocks):
                self.added.pop(key, None)
        return time.time() + sum(self.added.values())

    monotonic = time

    def sleep(self, seconds: float) -> None:
        connection = connections[site.alias()]
        blocks = [block for block in connection.atomic_blocks if block._from_testcase is True]
        self.added[connection, blocks[-1] if blocks else None] += seconds  # type: ignore[assignment]


_clock = _Clock()


class _BorrowedStore(SqlStore):
    database_class = BorrowedDatabase


class _NoSession(site.OpenTransaction):
    """The store is in the caller's transaction already."""

    def __call__(self) -> None:
        super().__call__()


class _Savepoints(Listener):
    """Keeps a job's database error from breaking the test's transaction."""

    @contextlib.contextmanager
    def around(self, attempt: Attempt) -> Iterator[None]:
        SyncToAsync.thread_sensitive_context.set(ThreadSensitiveContext())
        with contextlib.suppress(DatabaseError), contextlib.ExitStack() as stack:
            for connection in connections.all(initialized_only=True):
                if connection.in_atomic_block:
                    block = transaction.atomic(connection.alias)
                    block._from_testcase = "of a job"  # so that the job's own can be `durable`
                    stack.enter_context(block)
            yield


class SiteScheduler(ManualScheduler):
    def __init__(self, settings: Settings, listeners: Sequence[Listener]) -> None:
        here: dict[str, Any] = {"executor": "local", "queue_executors": (), "role": "engine"}
        settings = dataclasses.replace(settings, scheduler_type="default", **here)
        store = _BorrowedStore(site.alias(), settings, _clock)
        store.notifier, self._directory = Notifier(), None
        listeners = load_listeners([_Savepoints(), *listeners], settings.listener_classes)
        Scheduler.__init__(self, store, settings, _NoSession(site.alias()), None, listeners)
        self._reset()

    @async_unsafe("In an async test, use `await arun_due()`.")
    def run_due(self, limit: int = 10_000) -> int:
        if running_engine() is None:
            self._reset()  # what it knew may have been rolled back
        with _sharing_connections():
            # In the test's context, `sync_to_async` would wait for this very thread.
            return contextvars.Context().run(super().run_due, limit)


@contextlib.contextmanager
def _sharing_connections() -> Iterator[None]:
    """A coroutine uses the ORM from another thread, which must see the test's transaction."""
    shared, usual = connections.all(), connections._connections
    connections._connections = SimpleNamespace(**{each.alias: each for each in shared})
    for each in shared:
        each.inc_thread_sharing()
    try:
        yield
    finally:
        connections._connections = usual
        for each in shared:
            each.dec_thread_sharing()


def empty() -> None:
    """Do for our tables what a `TransactionTestCase` does for the site's."""
    _clock.added.clear()
    db = BorrowedDatabase(site.alias(), 1, _clock)
    for table in schema.metadata.tables.values():
        name = db.dialect.qualified(table, site.settings().schema)
        db.for_caller(lambda conn, name=name: conn.execute(f"DELETE FROM {name}"))  # type: ignore[misc]
