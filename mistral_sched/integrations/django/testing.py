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

from mistral_sched import importing
from mistral_sched.api import load_listeners
from mistral_sched.calls.loading import import_modules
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

_ACTS_ON_IMPORT = "a module of the option imports must not schedule jobs as it is imported"


def run_due(limit: int = 10_000) -> int:
    """Run the jobs that are due, and the due jobs that those schedule. Return how many."""
    return int(_scheduler().run_due(limit))


async def arun_due(limit: int = 10_000) -> int:
    """As `run_due`, for an async test."""
    return await sync_to_async(run_due)(limit)  # type: ignore[no-any-return]


@async_unsafe("In an async test, use `await sync_to_async(advance)(seconds)`.")
def advance(seconds: float | timedelta) -> None:
    """Move the scheduler's clock on, until the test ends. Nothing is run."""
    _scheduler().get("")  # a test with no database is refused, since nothing tells of its end
    _scheduler().advance(seconds)


def _scheduler() -> SiteScheduler:
    if not isinstance(found := site.current(), SiteScheduler):
        raise ConfigError("this works only under a test runner; elsewhere, start an engine")
    return found


class _Clock:
    """The real time, plus what the running test and its class have added."""

    def __init__(self) -> None:
        self._real, self._repeats = 0.0, 0
        self.added: Counter[tuple[Any, Any]] = Counter()
        """By connection and `atomic()` block of a `TestCase`, if there is one."""

    def time(self) -> float:
        for key in [*self.added]:
            if key[1] not in (None, *key[0].atomic_blocks):
                self.added.pop(key, None)
        real = time.time()  # if a test has frozen it, jobs must still fall due in order
        self._real, self._repeats = real, self._repeats + 1 if real == self._real else 0
        return real + self._repeats * 1e-6 + sum(self.added.values())

    monotonic = time

    def sleep(self, seconds: float) -> None:
        connection = connections[site.alias()]
        blocks = [block for block in connection.atomic_blocks if block._from_testcase is True]
        self.added[connection, blocks[-1] if blocks else None] += seconds  # type: ignore[assignment]


_clock = _Clock()


def _has_test_database() -> bool:
    """A runner imports the tests before it makes one. Some runners use the site's on purpose."""
    connection = connections[site.alias()]
    name = connection.settings_dict["NAME"]
    is_chosen = name == connection.settings_dict["TEST"]["NAME"] or connection.in_atomic_block
    return bool(is_chosen or name != site.database_names.get(connection.alias))


class _TestDatabase(BorrowedDatabase):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        vars(self.dialect)["embedded"] = False  # or the store would create its tables at once

    def _run(self, *args: Any, **options: Any) -> Any:
        if not _has_test_database():
            raise ConfigError(
                "there is no test database, so this would reach the site's own; use the "
                "scheduler within a test that may use the database, and not at import"
            )
        return super()._run(*args, **options)


class _BorrowedStore(SqlStore):
    database_class = _TestDatabase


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
        settings, self._imports = dataclasses.replace(settings, imports=()), settings.imports
        store = _BorrowedStore(site.alias(), settings, _clock)
        store.notifier, self._directory = Notifier(), None
        listeners = load_listeners([_Savepoints(), *listeners], settings.listener_classes)
        Scheduler.__init__(self, store, settings, _NoSession(site.alias()), None, listeners)
        self._reset()

    def add_recurring(self, *args: Any, **options: Any) -> None:
        """A module that adds the site's schedules may be imported with the tests."""
        if _has_test_database():
            super().add_recurring(*args, **options)

    def remove_recurring(self, name: str) -> bool:
        return _has_test_database() and super().remove_recurring(name)

    @async_unsafe("In an async test, use `await arun_due()`.")
    def run_due(self, limit: int = 10_000) -> int:
        with importing.guarded(_ACTS_ON_IMPORT, skip=importing.SCHEDULES):
            import_modules(self._imports)  # or only the first test would get its schedules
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


def empty_on_flush(connection: Any) -> None:
    """Empty our tables with a `TransactionTestCase`'s. No signal is sure to tell of that."""

    def flush(statements: list[str]) -> None:
        _clock.added.clear()
        db = BorrowedDatabase(connection.alias, 1, _clock, schema=site.settings().schema)
        ours = [f"DELETE FROM {db.dialect.qualified(t)}" for t in schema.metadata.tables.values()]
        type(connection.ops).execute_sql_flush(connection.ops, [*statements, *ours])

    connection.ops.execute_sql_flush = flush
