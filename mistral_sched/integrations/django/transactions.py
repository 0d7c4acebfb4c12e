"""The adapter for Django's transactions."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.connection import ConnectionProxy

from mistral_sched.integrations.django.database import url_of
from mistral_sched.stores.sql.adapters import (
    Adapter,
    Callback,
    CommitWatcher,
    adapter_for,
    run_callbacks,
)
from mistral_sched.stores.sql.dialects.base import Dialect
from mistral_sched.stores.sql.pool import Params, compile_for_driver


class _Transaction:
    """Django has no object for a transaction. This is its first commit hook, and ends with it.

    It belongs to no savepoint, and a hook of the site's that raises cannot keep it from running.
    """

    def __init__(self, connection: Any) -> None:
        self.callbacks: list[Callback] = []
        self._connection = connection
        connection.run_on_commit.insert(0, (set(), self, False))

    @property
    def is_active(self) -> bool:
        return any(hook is self for _, hook, _ in self._connection.run_on_commit[:1])

    def __call__(self) -> None:
        run_callbacks(self.callbacks)


class DjangoAdapter(Adapter):
    """Statements go through Django's cursor, so it logs them and raises its own errors."""

    def __init__(self, connection: Any, dialect: Dialect, _: CommitWatcher) -> None:
        connection = (
            connections[connection.alias] if type(connection) is ConnectionProxy else connection
        )
        connection.ensure_connection()
        self.session, self.raw, self._dialect = connection, connection.connection, dialect
        known = getattr(connection, "mistral_sched", None)
        if known is None or known[0] is not self.raw:
            # Two aliases with one URL may differ in their OPTIONS.
            url = url_of(connection).update_query_dict({"alias": connection.alias})
            known = connection.mistral_sched = self.raw, url, {}
        _, self.url, self.info = known

    def execute(
        self, statement: sa.Executable, params: Params | None, schemas: Mapping[str | None, str]
    ) -> Any:
        sql, values = self._dialect.cached(compile_for_driver, statement, *schemas.items())(params)
        return self.send(sql, [values])

    def send(self, sql: str, rows: Sequence[Any]) -> object:
        if self._dialect.placeholder == "?":
            sql = sql.replace("%", "%%").replace("?", "%s")
        cursor = self.session.cursor()
        with transaction.mark_for_rollback_on_error(self.session.alias):
            if len(rows) == 1:
                cursor.execute(sql, rows[0])
            else:
                cursor.executemany(sql, rows)
        return cursor

    def current(self) -> _Transaction | None:
        """A `TestCase` never commits, so its transaction counts as none."""
        connection = self.session
        if connection.autocommit or any(b._from_testcase for b in connection.atomic_blocks[:1]):
            return None
        hooks = connection.run_on_commit
        return (
            hooks[0][1] if hooks and type(hooks[0][1]) is _Transaction else _Transaction(connection)
        )

    def on_commit(self, callback: Callback) -> None:
        if (current := self.current()) is None:
            callback()
        else:
            current.callbacks.append(callback)

    def together(self) -> Any:
        is_open = not self.session.autocommit
        return contextlib.nullcontext() if is_open else transaction.atomic(self.session.alias)


adapter_for.register(BaseDatabaseWrapper, DjangoAdapter)
adapter_for.register(ConnectionProxy, DjangoAdapter)
